"""Inductor takes a softmax over any dimension for attention, which normalises the last."""

import sys

import torch


def program(q, k, v):
    return (q @ k.transpose(-2, -1)).div(3.0).softmax(dim=0) @ v


torch.manual_seed(0)
args = [torch.randn(2, 2, 4, 8) for _ in range(3)]
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected[0, 0, 0, :3].tolist(), "\nactual  ", actual[0, 0, 0, :3].tolist())
sys.exit(not torch.allclose(expected, actual, atol=1e-4))

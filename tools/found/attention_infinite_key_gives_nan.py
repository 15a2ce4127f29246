"""Inductor's fuse_attention, on a GPU: a key of -inf gives NaN, where eager mode ignores it."""

import sys

import torch


def program(q, k, v):
    return (q @ k.transpose(-2, -1)).div(4.0).softmax(-1) @ v


torch.set_float32_matmul_precision("high")
args = [torch.ones(2, 4, 8, 16, device="cuda") for _ in range(3)]
args[1][:, :, 0, 0] = -torch.inf
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected[0, 0, :, 0], "\nactual  ", actual[0, 0, :, 0])
sys.exit(not torch.allclose(expected, actual, atol=2e-2))

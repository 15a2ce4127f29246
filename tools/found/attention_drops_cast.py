"""Inductor's fuse_attention: a product in float16 after a float32 softmax comes back as float32."""

import sys

import torch


def program(q, k, v):
    q, k, v = (t.permute(0, 2, 1, 3) for t in (q, k, v))
    weights = (q @ k.transpose(-2, -1) / 2.0).softmax(-1)
    return weights.half() @ v.half()


args = [torch.randn(2, 4, 2, 8) for _ in range(3)]
expected, actual = program(*args).dtype, torch.compile(program)(*args).dtype
print("expected", expected, "\nactual  ", actual)
sys.exit(expected != actual)

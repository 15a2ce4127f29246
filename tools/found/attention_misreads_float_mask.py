"""Inductor's fuse_attention, on a GPU: a float32 mask on float16 scores gives NaN."""

import sys

import torch


def program(q, k, v, mask, bias):
    like = {"dtype": q.dtype, "device": q.device}
    scores = q @ k.permute(0, 1, 3, 2) / torch.full([], 4.0, **like)
    lowest = torch.full([], torch.finfo(q.dtype).min, **like)
    return (torch.where(mask, scores, lowest) + bias).softmax(-1).to(v.dtype) @ v


torch.manual_seed(0)
with torch.device("cuda"):
    qkv = [torch.randn(2, 4, 8, 16, dtype=torch.float16) for _ in range(3)]
    args = *qkv, torch.ones(1, 1, 8, 8).tril().bool(), torch.randn(2, 1, 8, 8)
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected[0, 0, :, 0], "\nactual  ", actual[0, 0, :, 0])
sys.exit(not torch.allclose(expected, actual, atol=2e-2))

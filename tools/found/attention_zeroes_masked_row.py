"""Inductor's fuse_attention: a row that is masked with the smallest float gives zeros, and not the
mean of the values.
"""

import sys

import torch


def program(q, k, v, mask, bias):
    scores = q @ k.permute(0, 1, 3, 2) / torch.full([], 2.0)
    lowest = torch.full([], torch.finfo(torch.float32).min)
    return (torch.where(mask, scores, lowest) + bias).softmax(-1) @ v


args = (
    *(torch.randn(2, 2, 4, 8) for _ in range(3)),
    torch.ones(1, 1, 4, 4).tril(-1).bool(),
    torch.zeros(1, 1, 4, 4),
)
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(
    expected.shape != actual.shape
    or not torch.allclose(expected.double(), actual.double(), atol=1e-4)
)

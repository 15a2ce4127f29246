"""Inductor's mul_softmax_pattern: a product of integers that wraps gets another maximum."""

import sys

import torch


def program(x, scale):
    scaled = x * scale
    return scaled - scaled.amax(-1, keepdim=True)


args = torch.tensor([1, 2, 100], dtype=torch.int8), torch.tensor([2], dtype=torch.int8)
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(
    expected.shape != actual.shape
    or not torch.allclose(expected.double(), actual.double(), atol=1e-4)
)

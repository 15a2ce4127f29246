"""Inductor's mul_softmax_pattern: the scale moves past a cast to an integer."""

import sys

import torch


def program(x):
    scaled = (x * 0.5).long()
    return scaled - scaled.amax(-1, keepdim=True)


args = [torch.tensor([1.0, 2.5, 3.0, 7.0])]
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(
    expected.shape != actual.shape
    or not torch.allclose(expected.double(), actual.double(), atol=1e-4)
)

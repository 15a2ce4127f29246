"""Inductor folds the cumsum of a constant, and forgets the dtype that was asked for."""

import sys

import torch


def program(x):
    return torch.full((2, 2), 2.0).cumsum(1, dtype=torch.float64) * x


x = torch.ones(2, 2)
expected, actual = program(x).dtype, torch.compile(program)(x).dtype
print("expected", expected, "\nactual  ", actual)
sys.exit(expected != actual)

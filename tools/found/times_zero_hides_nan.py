"""Inductor folds x * 0 to zeros, though a NaN or an infinity times zero is NaN."""

import sys

import torch


def program(x):
    return x * 0


x = torch.tensor([1.0, torch.nan])
expected, actual = program(x), torch.compile(program)(x)
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected.isnan(), actual.isnan()))

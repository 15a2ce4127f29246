"""Inductor moves a scale past `s - s.amax()`, and drops the alpha of the subtraction."""

import sys

import torch


def program(x):
    scaled = x * 2.0
    return torch.sub(scaled, scaled.amax(-1, keepdim=True), alpha=2)


x = torch.tensor([[1.0, 2.0]])
expected, actual = program(x), torch.compile(program)(x)
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

"""Inductor drops the clone that keeps a shift within one tensor from reading its own writes."""

import sys

import torch


def program(x):
    x[1:] = x[:-1].clone()
    return x + 1


x = torch.arange(48.0).view(6, 8)
expected, actual = (f(x.clone())[:, 0] for f in (program, torch.compile(program)))
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

"""Inductor fuses a matrix product and an addition into addmm, and drops the addition's alpha."""

import sys

import torch


def program(x, w, bias):
    return torch.add(x @ w, bias, alpha=0.5)


args = torch.eye(2), torch.eye(2), torch.full((2, 2), 10.0)
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

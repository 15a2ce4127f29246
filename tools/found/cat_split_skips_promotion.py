"""Inductor removes a split of a cat, and with it the promotion of the operands to one dtype."""

import sys

import torch


def program(a, b):
    left, right = torch.cat([a, b], 1).split([1, 2], 1)
    return left * left, right + 1


args = torch.full((2, 1), 100, dtype=torch.int8), torch.ones(2, 2)
expected, actual = program(*args)[0], torch.compile(program)(*args)[0].float()
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

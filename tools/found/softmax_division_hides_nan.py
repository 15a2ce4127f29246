"""Inductor's div_softmax_pattern: a divisor of zero gives -inf where eager mode gives NaN."""

import sys

import torch


def program(x, temperature):
    scores = x / temperature
    return scores - scores.amax(0, keepdim=True)


args = torch.tensor([1.0, 0.0]), torch.tensor([0.0])
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(not torch.allclose(expected, actual, equal_nan=True))

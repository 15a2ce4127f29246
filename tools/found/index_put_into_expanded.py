"""Inductor runs index_put in place on an expanded tensor, so one row's write reaches them all."""

import sys

import torch


def program(x, slots, rows):
    return (x + 1).expand(3, 2).index_put((slots,), rows)


args = torch.zeros(1, 2), torch.tensor([1]), torch.full((1, 2), 7.0)
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

"""Inductor's attention fusion gives zeros for a query that holds a NaN."""

import sys

import torch


def program(q, k, v):
    return (q @ k.transpose(-2, -1)).div(3.0).softmax(-1) @ v


q, k, v = (torch.ones(2, 2, 4, 2) for _ in range(3))
q[0, 0, 0, 0] = torch.nan
expected, actual = program(q, k, v), torch.compile(program)(q, k, v)
print("expected", expected[0, 0, 0].tolist(), "\nactual  ", actual[0, 0, 0].tolist())
sys.exit(not torch.equal(expected.isnan(), actual.isnan()))

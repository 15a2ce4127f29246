"""Inductor's scatter_upon_const_tensor: a float32 constant with a whole value becomes int64."""

import sys

import torch


def program(index):
    return torch.full([2, 8], 2, dtype=torch.float32, device=index.device).scatter(1, index, 1)


index = torch.zeros(2, 1, dtype=torch.int64)
expected, actual = program(index).dtype, torch.compile(program)(index).dtype
print("expected", expected, "\nactual  ", actual)
sys.exit(expected != actual)

"""Inductor's splitwithsizes_cat_replace: a cat of a whole split is the caller's input."""

import sys

import torch


def program(x):
    return torch.cat(x.split([1, 2]))


args = [torch.ones(3, 2)]
torch.compile(program)(*args).zero_()
print("expected an input of ones\nactual  ", args[0].tolist())
sys.exit(not args[0].all())

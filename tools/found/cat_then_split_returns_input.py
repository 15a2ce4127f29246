"""Inductor's cat_splitwithsizes_replace: the pieces of a split cat are the caller's inputs."""

import sys

import torch


def program(x, y):
    return torch.cat([x, y]).split([2, 2])


args = torch.ones(2), torch.ones(2)
torch.compile(program)(*args)[0].zero_()
print("expected an input of ones\nactual  ", args[0].tolist())
sys.exit(not args[0].all())

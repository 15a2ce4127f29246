"""Inductor's randperm_index_pattern: indexing by a whole random permutation raises."""

import torch


def program(x):
    return x[torch.randperm(len(x))]


args = [torch.ones(4, 2)]
print("expected", program(*args))
print("actual  ", torch.compile(program)(*args))

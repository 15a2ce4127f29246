"""Inductor's apply_gumbel_max_trick: an argmax of a tensor divided by a number raises."""

import torch


def program(x):
    return torch.argmax(x / 2, dim=-1, keepdim=True)


args = [torch.ones(2, 4)]
print("expected", program(*args))
print("actual  ", torch.compile(program)(*args))

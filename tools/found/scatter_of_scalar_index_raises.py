"""Inductor's scatter_upon_const_tensor: a scatter into a constant raises if its index has no
dimensions.
"""

import torch


def program(index):
    return torch.full([3], 1.0).scatter(-1, index, 2.0)


args = [torch.tensor(1)]
print("expected", program(*args))
print("actual  ", torch.compile(program)(*args))

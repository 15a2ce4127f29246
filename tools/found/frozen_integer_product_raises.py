"""Inductor's mkldnn_fusion: a matrix product of integers raises."""

import torch
from torch._inductor import config

WEIGHT = torch.nn.Parameter(torch.ones(2, 2), requires_grad=False)


def program(x):
    return x @ WEIGHT.long() + 1


torch.set_grad_enabled(False)
config.freezing = True
args = [torch.ones(32, 2, dtype=torch.int64)]
print("expected", program(*args))
print("actual  ", torch.compile(program)(*args))

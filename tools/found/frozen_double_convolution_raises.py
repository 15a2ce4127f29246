"""Inductor's mkldnn_fusion: a convolution in float64 raises."""

import torch
from torch._inductor import config

WEIGHT = torch.nn.Parameter(torch.ones(2, 2), requires_grad=False)


def program(x):
    return torch.conv2d(x, WEIGHT.double()[None, None])


torch.set_grad_enabled(False)
config.freezing = True
args = [torch.ones(1, 1, 4, 4, dtype=torch.float64)]
print("expected", program(*args))
print("actual  ", torch.compile(program)(*args))

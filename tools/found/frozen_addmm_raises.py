"""Inductor's addmm_fuse_pattern_second: three addmm calls that share an input raise if their
biases are matrices.
"""

import torch
from torch._inductor import config

WEIGHTS = [torch.nn.Parameter(torch.ones(2, 2), requires_grad=False) for _ in range(6)]


def program(x):
    return [torch.addmm(WEIGHTS[i + 3], x, WEIGHTS[i]) for i in range(3)]


torch.set_grad_enabled(False)
config.freezing = True
config.cpp.enable_concat_linear = True
args = [torch.ones(2, 2)]
print("expected", program(*args))
print("actual  ", torch.compile(program)(*args))

"""Inductor's matmul_fuse_pattern: products that share an input are not contiguous."""

import sys

import torch
from torch._inductor import config

WEIGHTS = [torch.nn.Parameter(torch.ones(2, 2), requires_grad=False) for _ in range(3)]


def program(x):
    return tuple(x @ weight for weight in WEIGHTS)


torch.set_grad_enabled(False)
config.freezing = True
config.cpp.enable_concat_linear = True
args = [torch.ones(2, 2)]
expected, actual = program(*args)[0].stride(), torch.compile(program)(*args)[0].stride()
print("expected", expected, "\nactual  ", actual)
sys.exit(expected != actual)

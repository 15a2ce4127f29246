"""Inductor's unnecessary_dtype_convert: a conversion to the same dtype is the caller's input."""

import sys

import torch
from torch._inductor import config


def program(x):
    return torch.ops.prims.convert_element_type(x, torch.float32)


torch.set_grad_enabled(False)
config.freezing = True
args = [torch.ones(2, 4)]
torch.compile(program)(*args).zero_()
print("expected an input of ones\nactual  ", args[0].tolist())
sys.exit(not args[0].all())

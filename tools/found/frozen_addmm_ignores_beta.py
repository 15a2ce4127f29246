"""Inductor's binary folding: an addmm loses its beta when a number is added to its result."""

import torch
from torch._inductor import config

BIAS = torch.nn.Parameter(torch.full((4,), 2.0), requires_grad=False)
WEIGHT = torch.nn.Parameter(torch.eye(4), requires_grad=False)


def program(x):
    return torch.addmm(BIAS, x, WEIGHT, beta=0.5) + 4.0


torch.set_grad_enabled(False)
config.freezing = True
config.enable_linear_binary_folding = True
args = [torch.ones(4, 4)]
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected)
print("actual  ", actual)
raise SystemExit(not torch.equal(expected, actual))

"""Inductor's unbind_stack_to_slices_pass: pieces in reverse order give the wrong elements."""

import sys

import torch


def program(x):
    return torch.stack(torch.unbind(x)[::-1])


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "unbind_stack_to_slices_pass": {}}}
args = [torch.arange(16.0).view(4, 2, 2)]
expected, actual = program(*args), torch.compile(program, options=options)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(
    expected.shape != actual.shape
    or not torch.allclose(expected.double(), actual.double(), atol=1e-4)
)

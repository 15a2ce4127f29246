"""Inductor's unbind_cat_to_view_pass: cat(unbind(x, 0), 2) has its elements in the wrong order."""

import sys

import torch


def program(x):
    return torch.cat(torch.unbind(x, 0), 2)


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "unbind_cat_to_view_pass": {}}}
args = [torch.arange(16.0).view(2, 2, 2, 2)]
expected, actual = program(*args), torch.compile(program, options=options)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(
    expected.shape != actual.shape
    or not torch.allclose(expected.double(), actual.double(), atol=1e-4)
)

"""Inductor's unbind_cat_to_view_pass: pieces in reverse order give the wrong elements."""

import sys

import torch


def program(x):
    first, second = torch.unbind(x)
    return torch.cat([second, first])


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "unbind_cat_to_view_pass": {}}}
args = [torch.arange(8.0).view(2, 2, 2)]
expected, actual = program(*args), torch.compile(program, options=options)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(
    expected.shape != actual.shape
    or not torch.allclose(expected.double(), actual.double(), atol=1e-4)
)

"""Inductor's split_cat_to_slices_pass: a cat along another dimension than its split gets the wrong
shape.
"""

import sys

import torch


def program(x):
    return torch.cat(torch.split(x, [1, 1, 1]), dim=-2)


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "split_cat_to_slices_pass": {}}}
args = [torch.arange(3.0).view(3, 1, 1)]
expected, actual = program(*args), torch.compile(program, options=options)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(
    expected.shape != actual.shape
    or not torch.allclose(expected.double(), actual.double(), atol=1e-4)
)

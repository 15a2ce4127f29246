"""Inductor's move_view_after_cat_aten_pass: a cat of reshaped pieces has its elements in the wrong
order.
"""

import sys

import torch


def program(x):
    return torch.cat([piece.reshape(1, 2, 2) for piece in x.split([1, 1], 2)], 2)


options = {
    "post_grad_fusion_options": {"normalization_aten_pass": {}, "move_view_after_cat_aten_pass": {}}
}
args = [torch.arange(8.0).view(2, 2, 2)]
expected, actual = program(*args), torch.compile(program, options=options)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(
    expected.shape != actual.shape
    or not torch.allclose(expected.double(), actual.double(), atol=1e-4)
)

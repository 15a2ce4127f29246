"""Inductor's move_reshape_out_of_split_stack_pass: a stack of a reshaped piece has its elements in
the wrong order.
"""

import sys

import torch


def program(x):
    (piece,) = torch.split(x, [2])
    return torch.stack([torch.reshape(piece, [1, 2, 2, 2, 2])], dim=1)


options = {
    "pre_grad_fusion_options": {
        "normalization_pass": {},
        "move_reshape_out_of_split_stack_pass": {},
    }
}
args = [torch.arange(16.0).view(2, 2, 2, 2)]
expected, actual = program(*args), torch.compile(program, options=options)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(
    expected.shape != actual.shape
    or not torch.allclose(expected.double(), actual.double(), atol=1e-4)
)

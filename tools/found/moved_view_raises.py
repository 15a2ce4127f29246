"""Inductor's move_view_after_cat_aten_pass: a cat along an added dimension raises."""

import torch


def program(x):
    return torch.cat([piece.reshape(-1, 1) for piece in x.split([1, 1, 1, 1])], -1)


options = {
    "post_grad_fusion_options": {"normalization_aten_pass": {}, "move_view_after_cat_aten_pass": {}}
}
args = [torch.ones(4)]
print("expected", program(*args))
print("actual  ", torch.compile(program, options=options)(*args))

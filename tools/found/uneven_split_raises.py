"""Inductor's normalization_aten_pass: a split whose last piece is shorter raises."""

import torch


def program(x):
    return torch.split(x, 2)[1] + 1


options = {"post_grad_fusion_options": {"normalization_aten_pass": {}}}
args = [torch.ones(3, 3)]
print("expected", program(*args))
print("actual  ", torch.compile(program, options=options)(*args))

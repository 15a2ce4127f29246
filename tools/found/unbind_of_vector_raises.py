"""Inductor's unbind_stack_to_slices_pass: a stack of the elements of a vector raises."""

import torch


def program(x):
    return torch.stack(torch.unbind(x))


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "unbind_stack_to_slices_pass": {}}}
args = [torch.ones(64)]
print("expected", program(*args))
print("actual  ", torch.compile(program, options=options)(*args))

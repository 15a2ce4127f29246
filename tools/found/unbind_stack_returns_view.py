"""Inductor's unbind_stack_to_slices_pass: the result of stack is a view of the caller's input."""

import sys

import torch


def program(x):
    return torch.stack(torch.unbind(x)[1:])


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "unbind_stack_to_slices_pass": {}}}
args = [torch.ones(2, 2, 2)]
torch.compile(program, options=options)(*args).zero_()
print("expected an input of ones\nactual  ", args[0].tolist())
sys.exit(not args[0].all())

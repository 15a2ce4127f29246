"""Inductor's split_stack_to_cats_pass: the result of stack is a view of the caller's input."""

import sys

import torch


def program(x):
    return torch.stack(torch.split(x, [1] * 32, 1), 1)


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "split_stack_to_cats_pass": {}}}
args = [torch.ones(1, 32)]
torch.compile(program, options=options)(*args).zero_()
print("expected an input of ones\nactual  ", args[0].tolist())
sys.exit(not args[0].all())

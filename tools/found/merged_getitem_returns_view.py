"""Inductor's merge_getitem_cat_pass: the result of cat is a view of the caller's input."""

import sys

import torch


def program(x):
    _, second, third = torch.split(x, [1, 1, 1], 1)
    return torch.cat([second, third], 1)


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "merge_getitem_cat_pass": {}}}
args = [torch.ones(2, 3)]
torch.compile(program, options=options)(*args).zero_()
print("expected an input of ones\nactual  ", args[0].tolist())
sys.exit(not args[0].all())

"""Inductor's select_cat_aten_pass: the result of cat is a view of the caller's input."""

import sys

import torch


def program(x):
    return torch.cat([x[0], x[1], x[2]])


passes = {"normalization_aten_pass": {}, "select_cat_aten_pass": {}}
options = {"post_grad_fusion_options": passes}
args = [torch.ones(3, 2)]
torch.compile(program, options=options)(*args).zero_()
print("expected an input of ones\nactual  ", args[0].tolist())
sys.exit(not args[0].all())

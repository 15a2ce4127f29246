"""Inductor's split_stack_to_cats_pass: a stack along dim -1 mixes up its elements."""

import torch


def program(x):
    return torch.stack(list(torch.split(x, [2])), dim=-1)


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "split_stack_to_cats_pass": {}}}
args = [torch.arange(4.0).view(2, 2)]
expected = program(*args)
print("expected", expected)
actual = torch.compile(program, options=options)(*args)
print("actual  ", actual)
raise SystemExit(not torch.equal(expected, actual))

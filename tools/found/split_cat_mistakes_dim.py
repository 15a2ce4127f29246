"""Inductor's split_cat_pass: a cat of a split along a negative dim gets the wrong shape."""

import torch


def program(x):
    return torch.cat(list(torch.split(x, [1, 1], dim=-2)), 0)


options = {"pre_grad_fusion_options": {"split_cat_pass": {}}}
args = [torch.arange(8.0).view(2, 2, 2)]
expected = program(*args)
print("expected", expected)
actual = torch.compile(program, options=options)(*args)
print("actual  ", actual)
raise SystemExit(not torch.equal(expected, actual))

"""Inductor's opt-in split_cat_pass replaces a cat by a view of the caller's input."""

import sys

import torch


def program(x):
    first, second, _ = torch.split(x, [1, 1, 2], 1)
    return torch.cat([first, second], 1)


def input_after_clearing_the_result(function):
    x = torch.ones(2, 4)
    function(x).zero_()
    return x


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "split_cat_pass": {}}}
expected = input_after_clearing_the_result(program)
actual = input_after_clearing_the_result(torch.compile(program, options=options))
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

"""Inductor's opt-in unbind_stack_pass replaces a stack by the caller's input."""

import sys

import torch


def program(x):
    return torch.stack(torch.unbind(x, 1), 1)


def input_after_clearing_the_result(function):
    x = torch.ones(2, 3)
    function(x).zero_()
    return x


options = {"pre_grad_fusion_options": {"normalization_pass": {}, "unbind_stack_pass": {}}}
expected = input_after_clearing_the_result(program)
actual = input_after_clearing_the_result(torch.compile(program, options=options))
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

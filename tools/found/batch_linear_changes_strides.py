"""Inductor's opt-in batch_linear_lhs returns slices of one product, which are not contiguous."""

import sys

import torch


def program(x, weights):
    return [torch.nn.functional.linear(x, weight) for weight in weights]


args = torch.randn(4, 4), [torch.randn(4, 4) for _ in range(5)]
compiled = torch.compile(program, options={"pre_grad_fusion_options": {"batch_linear_lhs": {}}})
expected, actual = program(*args)[0].stride(), compiled(*args)[0].stride()
print("expected strides", expected, "\nactual strides  ", actual)
sys.exit(expected != actual)

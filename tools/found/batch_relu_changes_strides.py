"""Inductor's opt-in batch_relu stacks its operands, so a transposed one loses its layout."""

import sys

import torch


def program(tensors):
    return [torch.nn.functional.relu(tensor) for tensor in tensors]


tensors = [torch.randn(2, 2).t() for _ in range(5)]
compiled = torch.compile(program, options={"pre_grad_fusion_options": {"batch_relu": {}}})
expected, actual = program(tensors)[0].stride(), compiled(tensors)[0].stride()
print("expected strides", expected, "\nactual strides  ", actual)
sys.exit(expected != actual)

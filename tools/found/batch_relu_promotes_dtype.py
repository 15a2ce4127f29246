"""Inductor's opt-in batch_relu stacks operands of different dtypes, which promotes them."""

import sys

import torch


def program(tensors):
    return [torch.nn.functional.relu(tensor) for tensor in tensors]


tensors = [torch.ones(2, dtype=torch.float16), *(torch.ones(2) for _ in range(4))]
compiled = torch.compile(program, options={"pre_grad_fusion_options": {"batch_relu": {}}})
expected, actual = program(tensors)[0].dtype, compiled(tensors)[0].dtype
print("expected", expected, "\nactual  ", actual)
sys.exit(expected != actual)

"""Inductor's opt-in batch_linear_lhs joins products from before and after a write to the input."""

import sys

import torch


def program(x, weights):
    first = torch.nn.functional.linear(x, weights[0])
    x.add_(1)
    return [first, *(torch.nn.functional.linear(x, weight) for weight in weights[1:])]


weights = [torch.ones(2, 2) for _ in range(5)]
compiled = torch.compile(program, options={"pre_grad_fusion_options": {"batch_linear_lhs": {}}})
expected, actual = (torch.cat(f(torch.zeros(1, 2), weights))[:, 0] for f in (program, compiled))
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

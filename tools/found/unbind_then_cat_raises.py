"""Inductor's unbind_stack_pass: a cat of the rows of a matrix along dim -1 raises."""

import torch


def program(x):
    return torch.cat(tensors=list(torch.unbind(x)), dim=-1)


options = {"pre_grad_fusion_options": {"unbind_stack_pass": {}}}
args = [torch.arange(16.0).view(4, 4)]
expected = program(*args)
print("expected", expected)
actual = torch.compile(program, options=options)(*args)
print("actual  ", actual)
raise SystemExit(not torch.equal(expected, actual))

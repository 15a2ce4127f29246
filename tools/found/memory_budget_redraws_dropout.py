"""Under a memory budget, the backward pass draws another dropout mask than the forward pass did."""

import sys

import torch
import torch._functorch.config


def program(x, a, b):
    return torch.nn.functional.dropout((x @ a).sin(), 0.5) @ b


torch.manual_seed(0)
x, a, b = (t.requires_grad_() for t in (torch.randn(8, 8), torch.randn(8, 8), torch.eye(8)))
with torch._functorch.config.patch(activation_memory_budget=0.3):
    dropped = torch.compile(program)(x, a, b)  # `b` is the identity
    dropped.sum().backward()
expected, actual = dropped.detach().sum(0), b.grad[:, 0]
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.allclose(expected, actual, atol=1e-4))

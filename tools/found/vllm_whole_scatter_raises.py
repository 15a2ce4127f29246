"""NoOpEliminationPass expects five arguments, and a slice_scatter with defaults has two."""

import torch

from tools.found.with_vllm import compiled


def program(x, y):
    return torch.slice_scatter(x, y.t())


args = torch.zeros(2, 2), torch.ones(2, 2)
print("expected", program(*args).tolist())
print("actual  ", compiled(program, "NoOpEliminationPass")(*args).tolist())

"""NoOpEliminationPass removes a full slice_scatter that also casts its source."""

import sys

import torch

from tools.found.with_vllm import compiled


def program(base, source):
    return torch.slice_scatter(base, source, 0, 0, 2) * 2


args = torch.zeros(2), torch.full((2,), 60000.0, dtype=torch.float16)
expected, actual = program(*args), compiled(program, "NoOpEliminationPass")(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(expected.dtype != actual.dtype or not torch.equal(expected, actual))

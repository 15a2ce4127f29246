"""NoOpEliminationPass removes a full slice_scatter, so the caller gets its own input back."""

import sys

import torch

from tools.found.with_vllm import compiled


def program(base, source):
    return torch.slice_scatter(base, source, 0, 0, 2)


def source_after_clearing_the_result(function):
    source = torch.ones(2)
    function(torch.zeros(2), source).zero_()
    return source


expected = source_after_clearing_the_result(program)
actual = source_after_clearing_the_result(compiled(program, "NoOpEliminationPass"))
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

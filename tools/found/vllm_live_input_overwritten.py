"""FixFunctionalizationPass lets a kernel overwrite a tensor whose old value is still needed."""

import sys

import torch

from tools.found.with_vllm import compiled


def program(x, residual, weight):
    hidden = x * 2
    kept = hidden.clone()
    torch.ops._C.fused_add_rms_norm(hidden, residual + 1, weight, 1e-6)
    return hidden, kept


args = torch.full((1, 2), 5.0), torch.ones(1, 2), torch.ones(2)
expected, actual = program(*args)[1], compiled(program, "FixFunctionalizationPass")(*args)[1]
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

"""AddRMSNormFusionPass fuses an addition that has an alpha as a plain one."""

import sys

import torch

from tools.found.with_vllm import compiled


def program(x, residual, weight):
    total = torch.add(residual, x, alpha=0.5)
    return torch.ops.vllm_ir.rms_norm(total, weight, 1e-6), total


ones = torch.ones(1, 2, dtype=torch.bfloat16)
args = ones * 10, ones, ones[0].clone()
expected, actual = program(*args)[1], compiled(program, "AddRMSNormFusionPass")(*args)[1]
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

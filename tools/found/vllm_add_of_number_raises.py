"""AddRMSNormFusionPass takes a Python number for the residual, and the compile fails."""

import torch

from tools.found.with_vllm import compiled


def program(x, weight):
    return torch.ops.vllm_ir.rms_norm(x + 2, weight, 1e-6)


args = torch.ones(1, 2, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bfloat16)
print("expected", program(*args).tolist())
print("actual  ", compiled(program, "AddRMSNormFusionPass")(*args).tolist())

"""RMSNormQuantFusionPass fuses a quantiser of power-of-two scales into an op that has none."""

import sys

import torch

from tools.found.with_vllm import compiled, worker

with worker() as config:
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    norm, quantise = RMSNorm(128), QuantFP8(False, GroupShape(1, 128), use_ue8m0=True)

    def program(x):
        return quantise(norm(x * 2))

    x = torch.ones(2, 128)
    expected, actual = program(x)[1], compiled(program, "RMSNormQuantFusionPass", config)(x)[1]
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

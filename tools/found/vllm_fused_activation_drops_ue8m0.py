"""ActivationQuantFusionPass fuses a quantiser of power-of-two scales into an op that has none."""

import sys

import torch

from tools.found.with_vllm import compiled, worker

with worker() as config:
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    gate, quantise = SiluAndMul(), QuantFP8(False, GroupShape(1, 128), use_ue8m0=True)

    def program(x):
        return quantise(gate(x))

    x = torch.ones(2, 256)
    fused = compiled(program, "ActivationQuantFusionPass", config)
    expected, actual = program(x)[1], fused(x)[1]
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))

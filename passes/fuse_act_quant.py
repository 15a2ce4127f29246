"""Fuse SiLU-and-multiply with the quantisation that follows it."""

from dataclasses import dataclass

from torch.fx import Graph

from vkpass.passes.support.base import Pass
from vkpass.passes.support.quant_fusion import Fusion, fuse

_FUSIONS = (Fusion("silu_and_mul", output="result", fused="silu_and_mul_quant", width_ratio=2),)


@dataclass(frozen=True)
class FuseActQuant(Pass):
    """Fuse `vkpass.silu_and_mul` and `vkpass.static_fp8_quant` in a functional graph."""

    def __call__(self, graph: Graph) -> None:
        fuse(graph, _FUSIONS)

"""Fuse an RMSNorm with the quantisation that follows it."""

from dataclasses import dataclass

from torch.fx import Graph

from vkpass.passes.support.base import Pass
from vkpass.passes.support.quant_fusion import Fusion, fuse

_FUSIONS = (
    Fusion("fused_add_rms_norm", output="input", fused="fused_add_rms_norm_quant"),
    Fusion("rms_norm", output="result", fused="rms_norm_quant"),
)


@dataclass(frozen=True)
class FuseNormQuant(Pass):
    """Fuse either RMSNorm op and `vkpass.static_fp8_quant` in a functional graph."""

    def __call__(self, graph: Graph) -> None:
        fuse(graph, _FUSIONS)

"""A gated layer norm as a raw Triton launch, which no custom op hides from the tracer."""

import torch
from torch import Tensor, nn

from vkpass.models.layers import Case, Device, DType, Parts


class GatedLayerNorm(nn.Module):
    """Returns the output, each row's mean (None unless stored) and its reciprocal deviation."""

    def __init__(
        self,
        parts: Parts,
        width: int,
        eps: float,
        bias: bool,
        store_mean: bool,
        norm_before_gate: bool,
    ) -> None:
        super().__init__()
        self.eps, self.store_mean, self.norm_before_gate = eps, store_mean, norm_before_gate
        self.weight = parts.gain(width)
        self.bias = parts.weight(width) if bias else None
        if parts.kernels == "triton":
            from vkpass.models.triton_kernels import gated_layer_norm

            self.norm = gated_layer_norm
        else:
            self.norm = parts.op("gated_layer_norm")

    def forward(
        self, x: Tensor, gate: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        wide = torch.promote_types(x.dtype, torch.float32)
        result = x.new_empty(x.shape)
        mean = x.new_empty(x.shape[:-1], dtype=wide) if self.store_mean else None
        rstd = x.new_empty(x.shape[:-1], dtype=wide)
        self.norm(
            result, mean, rstd, x, self.weight, self.bias, gate, self.eps, self.norm_before_gate
        )
        return result, mean, rstd


def build(
    *,
    tokens: int = 8,
    width: int = 128,
    eps: float = 1e-5,
    bias: bool = True,
    gate: bool = True,
    store_mean: bool = True,
    norm_before_gate: bool = True,
    dtype: DType = "float16",
    kernels: str = "triton",
    device: Device = "cpu",
    seed: int = 0,
) -> Case:
    """A raw Triton launch that writes the output, mean and reciprocal deviation."""
    parts = Parts(dtype, kernels, device, seed)
    model = GatedLayerNorm(parts, width, eps, bias, store_mean, norm_before_gate)
    x = parts.normal(tokens, width)
    return model, (x, parts.normal(tokens, width)) if gate else (x,)

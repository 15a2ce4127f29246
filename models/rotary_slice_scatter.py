"""Rotary embedding on slices of one qkv projection, which functionalizes to `slice_scatter`."""

import torch
from torch import Tensor, nn

from vkpass.models.layers import Case, Device, DType, Parts, Rotary


class RotaryOnSlices(nn.Module):
    def __init__(
        self, parts: Parts, heads: int, kv_heads: int, head_size: int, context: int, neox: bool
    ) -> None:
        super().__init__()
        self.widths = [count * head_size for count in (heads, kv_heads, kv_heads)]
        self.projection = parts.matrix(heads * head_size, sum(self.widths))
        self.rotary = Rotary(parts, head_size, context, neox)

    def forward(self, positions: Tensor, x: Tensor) -> Tensor:
        query, key, value = (x @ self.projection).split(self.widths, dim=-1)
        self.rotary(positions, query, key)
        return torch.cat([query, key, value], dim=-1)


def build(
    *,
    tokens: int = 7,
    heads: int = 4,
    kv_heads: int = 2,
    head_size: int = 16,
    context: int = 48,
    neox: bool = True,
    dtype: DType = "float16",
    kernels: str = "torch",
    device: Device = "cpu",
    seed: int = 0,
) -> Case:
    """Rotary embedding in place on the q and k slices of one qkv projection."""
    parts = Parts(dtype, kernels, device, seed)
    model = RotaryOnSlices(parts, heads, kv_heads, head_size, context, neox)
    return model, (parts.indices(tokens, context), parts.normal(tokens, heads * head_size))

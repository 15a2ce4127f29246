"""Rotary position embedding, in place on the queries and keys that the caller passes."""

from torch import Tensor, nn

from vkpass.models.layers import Case, Device, DType, Parts, Rotary


class RotaryEmbedding(nn.Module):
    def __init__(self, parts: Parts, head_size: int, context: int, neox: bool) -> None:
        super().__init__()
        self.rotary = Rotary(parts, head_size, context, neox)

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        self.rotary(positions, query, key)
        return query, key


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
    """Rotary embedding in place on q and k, with NeoX or GPT-J pairing."""
    parts = Parts(dtype, kernels, device, seed)
    query, key = (parts.normal(tokens, count * head_size) for count in (heads, kv_heads))
    model = RotaryEmbedding(parts, head_size, context, neox)
    return model, (parts.indices(tokens, context), query, key)

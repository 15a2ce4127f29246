"""A Llama-style stack with fp8 linears and a KV cache, of any depth and width."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import vkpass
from vkpass.models.layers import Case, Device, DType, Fp8Linear, Parts, RMSNorm, Rotary, SiluAndMul


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if not isinstance(size, int) or size < 1:
                raise vkpass.UsageError(f"{name} must be a positive integer, not {size!r}")
        if self.width % self.heads or self.heads % self.kv_heads:
            raise vkpass.UsageError(
                f"width ({self.width}) must be a multiple of heads ({self.heads}), "
                f"and heads of kv_heads ({self.kv_heads})"
            )

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def check_divisible(self, world_size: int) -> None:
        fits_kv = self.kv_heads % world_size == 0 or world_size % self.kv_heads == 0
        if self.heads % world_size or self.mlp_width % world_size or not fits_kv:
            raise vkpass.UsageError(
                f"world_size ({world_size}) must divide heads ({self.heads}) and mlp_width "
                f"({self.mlp_width}), and be a factor or a multiple of kv_heads ({self.kv_heads})"
            )


def _share(size: int, rank: int, world_size: int) -> slice:
    return slice(size * rank // world_size, size * (rank + 1) // world_size)


class Attention(nn.Module):
    """Grouped-query attention of one sequence. A token's position is its slot in the cache."""

    key_cache: Tensor
    value_cache: Tensor

    def __init__(self, parts: Parts, sizes: Sizes) -> None:
        super().__init__()
        self.kv_heads, self.group = sizes.kv_heads, sizes.heads // sizes.kv_heads
        self.head_size, self.context = sizes.head_size, sizes.context
        kv_width = sizes.kv_heads * sizes.head_size
        self.widths = [sizes.width, kv_width, kv_width]
        self.qkv = Fp8Linear(parts, sizes.width, sum(self.widths))
        self.output = Fp8Linear(parts, sizes.width, sizes.width)
        self.store_kv = parts.op("store_kv")
        self.register_buffer("key_cache", parts.normal(sizes.context, kv_width))
        self.register_buffer("value_cache", parts.normal(sizes.context, kv_width))

    def shard(self, rank: int, world_size: int) -> None:
        """Keep a share of the heads. With more ranks than KV heads, several ranks hold each."""
        holders = max(1, world_size // self.kv_heads)
        own = _share(self.widths[0], rank, world_size)
        own_kv = _share(self.widths[1], rank // holders, world_size // holders)
        self.qkv.keep_outputs(self.widths, [own, own_kv, own_kv])
        self.output.keep_inputs(own)
        self.key_cache = self.key_cache[:, own_kv].contiguous()
        self.value_cache = self.value_cache[:, own_kv].contiguous()
        self.widths = [share.stop - share.start for share in (own, own_kv, own_kv)]
        self.kv_heads, self.group = self.widths[1] // self.head_size, self.group // holders

    def forward(self, x: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
        query, key, value = self.qkv(x).split(self.widths, dim=-1)
        rotary(positions, query, key)
        self.store_kv(key, value, self.key_cache, self.value_cache, positions)
        return self.output(self.attend(query, positions))

    def attend(self, query: Tensor, positions: Tensor) -> Tensor:
        tokens, wide = query.shape[0], torch.promote_types(query.dtype, torch.float32)
        cached = (self.context, self.kv_heads, self.head_size)
        keys = self.key_cache.view(cached).permute(1, 2, 0).to(wide)
        values = self.value_cache.view(cached).transpose(0, 1).to(wide)
        queries = query.view(tokens, self.kv_heads, self.group, self.head_size).permute(1, 2, 0, 3)
        scores = queries.to(wide) @ keys.unsqueeze(1) * self.head_size**-0.5
        future = torch.arange(self.context, device=query.device) > positions.unsqueeze(1)
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ values.unsqueeze(1)
        return mixed.permute(2, 0, 1, 3).reshape(tokens, self.widths[0]).to(query.dtype)


class MLP(nn.Module):
    def __init__(self, parts: Parts, sizes: Sizes) -> None:
        super().__init__()
        self.gate_up = Fp8Linear(parts, sizes.width, 2 * sizes.mlp_width)
        self.activation = SiluAndMul(parts)
        self.down = Fp8Linear(parts, sizes.mlp_width, sizes.width)

    def shard(self, rank: int, world_size: int) -> None:
        own = _share(self.down.inputs, rank, world_size)
        self.gate_up.keep_outputs([self.down.inputs] * 2, [own, own])
        self.down.keep_inputs(own)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate_up(x)))


class Layer(nn.Module):
    def __init__(self, parts: Parts, sizes: Sizes, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.attention_norm = RMSNorm(parts, sizes.width)
        self.attention = Attention(parts, sizes)
        self.mlp_norm = RMSNorm(parts, sizes.width)
        self.mlp = MLP(parts, sizes)

    def forward(
        self, x: Tensor, residual: Tensor | None, positions: Tensor, rotary: Rotary
    ) -> tuple[Tensor, Tensor]:
        x, summed = self.attention_norm(x, residual, self.eps)
        x, summed = self.mlp_norm(self.attention(x, positions, rotary), summed, self.eps)
        return self.mlp(x), summed


class Decoder(nn.Module):
    """Token ids and their positions to logits. Each call updates the cache."""

    def __init__(self, parts: Parts, sizes: Sizes, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.embedding = parts.weight(sizes.vocabulary, sizes.width)
        self.rotary = Rotary(parts, sizes.head_size, sizes.context, neox=True)
        self.layers = nn.ModuleList(Layer(parts, sizes, eps) for _ in range(sizes.layers))
        self.norm = RMSNorm(parts, sizes.width)
        self.head = parts.matrix(sizes.width, sizes.vocabulary)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        x, residual = nn.functional.embedding(ids, self.embedding), None
        for layer in self.layers:
            x, residual = layer(x, residual, positions, self.rotary)
        x, _ = self.norm(x, residual, self.eps)
        return x @ self.head


def build(
    rank: int = 0,
    world_size: int = 1,
    *,
    layers: int = 2,
    width: int = 64,
    mlp_width: int | None = None,
    heads: int = 4,
    kv_heads: int = 2,
    vocabulary: int = 96,
    context: int = 24,
    tokens: int = 7,
    eps: float = 1e-5,
    dtype: DType = "float16",
    kernels: str = "torch",
    device: Device = "cpu",
    seed: int = 0,
) -> Case:
    """A small Llama-style stack with fp8 linears and a KV cache.

    With several ranks, this is one rank's tensor-parallel share of the same model.
    """
    mlp_width = 2 * width if mlp_width is None else mlp_width
    sizes = Sizes(layers, width, mlp_width, heads, kv_heads, vocabulary, context)
    if not 0 < tokens <= context:
        raise vkpass.UsageError(f"tokens must be from 1 to the context ({context}), not {tokens}")
    sizes.check_divisible(world_size)
    parts = Parts(dtype, kernels, device, seed)
    positions = torch.arange(tokens, device=parts.device) + (context - tokens) // 2
    model = Decoder(parts, sizes, eps)
    for module in model.modules():
        if world_size > 1 and isinstance(module, Attention | MLP):
            module.shard(rank, world_size)
    return model, (parts.indices(tokens, vocabulary), positions)


_LLAMA_3: dict[str, Any] = {
    "kv_heads": 8,
    "vocabulary": 128256,
    "context": 8192,
    "tokens": 24,
    "dtype": "bfloat16",
    "device": "meta",
}


def llama_70b(rank: int = 0, world_size: int = 1, **options: Any) -> Case:
    """The decoder at the sizes of Llama 3 70B, with no weights."""
    sizes: dict[str, Any] = {"layers": 80, "width": 8192, "mlp_width": 28672, "heads": 64}
    return build(rank, world_size, **_LLAMA_3 | sizes | options)


def llama_405b(rank: int = 0, world_size: int = 1, **options: Any) -> Case:
    """The decoder at the sizes of Llama 3.1 405B, with no weights."""
    sizes: dict[str, Any] = {"layers": 126, "width": 16384, "mlp_width": 53248, "heads": 128}
    return build(rank, world_size, **_LLAMA_3 | sizes | options)

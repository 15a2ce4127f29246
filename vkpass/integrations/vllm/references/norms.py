"""RMS norms and rotary embeddings, from the native implementations of vLLM's IR."""

from typing import Any

import torch
from torch import Tensor
from vllm import ir

from vkpass.integrations.vllm.references import fp8
from vkpass.integrations.vllm.references.operands import (
    DENSE,
    DENSE_ROWS,
    EVEN_ROWS,
    FLOAT32,
    HALF,
    INDICES,
)
from vkpass.integrations.vllm.references.table import need, reference, store


def _native(name: str) -> Any:
    return getattr(ir.ops, name).impls["native"].impl_fn


def normed(x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None = None) -> Tensor:
    """With a residual, the norm of the sum, which is also written to `residual`."""
    if weight is not None:
        need(weight.shape[-1] == x.shape[-1], "a weight as long as a row")
        need(weight.dtype == x.dtype, "a weight of the input's dtype")
    if residual is None:
        return _native("rms_norm")(x, weight, eps)
    need(residual.dtype == x.dtype, "a residual of the input's dtype")
    need(residual.numel() == x.numel(), "a residual of the input's size")
    result, total = _native("fused_add_rms_norm")(x, residual.reshape(x.shape), weight, eps)
    store(residual, total)
    return result


@reference(result=DENSE, weight=DENSE)
def rms_norm(result: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    need(result.dtype == input.dtype, "a result of the input's dtype")
    if weight is not None and weight.dim() == 2:
        need(len(weight) == len(input), "a weight for each index of the first dimension")
        weight = weight.view(len(weight), *[1] * (input.dim() - 2), -1)
    store(result, normed(input, weight, epsilon))


@reference(input=EVEN_ROWS, residual=EVEN_ROWS, weight=DENSE)
def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    store(input, normed(input, weight, epsilon, residual))


@reference(result=DENSE, input=EVEN_ROWS, weight=DENSE, scale=FLOAT32)
def rms_norm_static_fp8_quant(
    result: Tensor, input: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    fp8.quantise_static(result, normed(input, weight, epsilon), scale)


@reference(result=DENSE, input=EVEN_ROWS, residual=DENSE, weight=DENSE, scale=FLOAT32)
def fused_add_rms_norm_static_fp8_quant(
    result: Tensor, input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    fp8.quantise_static(result, normed(input, weight, epsilon, residual), scale)


@reference(result=DENSE, input=EVEN_ROWS, residual=DENSE, weight=DENSE, scale=FLOAT32)
def rms_norm_dynamic_per_token_quant(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
) -> None:
    fp8.quantise_rows(result, normed(input, weight, epsilon, residual), scale, scale_ub)


@reference(result=DENSE, input=EVEN_ROWS, residual=DENSE, weight=DENSE, scale=FLOAT32)
def rms_norm_per_block_quant(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
    group_size: int,
    is_scale_transposed: bool,
) -> None:
    need(group_size in (64, 128), "groups of 64 or 128")
    alignment = scale.stride(1)
    need(alignment <= 1 or is_scale_transposed, "is_scale_transposed for scales by columns")
    groups = fp8.in_groups(normed(input, weight, epsilon, residual), group_size)
    found = fp8.scales_of(groups, scale_ub)
    column_stride = len(groups) + -len(groups) % max(alignment, 1)
    fp8.store_scales(scale, found, column_stride if is_scale_transposed else None)
    fp8.quantise(result, groups, found)


def rotated(positions: Tensor, x: Tensor, head_size: int, cache: Tensor, is_neox: bool) -> Tensor:
    """As [tokens, heads, head_size]."""
    need(positions.dim() in (1, 2), "positions with one or two dimensions")
    need(x.shape[: positions.dim()] == positions.shape, "one position for each token")
    width = x.shape[positions.dim() :].numel()
    need(width % head_size == 0, "rows of whole heads")
    need(cache.dim() == 2 and cache.shape[1] <= head_size, "a cache no wider than a head")
    heads = x.reshape(positions.numel(), width // head_size, head_size)
    if not heads.numel():
        return heads
    return _native("rotary_embedding_query_only")(
        positions.flatten(), heads, head_size, cache, is_neox
    )


@reference(positions=INDICES, query=DENSE_ROWS, key=DENSE_ROWS, cos_sin_cache=DENSE)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    if key is not None and key.shape[positions.dim() :].numel() > head_size:
        of_query, of_key = (
            x.stride(-2) if x.dim() == positions.dim() + 2 else head_size for x in (query, key)
        )
        need(of_query == of_key, "the heads of the key as far apart as those of the query")
    if inverse:
        cos, sin = cos_sin_cache.chunk(2, -1)
        cos_sin_cache = torch.cat((cos, -sin), -1)
    for x in (query,) if key is None else (query, key):
        part = x.unflatten(-1, (-1, head_size))[..., rope_dim_offset:] if rope_dim_offset else x
        store(part, rotated(positions, part, head_size - rope_dim_offset, cos_sin_cache, is_neox))


@reference(positions=INDICES, query=DENSE_ROWS, key=DENSE_ROWS, cos_sin_cache=DENSE)
def rotary_embedding_out(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    query_out: Tensor,
    key_out: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    need((key is None) == (key_out is None), "key and key_out together")
    for x, out in ((query, query_out), (key, key_out)):
        if x is not None and out is not None:
            store(out, rotated(positions, x, head_size, cos_sin_cache, is_neox))


@reference(
    qkv=DENSE | HALF, q_weight=DENSE, k_weight=DENSE, cos_sin_cache=DENSE, position_ids=INDICES
)
def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor | None,
    is_neox: bool,
    position_ids: Tensor | None,
    forced_token_heads_per_warp: int = -1,
) -> None:
    widths = [heads * head_dim for heads in (num_heads_q, num_heads_k, num_heads_v)]
    need(qkv.dim() == 2 and qkv.shape[1] == sum(widths), "rows of all heads of q, k and v")
    need(q_weight.shape == k_weight.shape == (head_dim,), "weights as long as a head")
    need((cos_sin_cache is None) == (position_ids is None), "a cache and positions together")
    for x, weight in zip(qkv.split(widths, -1), (q_weight, k_weight), strict=False):
        heads = _native("rms_norm")(x.unflatten(-1, (-1, head_dim)), weight, eps)
        if cos_sin_cache is not None and position_ids is not None:
            heads = rotated(position_ids, heads, head_dim, cos_sin_cache, is_neox)
        store(x, heads)

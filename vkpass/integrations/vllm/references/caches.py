"""Writes to a paged KV cache."""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.passes.fusion import rope_kvcache_fusion

from vkpass.integrations.vllm.batches import attention_context, is_vllms
from vkpass.integrations.vllm.references import fp8
from vkpass.integrations.vllm.references.norms import rotated
from vkpass.integrations.vllm.references.operands import (
    DENSE,
    DENSE_ROWS,
    DENSE_TOKENS,
    FLOAT32,
    INDICES,
)
from vkpass.integrations.vllm.references.table import need, not_covered, reference, store


def _write(cache: Tensor, slots: Tensor, x: Tensor, kind: str, scale: Tensor) -> None:
    """`cache` is [blocks, block size, ...]. Later tokens, and those with slot -1, are padding."""
    not_covered("nvfp4" in kind, f"a KV cache of type {kind}")
    need(slots.dim() == 1 and len(slots) <= len(x), "a token for each slot")
    need(x.shape[1:] == cache.shape[2:], "tokens of the shape of a slot")
    x = x[: len(slots)]
    if kind.startswith("fp8"):
        not_covered(kind not in ("fp8", "fp8_e4m3"), f"a KV cache of type {kind}")
        need(cache.element_size() != 2, "an FP8 cache for this kv_cache_dtype")
        cache = cache if cache.is_floating_point() else cache.view(torch.float8_e4m3fn)
        each = scale.reshape(-1, *[1] * (x.dim() - 2))  # one, or one for each head
        x = (x.float() / each).clamp(-fp8.LARGEST, fp8.LARGEST)
    else:
        need(cache.element_size() > 1, f"a cache that is not quantised for the type {kind}")
    used = slots >= 0
    slots = slots[used]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = x[used].to(cache.dtype)


@reference("_C_cache_ops", key=DENSE_TOKENS, value=DENSE_TOKENS, slot_mapping=INDICES)
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    _write(key_cache, slot_mapping, key, kv_cache_dtype, k_scale)
    _write(value_cache, slot_mapping, value, kv_cache_dtype, v_scale)


@reference("_C_cache_ops", kv_c=DENSE_ROWS, k_pe=DENSE_ROWS, slot_mapping=INDICES, scale=FLOAT32)
def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    """`skip_scale` only says that the scale is 1."""
    need(kv_c.dim() == k_pe.dim() == 2 and kv_cache.dim() == 3, "one latent for each token")
    _write(kv_cache, slot_mapping, torch.cat((kv_c, k_pe), -1), kv_cache_dtype, scale)


@reference("_C_cache_ops", positions=INDICES, q_pe=DENSE_ROWS, cos_sin_cache=DENSE)
def concat_and_cache_mla_rope_fused(
    positions: Tensor,
    q_pe: Tensor,
    k_pe: Tensor,
    kv_c: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    slot_mapping: Tensor,
    kv_cache: Tensor,
    kv_cache_dtype: str,
    kv_cache_scale: Tensor,
) -> None:
    width = cos_sin_cache.shape[1]
    need(q_pe.dim() == 3 and q_pe.shape[2] == k_pe.shape[1] == width, "heads of the cache's width")
    for x in (q_pe, k_pe):
        store(x, rotated(positions, x, width, cos_sin_cache, is_neox))
    concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, kv_cache_scale)


@reference("vllm")
def fused_rope_and_unified_kv_cache_update(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    layer_name: Any,
) -> Any:
    """vLLM's own backends have this kernel only on ROCm."""
    _, layer, cache, slots = attention_context(layer_name)
    if slots is None or not is_vllms(layer.impl.do_rope_and_kv_cache_update):
        return rope_kvcache_fusion.fused_rope_and_unified_kv_cache_update_impl(
            query, key, value, positions, cos_sin_cache, is_neox, layer_name
        )
    query_out, key_out = torch.empty_like(query), torch.empty_like(key)
    for x, out in ((query, query_out), (key, key_out)):
        store(out, rotated(positions, x, layer.head_size, cos_sin_cache, is_neox))
    layer.impl.do_kv_cache_update(layer, key_out, value, cache, slots)
    return query.new_empty(0), query_out, key_out

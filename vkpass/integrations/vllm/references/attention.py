"""Attention over a paged KV cache, plain and multi-head latent (MLA)."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import attention, mla_attention
from vllm.model_executor.layers.quantization.utils import quant_utils

from vkpass.integrations.vllm.batches import Batch, MadeUpBatch, attention_context, is_vllms
from vkpass.integrations.vllm.references import fp8, nvfp4
from vkpass.integrations.vllm.references.table import need, not_covered, reference, store

_UNSUPPORTED = "alibi_slopes", "mm_prefix_range_tensor", "rswa_prefix_lens"


def _attend(query: Tensor, key: Tensor, value: Tensor, batch: Batch, impl: Any) -> Tensor:
    """`query` is [tokens, heads, size]. `key` and `value` are [sequences, length, heads, size]."""
    starts, lengths = batch.query_start_loc.long(), batch.seq_lens.long()
    counts, step = starts.diff(), torch.arange(batch.max_query_len, device=query.device)
    rows = query[(starts[:-1, None] + step).clamp(0, len(query) - 1)].float()
    place = torch.arange(key.shape[1], device=query.device)
    filled = place < lengths[:, None]
    distance = ((lengths - counts)[:, None] + step)[..., None] - place
    visible = filled[:, None] & ((distance >= 0) | (not batch.causal))
    if (window := (getattr(impl, "sliding_window", None) or (-1, -1))[0]) >= 0:
        visible &= distance.abs() <= window
    key, value = (torch.where(filled[..., None, None], x, 0) for x in (key, value))
    groups = rows.unflatten(2, (key.shape[2], -1))
    scores = torch.einsum("sqkgd,slkd->sqkgl", groups, key) * impl.scale
    if cap := getattr(impl, "logits_soft_cap", None):
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill(~visible[:, :, None, None], -torch.inf)
    if (sinks := getattr(impl, "sinks", None)) is not None:
        extra = sinks.float().view(key.shape[2], -1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat((scores, extra), -1)
    weights = scores.softmax(-1)[..., : len(place)].masked_fill(~visible[:, :, None, None], 0)
    return torch.einsum("sqkgl,slkd->sqkgd", weights, value).flatten(2, 3)[step < counts[:, None]]


def _cached(cache: Tensor, batch: Batch) -> Tensor:
    """[sequences, length, ...] from a cache of [blocks, block size, ...]."""
    if not cache.is_floating_point():
        cache = cache.view(torch.float8_e4m3fn)
    size = cache.shape[1]
    place = torch.arange(batch.max_seq_len, device=cache.device)
    blocks = batch.block_table.long()[:, place // size]
    return cache[torch.where(place < batch.seq_lens[:, None], blocks, 0), place % size].float()


def _unpaged(x: Tensor, batch: Batch) -> Tensor:
    """[sequences, length, ...] from the tokens of this step."""
    step = torch.arange(batch.max_query_len, device=x.device)
    return x[(batch.query_start_loc.long()[:-1, None] + step).clamp(0, len(x) - 1)].float()


def _is_fp8(layer: Any) -> bool:
    kind = layer.kv_cache_dtype
    known = "auto", "float16", "bfloat16", "fp8", "fp8_e4m3"
    not_covered(kind not in known, f"attention over a KV cache of type {kind}")
    return kind.startswith("fp8")


def _stands_in(metadata: Any, method: Any) -> bool:
    return isinstance(metadata, MadeUpBatch) or (metadata is not None and is_vllms(method))


def _refuse_other_queries(rest: tuple[Any, ...]) -> None:
    """Some backends read these in place of the query, for some of the tokens."""
    not_covered(any(isinstance(x, Tensor) for x in rest), "attention with a second query")


def _store(out: Tensor, result: Tensor, scale: Tensor | None, block_scale: Tensor | None) -> None:
    out = out[: len(result)]
    if scale is None:
        store(out, result)
    elif block_scale is None:
        fp8.quantise_static(out, result, scale)
    else:
        nvfp4.quantise(out.flatten(1), block_scale, result.flatten(1), scale)


@reference("vllm")
def unified_attention_with_output(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    layer_name: Any,
    output_scale: Tensor | None = None,
    output_block_scale: Tensor | None = None,
    *rest: Any,
) -> None:
    metadata, layer, cache, slots = attention_context(layer_name)
    if not _stands_in(metadata, layer.impl.forward):
        return attention.unified_attention_with_output(
            query, key, value, output, layer_name, output_scale, output_block_scale, *rest
        )
    for name in _UNSUPPORTED:
        given = (getattr(owner, name, None) for owner in (layer.impl, metadata))
        not_covered(any(each is not None for each in given), f"attention with {name}")
    _refuse_other_queries(rest[1:])  # The first only orders attention after the cache's update.
    if output_scale is not None or output_block_scale is not None:
        by_blocks = output_block_scale is not None
        kind = quant_utils.kNvfp4Dynamic if by_blocks else quant_utils.kFp8StaticTensorSym
        backend = type(layer.impl).__name__
        need(layer.impl.fused_output_quant_supported(kind), f"no such output scale in {backend}")
    need(query.shape[1:] == (layer.num_heads, layer.head_size), "a query with the layer's heads")
    batch = Batch.of(metadata, len(query))
    if layer.attn_type.startswith("encoder") and layer.attn_type != "encoder_decoder":
        batch = batch.without_context(causal=False)
        keys, values = _unpaged(key, batch), _unpaged(value, batch)
    else:
        if layer.attn_backend.forward_includes_kv_cache_update and key is not None:
            layer.impl.do_kv_cache_update(layer, key, value, cache, slots)
        sizes = [layer.head_size, layer.head_size_v]
        keys, values = _cached(cache.transpose(1, 2), batch).split(sizes, -1)
        if _is_fp8(layer):
            keys, values = keys * layer._k_scale.view(-1, 1), values * layer._v_scale.view(-1, 1)
    if layer.query_quant is not None and layer.impl.supports_quant_query_input:
        query = query.float() * layer._q_scale.view(-1, 1)
    result = _attend(query, keys, values, batch, layer.impl)
    if isinstance(metadata, MadeUpBatch) and key is not None:
        own = batch.without_context()
        result = result + _attend(query, _unpaged(key, own), _unpaged(value, own), own, layer.impl)
    return _store(output, result.to(layer.dtype), output_scale, output_block_scale)


def _latent_attention(q: Tensor, latents: Tensor, batch: Batch, layer: Any, like: Tensor) -> Tensor:
    kv_c, k_pe = latents.split([layer.kv_lora_rank, layer.qk_rope_head_dim], -1)
    both = layer.kv_b_proj(kv_c.flatten(0, 1).to(like.dtype))[0].float()
    both = both.view(*latents.shape[:2], layer.num_heads, -1)
    k_nope, values = both.split([layer.qk_nope_head_dim, layer.v_head_dim], -1)
    keys = torch.cat((k_nope, k_pe[:, :, None].expand(-1, -1, layer.num_heads, -1)), -1)
    return _attend(q, keys, values, batch, layer.impl)


@reference("vllm")
def unified_mla_attention_with_output(
    q: Tensor,
    kv_c_normed: Tensor,
    k_pe: Tensor,
    output: Tensor,
    layer_name: Any,
    output_scale: Tensor | None = None,
    output_block_scale: Tensor | None = None,
    kv_cache_dummy_dep: Tensor | None = None,
    quant_group_size: int | None = None,
    quant_scale_ue8m0: bool | None = None,
    *rest: Any,
) -> None:
    metadata, layer, cache, _ = attention_context(layer_name)
    if not _stands_in(metadata, layer.impl.forward_mqa):
        return mla_attention.unified_mla_attention_with_output(
            *(q, kv_c_normed, k_pe, output, layer_name, output_scale, output_block_scale),
            *(kv_cache_dummy_dep, quant_group_size, quant_scale_ue8m0, *rest),
        )
    not_covered(layer.impl.is_sparse, "sparse MLA")
    _refuse_other_queries(rest)
    cached, fresh = Batch.of_latent(metadata, len(q))
    parts = []
    if cached:
        latents = _cached(cache, cached) * (layer._k_scale if _is_fp8(layer) else 1)
        parts.append(_latent_attention(q, latents, cached, layer, kv_c_normed))
    if fresh:
        latents = _unpaged(torch.cat((kv_c_normed, k_pe.flatten(1)), -1), fresh)
        parts.append(_latent_attention(q, latents, fresh, layer, kv_c_normed))
    joined = parts[0] + parts[1] if isinstance(metadata, MadeUpBatch) else torch.cat(parts)
    result = joined.flatten(1).to(kv_c_normed.dtype)
    if output_scale is not None or output_block_scale is None:
        return _store(output, result, output_scale, output_block_scale)
    need(quant_group_size, "quant_group_size for scales by groups")
    out, scales = output[: len(result)], output_block_scale[: len(result)]
    limits = 1e-10, -fp8.LARGEST, fp8.LARGEST
    return fp8.per_token_group_fp8_quant(
        result, out, scales, quant_group_size or 0, *limits, bool(quant_scale_ue8m0)
    )


@reference("_vllm_fa3_C")
def get_scheduler_metadata(batch_size: int, *_: Any) -> Tensor:
    """FlashAttention's plan for dividing its work, which the references do not read."""
    return torch.zeros(1, dtype=torch.int32)

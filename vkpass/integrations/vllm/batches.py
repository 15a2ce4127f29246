"""The batch in vLLM's forward context, and one that is made up where the context has none.

With no batch, as in vLLM's profiling run, attention writes zeros and nothing is cached. Any two
graphs would agree on that, so a check gives these ops one prompt and a KV cache of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from vllm import forward_context
from vllm.model_executor.layers.attention import attention
from vllm.utils.torch_utils import _resolve_layer_name

from vkpass.compat import patched
from vkpass.compat.core import no_dispatch_modes
from vkpass.results import Undecidable

_BLOCK_SIZE = 16
_EARLIER_TOKENS = 3  # so that attention also reads what the cache held before the call

_caches: WeakKeyDictionary[Any, dict[int, Tensor]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Batch:
    """The fields have the names that they have in the metadata of vLLM's backends."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    max_query_len: int
    max_seq_len: int
    causal: bool = True

    @classmethod
    def of(cls, metadata: Any, tokens: int) -> "Batch":
        _check_tokens(metadata, tokens)
        try:
            found = {name: getattr(metadata, name) for name in cls.__dataclass_fields__}
        except AttributeError:
            raise Undecidable(
                f"the reference for attention cannot read a {type(metadata).__name__}; choose "
                "the backend FLASH_ATTN or TRITON_ATTN, or give the op in `references`"
            ) from None
        return Batch(**found)

    @classmethod
    def of_latent(cls, metadata: Any, tokens: int) -> tuple["Batch | None", "Batch | None"]:
        """The sequences that MLA reads from the cache, and those that it takes as given."""
        if isinstance(metadata, MadeUpBatch):
            return metadata, metadata.without_context()
        _check_tokens(metadata, tokens)
        starts, count, decode = metadata.query_start_loc, metadata.num_decodes, metadata.decode
        if metadata.prefill is not None and metadata.prefill.chunked_context is not None:
            raise Undecidable("the reference for MLA does not support a prefill with context")
        longest = metadata.max_query_len, metadata.max_seq_len
        cached = decode and Batch(
            starts[: count + 1], decode.seq_lens, decode.block_table, *longest
        )
        prompts = starts[count:]
        return cached, metadata.prefill and Batch(prompts, prompts.diff(), starts[:0], *longest)

    def without_context(self, causal: bool = True) -> "Batch":
        lengths = self.query_start_loc.diff()
        return replace(self, seq_lens=lengths, max_seq_len=self.max_query_len, causal=causal)


class MadeUpBatch(Batch):
    """Attention adds what it gets from its arguments to what it gets from the cache.

    A real backend reads one or the other, and with no batch nothing says which.
    """


def _check_tokens(metadata: Any, tokens: int) -> None:
    if tokens < getattr(metadata, "num_actual_tokens", 0):
        raise RuntimeError(f"the batch has {metadata.num_actual_tokens} tokens, not {tokens}")


def attention_context(layer_name: Any) -> tuple[Any, Any, Any, Any]:
    """The metadata, the layer, its cache and its slots."""
    return attention.get_attention_context(_resolve_layer_name(layer_name))


def is_vllms(method: Callable[..., Any]) -> bool:
    """False for a method of the user's own backend, which no reference may replace."""
    return getattr(method, "__module__", "").startswith("vllm.")


def lacks_batch(layer_name: Any, reads: bool) -> bool:
    """True if an op that reads this layer's cache, or one that writes it, would do nothing."""
    if not forward_context.is_forward_context_available():
        raise Undecidable("attention needs a forward context; run inside set_forward_context")
    metadata, _, _, slots = attention_context(layer_name)
    return metadata is None if reads else slots is None


@contextmanager
def made_up_batch(layer_name: Any, first: Tensor, reads: bool) -> Iterator[None]:
    """Give the layer a prompt with as many tokens as `first` has rows."""
    name, context = _resolve_layer_name(layer_name), forward_context.get_forward_context()
    layer, length = context.no_compile_layers[name], _EARLIER_TOKENS + len(first)
    blocks = 1 << max(2, (length // _BLOCK_SIZE).bit_length())
    caches = _caches.setdefault(layer, {})
    if blocks not in caches:
        with no_dispatch_modes():  # It outlives the run, which then finds it as state.
            caches[blocks] = _empty_cache(layer, blocks, first.device)
    counted = torch.arange(max(length, blocks), device=first.device)
    starts, lengths = counted.new_tensor([0, len(first)]), counted.new_tensor([length])
    batch = MadeUpBatch(starts, lengths, counted[None, :blocks], len(first), length)
    with (
        patched(layer, "kv_cache", caches[blocks]),
        patched(context, "attn_metadata", batch if reads else None),
        patched(context, "slot_mapping", {name: counted[_EARLIER_TOKENS:length]}),
    ):
        yield


def _empty_cache(layer: Any, blocks: int, device: torch.device) -> Tensor:
    is_latent = hasattr(layer, "kv_lora_rank")
    if layer.kv_cache_dtype.startswith("fp8"):
        dtype = torch.float8_e4m3fn
    else:
        dtype = layer.kv_b_proj.params_dtype if is_latent else layer.dtype
    if is_latent:
        return torch.zeros(blocks, _BLOCK_SIZE, layer.head_size, dtype=dtype, device=device)
    shape = blocks, _BLOCK_SIZE, layer.num_kv_heads, layer.head_size + layer.head_size_v
    return torch.zeros(shape, dtype=dtype, device=device).transpose(1, 2)

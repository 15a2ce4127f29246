"""What vLLM's ops promise beyond their schemas."""

import operator
from collections.abc import Callable
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.compat.core import pytree, storage_id
from vkpass.compat.dispatch import call_kernel
from vkpass.integrations.vllm.registered import REFERENCES
from vkpass.ops.effects import bind, is_operator, written_arguments
from vkpass.ops.observing import traced_value
from vkpass.values.snapshot import placeholders
from vkpass.values.tensors import tensors_in

READ_THE_CACHE = "unified_attention_with_output", "unified_mla_attention_with_output"
WRITE_THE_CACHE = (
    "unified_kv_cache_update",
    "unified_mla_kv_cache_update",
    "fused_rope_and_unified_kv_cache_update",
    "fused_rope_unified_mla_kv_cache_update",
    "fused_qk_norm_rope_and_unified_kv_cache_update",
    "fused_qk_norm_mrope_and_unified_kv_cache_update",
)


def _takes_donations(op: Any) -> bool:
    return is_operator(op) and op.namespace == "vllm_ir" and str(op).endswith(".maybe_inplace")


def donated_inputs(module: GraphModule | None) -> frozenset[int]:
    """The inputs that `maybe_inplace` gets as activations, themselves or through a view."""
    if module is None:
        return frozenset()

    def storages(value: Any) -> set[int]:
        return set(map(storage_id, tensors_in(torch.fx.node.map_arg(value, traced_value))))

    given: set[int] = set()
    for node in module.graph.nodes:
        if _takes_donations(node.target):
            arguments = bind(node.target, node.args, node.kwargs)
            given |= storages([arguments[name] for name in written_arguments(node.target)])
    inputs = placeholders(module) if given else ()
    return frozenset(i for i, node in enumerate(inputs) if storages(node) & given)


def caller(op: Any) -> Callable[..., Any] | None:
    name = op.name().partition("::")[2]
    if _takes_donations(op):
        return lambda *args, **kwargs: _in_new_memory(_kernel(op, args, kwargs))
    if name in (*READ_THE_CACHE, *WRITE_THE_CACHE):
        return lambda *args, **kwargs: _with_a_batch(op, name, args, kwargs)
    if _rotates(op):
        return lambda *args, **kwargs: _kernel(op, args, kwargs)
    return None


def _rotates(op: Any) -> bool:
    return op.namespace == "vllm_ir" and op.name().startswith("vllm_ir::rotary_embedding")


def _check_one_position_for_each_token(positions: Tensor, query: Tensor, **_: Any) -> None:
    """The op would reshape any query that divides evenly, so such sizes would count as valid."""
    if positions.numel() not in accumulate(query.shape[:-1], operator.mul):
        raise RuntimeError("the op needs one position for each token")


def _kernel(op: Any, args: Any, kwargs: Any) -> Any:
    if _rotates(op):
        _check_one_position_for_each_token(**bind(op, args, kwargs))
    if op in REFERENCES:
        return REFERENCES[op](*args, **kwargs)
    return call_kernel(op, next(iter(tensors_in((args, kwargs)))).device, args, kwargs)


def _in_new_memory(results: Any) -> Any:
    """A result may be a donated argument, which nothing else may read any more."""
    return pytree.tree_map_only(Tensor, lambda x: torch.empty_like(x).copy_(x), results)


def _with_a_batch(op: Any, name: str, args: Any, kwargs: Any) -> Any:
    from vkpass.integrations.vllm import batches

    arguments, reads = bind(op, args, kwargs), name in READ_THE_CACHE
    if not batches.lacks_batch(arguments["layer_name"], reads):
        return _kernel(op, args, kwargs)
    with batches.made_up_batch(arguments["layer_name"], args[0], reads):
        if not reads:
            return _kernel(op, args, kwargs)
        # No backend could read the metadata of that batch, even on a GPU.
        attention = import_module("vkpass.integrations.vllm.references.attention")
        return getattr(attention, name)(*args, **kwargs)

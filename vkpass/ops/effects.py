"""The effects of an operator, read from its schema and tags."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from vkpass.compat.core import OpOverload, schema_of

aten = torch.ops.aten

BUILT_IN_NAMESPACES = frozenset({"aten", "prims", "prim", "inductor", "mkldnn", "mkl", "onednn"})

ALLOCATORS = frozenset(
    {
        aten.empty.memory_format,
        aten.empty_like.default,
        aten.empty_strided.default,
        aten.empty_permuted.default,
        aten.new_empty.default,
        aten.new_empty_strided.default,
        torch.ops.prims.empty.default,
        torch.ops.prims.empty_strided.default,
        torch.ops.prims.empty_permuted.default,
    }
)
"""Ops whose result is memory that nobody wrote."""

# Batch norm updates its running statistics, though these schemas do not say so.
_UNDECLARED_WRITES = {
    "aten::native_batch_norm": ("running_mean", "running_var"),
    "aten::cudnn_batch_norm": ("running_mean", "running_var"),
    "aten::miopen_batch_norm": ("running_mean", "running_var"),
    "aten::batch_norm": ("running_mean", "running_var"),
    "aten::_batch_norm_impl_index": ("running_mean", "running_var"),
    "aten::batch_norm_update_stats": ("running_mean", "running_var"),
    "aten::batch_norm_gather_stats": ("running_mean", "running_var"),
    "aten::batch_norm_gather_stats_with_counts": ("running_mean", "running_var"),
    "aten::instance_norm": ("running_mean", "running_var"),
}

# An op that is tagged as random draws nothing when one of these arguments is false or zero.
_RANDOMNESS_SWITCHES = ("dropout_p", "train", "training")


def is_operator(target: Any) -> bool:
    return isinstance(target, OpOverload)


def is_custom(target: Any) -> bool:
    """An operator from outside PyTorch, whose schema and fake might not tell the truth."""
    return is_operator(target) and target.namespace not in BUILT_IN_NAMESPACES


def is_collective(target: Any) -> bool:
    return is_operator(target) and "c10d" in target.namespace


@cache
def is_seeded_by_argument(op: Any) -> bool:
    """Inductor's random ops, whose numbers are a function of a seed tensor."""
    return op.name() in ("prims::inductor_random", "prims::inductor_randint")


def is_check(target: Any) -> bool:
    """A built-in op that exists only to raise, such as an assertion."""
    if not is_operator(target) or is_custom(target):
        return False
    return not (schema_of(target).returns or written_arguments(target))


@cache
def written_arguments(op: Any) -> tuple[str, ...]:
    """The names of the arguments that `op` may write. It may read them too."""
    schema = schema_of(op)
    declared = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    return declared or _UNDECLARED_WRITES.get(schema.name, ())


@cache
def returns_alias(op: Any) -> bool:
    """True if the schema lets a result share memory with an argument."""
    return any(result.alias_info is not None for result in schema_of(op).returns)


@cache
def _parameters(op: Any) -> tuple[tuple[str, Any], ...]:
    return tuple((a.name, a.default_value) for a in schema_of(op).arguments)


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call by its schema name, in schema order, with defaults filled in."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, default) in enumerate(_parameters(op))
    }


def draws_random(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """True if this call may advance a random generator."""
    if not is_operator(op) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    bound = bind(op, args, kwargs)
    switches = (bound.get(name) for name in _RANDOMNESS_SWITCHES)
    return not any(isinstance(value, bool | int | float) and not value for value in switches)

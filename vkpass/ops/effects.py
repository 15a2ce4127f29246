"""The effects of an operator, from its schema, its tags and the table of undeclared effects."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from vkpass.compat.core import OpOverload, schema_of
from vkpass.ops.undeclared import COLLECTIVE_NAMESPACES, UNDECLARED, VIEWS_THAT_MAY_COPY, Undeclared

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
"""Ops that return uninitialised memory."""

# A random op of torch's draws nothing when one of these arguments is false or zero.
_RANDOMNESS_SWITCHES = ("dropout_p", "train", "training")

_NOTHING = Undeclared()


def is_operator(target: Any) -> bool:
    return isinstance(target, OpOverload)


def is_custom(target: Any) -> bool:
    """True for an operator from outside PyTorch, whose schema and fake might be wrong."""
    return is_operator(target) and target.namespace not in BUILT_IN_NAMESPACES


def is_collective(target: Any) -> bool:
    """True for one of torch's collectives, and for any other op that takes a process group."""
    return is_operator(target) and (is_torch_collective(target) or _takes_group(target))


def is_torch_collective(op: Any) -> bool:
    return op.namespace in COLLECTIVE_NAMESPACES


@cache
def _takes_group(op: Any) -> bool:
    """A traced graph cannot hold a group, so torch's convention is to pass a `group_name`."""
    arguments = schema_of(op).arguments
    return any(a.name == "group_name" or ".c10d." in str(a.type) for a in arguments)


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
def declared_writes(op: Any) -> tuple[str, ...]:
    """The arguments that the schema marks as written. Functionalization knows only these."""
    return tuple(a.name for a in schema_of(op).arguments if a.alias_info and a.alias_info.is_write)


def written_arguments(op: Any, bound: Mapping[str, Any] | None = None) -> tuple[str, ...]:
    """The names of the arguments that `op` may write, in the call `bound` or else in any call."""
    return _with_undeclared(op, declared_writes(op), _undeclared(op, bound).writes)


def aliased_arguments(op: Any, bound: Mapping[str, Any] | None = None) -> tuple[str, ...]:
    """The names of the arguments whose memory a result may share."""
    return _with_undeclared(op, _declared_aliases(op), _undeclared(op, bound).aliases)


def undeclared_aliases(op: Any, bound: Mapping[str, Any]) -> tuple[str, ...]:
    """The aliased arguments that the schema leaves out, and that the fake may leave out too."""
    return tuple(name for name in aliased_arguments(op, bound) if name not in _declared_aliases(op))


def returns_alias(op: Any) -> bool:
    return bool(aliased_arguments(op))


@cache
def is_view(op: Any) -> bool:
    """True for an op that always returns views, and so reads no element."""
    plain = returns_alias(op) and not (written_arguments(op) or is_custom(op))
    return plain and schema_of(op).name not in VIEWS_THAT_MAY_COPY


@cache
def _declared_aliases(op: Any) -> tuple[str, ...]:
    schema = schema_of(op)
    if all(result.alias_info is None for result in schema.returns):
        return ()
    return tuple(a.name for a in schema.arguments if a.alias_info)


def _undeclared(op: Any, bound: Mapping[str, Any] | None) -> Undeclared:
    row = _row(op)
    return row if bound is None or row.when(bound) else _NOTHING


@cache
def _row(op: Any) -> Undeclared:
    return UNDECLARED.get(schema_of(op).name, _NOTHING)


def _with_undeclared(op: Any, declared: tuple[str, ...], more: tuple[str, ...]) -> tuple[str, ...]:
    if not more:
        return declared
    return tuple(name for name, _ in _parameters(op) if name in declared or name in more)


@cache
def _parameters(op: Any) -> tuple[tuple[str, Any], ...]:
    return tuple((a.name, a.default_value) for a in schema_of(op).arguments)


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call by its schema name, in schema order, with defaults filled in."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, default) in enumerate(_parameters(op))
    }


@cache
def is_random(op: Any) -> bool:
    """True if some call of `op` may advance a random generator."""
    takes_generator = any("Generator" in str(a.type) for a in schema_of(op).arguments)
    return takes_generator or torch.Tag.nondeterministic_seeded in op.tags or _row(op).random


def draws_random(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """True if this call may advance a random generator."""
    if not (is_operator(op) and is_random(op)):
        return False
    bound = {} if is_custom(op) else bind(op, args, kwargs)
    switches = (bound.get(name) for name in _RANDOMNESS_SWITCHES)
    return not any(isinstance(value, bool | int | float) and not value for value in switches)

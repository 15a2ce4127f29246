"""What the prover takes for granted about torch's own operators, by their qualified names.

An operator in none of these tables is an unknown function of its operands' values and strides.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from vkpass.compat.core import schema_of
from vkpass.ops.effects import is_custom, written_arguments


def named(namespace: str, names: str) -> frozenset[str]:
    return frozenset(f"{namespace}::{name}" for name in names.split())


def name_of(op: Any) -> str:
    return schema_of(op).name


# Like pointwise ops and reductions, these compute the same from any strides, up to rounding.
_IGNORE_STRIDES = named(
    "aten",
    """
    mm bmm addmm baddbmm addbmm mv addmv dot matmul linear cat stack where index _unsafe_index
    index_select gather embedding index_put _unsafe_index_put index_add index_copy index_fill
    scatter scatter_add scatter_reduce masked_fill masked_scatter masked_select nonzero take
    cumsum cumprod logcumsumexp sum mean prod amax amin max min argmax argmin any all var std
    var_mean logsumexp linalg_vector_norm _softmax _log_softmax _safe_softmax softmax log_softmax
    _softmax_backward_data _log_softmax_backward_data sort topk flip roll tril triu repeat
    constant_pad_nd convolution native_layer_norm layer_norm rms_norm gelu silu floor_divide
    slice_backward select_backward embedding_dense_backward _local_scalar_dense
    """,
) | named("prims", "add sub mul div neg sum amax amin var where cat rev fma")

IGNORE_FIRST_VALUES = named(
    "aten",
    """
    zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full
    fill zero uniform normal_functional exponential cauchy geometric log_normal random
    """,
)
"""These read only the layout of their first operand."""

NEVER_RAISE = named("aten", "zeros ones zeros_like ones_like new_zeros new_ones")
"""A pass may leave an unused call of these behind. Any other new call might raise."""

COPIES = named(
    "aten", "clone _to_copy lift_fresh_copy contiguous reshape flatten to type_as reshape_as"
) | named("prims", "clone convert_element_type copy_strided inductor_force_stride_order")
"""Unless the result is a view, it holds the first operand's elements in order, cast if need be."""

RELAYOUTS = named("aten", "t_ transpose_ squeeze_ unsqueeze_ swapaxes_ swapdims_ detach_")
"""These change how a tensor views its storage, and nothing in the storage."""

UNMODELLED = (
    named("aten", "set_ set resize_ resize resize_as_ resize_as _resize_output_ _resize_output")
    | named("aten", "set_data is_set_to _reshape_alias_copy _lazy_clone")
    | named("prims", "resize")
    | named("inductor", "resize_storage_bytes_ _reinterpret_tensor _alloc_from_pool")
    | named("inductor", "accumulate_grad_")
)
"""These replace or resize a storage, or access it in an unusual way."""

CHECKS = named(
    "aten",
    """
    _assert_async _assert_scalar _linalg_check_errors sym_constrain_range
    sym_constrain_range_for_size
    """,
)


def _is_number(value: Any, number: int) -> bool:
    return type(value) in (int, float) and repr(float(value)) == repr(float(number))


def _is_integral(bound: Mapping[str, Any]) -> bool:
    dtype = bound["self"].layout.dtype
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _is_neutral(number: int) -> Callable[[Mapping[str, Any]], bool]:
    return lambda bound: (
        _is_number(bound["other"], number)
        and not bound["self"].layout.dtype.is_complex
        and bound.get("rounding_mode") is None
        and _is_number(bound.get("alpha", 1), 1)
    )


IDENTITIES: dict[str, Callable[[Mapping[str, Any]], bool]] = {
    "aten::repeat": lambda bound: all(_is_number(n, 1) for n in bound["repeats"]),
    "aten::constant_pad_nd": lambda bound: all(_is_number(n, 0) for n in bound["pad"]),
    "aten::cat": lambda bound: len(bound["tensors"]) == 1,
    "aten::pow": lambda bound: _is_number(bound["exponent"], 1),
    "aten::mul": _is_neutral(1),
    "aten::div": _is_neutral(1),
    "aten::sub": _is_neutral(0),
    # Not for floats: -0.0 + 0 is 0.0, and a later division would show it.
    "aten::add": lambda bound: _is_neutral(0)(bound) and _is_integral(bound),
    "aten::ceil": _is_integral,
    "aten::floor": _is_integral,
    "aten::trunc": _is_integral,
    "aten::round": lambda bound: _is_integral(bound) and "decimals" not in bound,
}
"""Conditions under which a call with one tensor operand and an unchanged dtype is a copy."""


def is_factory(op: Any) -> bool:
    """True for an op such as `arange` or `zeros_like`, whose result has no gradient."""
    takes_options = any(argument.name == "pin_memory" for argument in schema_of(op).arguments)
    return takes_options and name_of(op) not in COPIES and not is_custom(op)


def ignores_strides(op: Any) -> bool:
    name = name_of(op)
    plain = torch.Tag.pointwise in op.tags or name in _IGNORE_STRIDES or name in IGNORE_FIRST_VALUES
    return plain and not is_custom(op)


def viewed_by(op: Any) -> Any:
    """For an op such as `permute_copy`, the view that it copies."""
    if torch.Tag.view_copy not in op.tags or is_custom(op):
        return None
    return _overload(name_of(op).removesuffix("_copy"), _parameters(op))


_VARIANT_NAMES = {
    "aten::normal_": "aten::normal_functional",
    "prims::_unsafe_index_put_": "aten::_unsafe_index_put",
    "aten::__iand__": "aten::__and__",
    "aten::__ior__": "aten::__or__",
    "aten::__ixor__": "aten::__xor__",
    "aten::__ilshift__": "aten::__lshift__",
    "aten::__irshift__": "aten::__rshift__",
}


@cache
def functional_variant(op: Any) -> Any:
    """The op that returns what the in-place or `out=` op `op` writes, if there is one.

    A custom op has none: that `foo_` and `foo` agree would be a guess.
    """
    written = written_arguments(op)
    if not written or op.namespace not in ("aten", "prims", "_c10d_functional"):
        return None
    name, arguments = name_of(op), schema_of(op).arguments
    if written == tuple(argument.name for argument in arguments if argument.is_out):
        return _overload(name, _parameters(op, without=written))
    if written == (arguments[0].name,) and name.endswith("_"):
        return _overload(_VARIANT_NAMES.get(name, name[:-1]), _parameters(op))
    return None


def _parameters(op: Any, without: tuple[str, ...] = ()) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in schema_of(op).arguments if a.name not in without]


def _overload(name: str, parameters: list[tuple[str, str]]) -> Any:
    namespace, _, base = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), base, None)
    overloads = [getattr(packet, o) for o in packet.overloads()] if packet is not None else []
    matching = (o for o in overloads if _parameters(o) == parameters and not written_arguments(o))
    return next(matching, None)

"""torch's private operators, and private ways to look up an operator."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from vkpass.compat import require
from vkpass.compat.core import OpNamespace, OpOverload, OpOverloadPacket

has_registered_effect = require("torch._higher_order_ops.effects:has_effects")
log_api_usage = require("torch._C:_log_api_usage_once")
_resolve_packet = require("torch._C:_jit_resolve_packet")
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
RESHAPE_ALIAS = torch.ops.aten._reshape_alias.default
TO_COPY = torch.ops.aten._to_copy.default
can_auto_functionalize = require(
    "torch._higher_order_ops.auto_functionalize:can_auto_functionalize"
)
grouped_mm = require("torch:_grouped_mm")
assert_async = require("torch:_assert_async")


def inductor_prims() -> Any:
    """The module of Inductor's own operators, such as its seeded random ops."""
    return require("torch._inductor.inductor_prims")


def overload_for(packet: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return getattr(packet, _resolve_packet(packet._qualified_op_name, *args, **kwargs))


@cache
def native_functions() -> frozenset[Any]:
    """torch's functions that are generated from operator schemas."""
    spaces = [require(f"torch._C:{name}") for name in ("_VariableFunctions", "_nn")]
    members = (getattr(space, name) for space in spaces for name in dir(space))
    return frozenset(member for member in members if callable(member))


def operators_in(namespace: str) -> list[Any]:
    found = []
    for full in sorted(torch._C._dispatch_get_all_op_names()):
        if full.startswith(f"{namespace}::"):
            name, _, overload = full.partition("::")[2].partition(".")
            packet = getattr(getattr(torch.ops, namespace), name)
            found.append(getattr(packet, overload or "default"))
    return found


def namespace_of(value: Any) -> str | None:
    """The namespace of a `custom_op`, an overload, a packet or a member of `torch.ops`."""
    kind = type(value)
    if issubclass(kind, torch.library.CustomOpDef):
        return value._namespace
    if issubclass(kind, OpOverload):
        return value.namespace
    if issubclass(kind, OpOverloadPacket):
        return value._qualified_op_name.partition("::")[0]
    return value.name if issubclass(kind, OpNamespace) else None


def is_registered(op: Any) -> bool:
    """False once the library that defined an operator has been destroyed."""
    return torch._C._dispatch_has_kernel(op.name())

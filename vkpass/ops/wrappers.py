"""Reads the higher-order ops that wrap one operator: `auto_functionalized` and `with_effects`."""

from collections.abc import Collection
from typing import Any

from torch.fx import Node

from vkpass.compat.core import (
    AUTO_FUNCTIONALIZED,
    AUTO_FUNCTIONALIZED_V2,
    CLONED_ARGUMENTS_KEY,
    TRITON_FUNCTIONAL,
    WITH_EFFECTS,
    HigherOrderOperator,
)
from vkpass.compat.dispatch import CLONE_OPTIONS
from vkpass.ops.effects import declared_writes, is_operator

FUNCTIONAL_WRAPPERS = (AUTO_FUNCTIONALIZED, AUTO_FUNCTIONALIZED_V2, TRITON_FUNCTIONAL, WITH_EFFECTS)
_VERSIONS = {AUTO_FUNCTIONALIZED: 1, AUTO_FUNCTIONALIZED_V2: 2}
_WRAPPED_POSITION = {AUTO_FUNCTIONALIZED: 0, AUTO_FUNCTIONALIZED_V2: 0, WITH_EFFECTS: 1}


def is_functionalized(target: Any) -> bool:
    return target is AUTO_FUNCTIONALIZED or target is AUTO_FUNCTIONALIZED_V2


def functionalized_version(target: Any) -> int | None:
    """1 or 2 for the two versions of `auto_functionalized`, and None for any other target."""
    return _VERSIONS[target] if is_functionalized(target) else None


def wrapped_op(node: Node) -> Any:
    """The operator inside a functional wrapper, or None."""
    if not isinstance(node.target, HigherOrderOperator) or node.target not in _WRAPPED_POSITION:
        return None
    position = _WRAPPED_POSITION[node.target]
    return node.args[position] if position < len(node.args) else node.kwargs.get("_mutable_op")


def callee(node: Node) -> Any:
    """What a node calls, through any wrapper."""
    return wrapped_op(node) or node.target


def mutable_operands(node: Node) -> dict[Any, Any]:
    """The operands that the wrapped op writes: keyed by name in v1, and by base index in v2."""
    if node.target is AUTO_FUNCTIONALIZED_V2:
        return dict(enumerate(node.kwargs.get("_all_bases") or ()))  # type: ignore[arg-type]
    op = wrapped_op(node)
    return {name: node.kwargs.get(name) for name in declared_writes(op)} if is_operator(op) else {}


def cloned_operands(node: Node) -> Collection[Any]:
    """The keys of the `mutable_operands` that are cloned. The others are written in place."""
    chosen = node.meta.get(CLONED_ARGUMENTS_KEY, node.kwargs.get(CLONE_OPTIONS[node.target]))
    return mutable_operands(node).keys() if chosen is None else chosen


def clone_keywords(node: Node) -> dict[str, Any]:
    """The keywords that tell a wrapper's kernel what reinplacing decided. Empty if it did not."""
    if not is_functionalized(node.target) or node.meta.get(CLONED_ARGUMENTS_KEY) is None:
        return {}
    return {CLONE_OPTIONS[node.target]: tuple(node.meta[CLONED_ARGUMENTS_KEY])}

"""What a node does to memory and to the random stream, at any stage.

This decides which reorderings are changes, and where regions are cut. No proof rests on it.
"""

import operator
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from vkpass.compat.core import (
    AUTO_FUNCTIONALIZED,
    AUTO_FUNCTIONALIZED_V2,
    CLONED_ARGUMENTS_KEY,
    TRITON_FUNCTIONAL,
    OpOverload,
    OpOverloadPacket,
    schema_of,
)
from vkpass.compat.triton_nodes import is_launch, read_launch, written_by
from vkpass.differ.labels import aten_packet, traced_value, wrapped_op
from vkpass.ops.effects import bind, draws_random, is_collective, returns_alias, written_arguments
from vkpass.results import Undecidable


class Behaviour(NamedTuple):
    writes: tuple[Node, ...] = ()
    aliases: tuple[Node, ...] = ()
    """The operands whose memory the result may share."""
    reads: bool = True
    """False for a view, which may move across a write."""
    ordered: bool = False
    """True for a random draw, a collective or a call made only for its side effect."""
    copies: int = 0


_PURE = Behaviour()

_COPIES = frozenset(
    {
        "clone",
        "clone_preserve_strides",
        "copy",
        "copy_",
        "as_strided_scatter",
        "diagonal_scatter",
        "select_scatter",
        "slice_scatter",
        "_generalized_scatter",
    }
)
# Their schemas say "view", but they copy when the layout or dtype does not allow one.
_MAY_COPY = frozenset({"contiguous", "flatten", "reshape", "reshape_as", "to"})
_RETURN_THEIR_INPUT = frozenset({"_unsafe_view", "float", "double", "half", "bfloat16", "type_as"})
_IN_PLACE_OPERATORS = frozenset(
    f"operator.{name}"
    for name in "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor setitem".split()  # noqa: SIM905
)


def nodes_in(value: Any) -> tuple[Node, ...]:
    found: list[Node] = []
    map_arg(value, found.append)
    return tuple(found)


def behaviour(node: Node, label: str) -> Behaviour:
    target = node.target
    if isinstance(target, OpOverload):
        return _of_operator(target, node)
    if target is operator.getitem:
        return Behaviour(aliases=nodes_in(node.args[0]), reads=isinstance(node.args[1], Node))
    if not node.op.startswith("call_"):
        return _PURE
    if is_launch(target):
        return _of_launch(node)
    if target is AUTO_FUNCTIONALIZED or target is AUTO_FUNCTIONALIZED_V2:
        return _of_wrapper(node)
    if isinstance(target, OpOverloadPacket) and len(overloads := _overloads(target)) == 1:
        return _of_operator(overloads[0], node)
    return _of_python_call(node, label)


@cache
def _fixed_behaviour(op: Any) -> Behaviour | None:
    """The behaviour of every call of `op`, if that does not depend on its arguments."""
    name = op.overloadpacket.__name__
    random = torch.Tag.nondeterministic_seeded in op.tags
    if random or written_arguments(op) or returns_alias(op) or name in _RETURN_THEIR_INPUT:
        return None
    return Behaviour(ordered=is_collective(op) or not schema_of(op).returns, copies=_copies(op))


def _copies(op: Any) -> int:
    return op.namespace in ("aten", "prims") and op.overloadpacket.__name__ in _COPIES


def _of_operator(op: Any, node: Node) -> Behaviour:
    if (fixed := _fixed_behaviour(op)) is not None:
        return fixed
    name = op.overloadpacket.__name__
    if op.is_view or name in _RETURN_THEIR_INPUT:
        return Behaviour(aliases=tuple(node.all_input_nodes[:1]), reads=name in _MAY_COPY)
    bound = bind(op, node.args, node.kwargs)
    writes = nodes_in([bound[name] for name in written_arguments(op)])
    return Behaviour(
        writes=writes,
        aliases=writes if returns_alias(op) else (),
        ordered=is_collective(op) or draws_random(op, node.args, node.kwargs),
        copies=_copies(op),
    )


def _of_wrapper(node: Node) -> Behaviour:
    """A wrapper clones what its op writes, but for the tensors that reinplacing has spared."""
    op = wrapped_op(node)
    mutable: dict[Any, Any] = {}
    if node.target is AUTO_FUNCTIONALIZED_V2:
        mutable = dict(enumerate(node.kwargs.get("_all_bases") or ()))  # type: ignore[arg-type]
    elif isinstance(op, OpOverload):
        mutable = {name: node.kwargs.get(name) for name in written_arguments(op)}
    cloned = node.meta.get(CLONED_ARGUMENTS_KEY)
    return _cloning(mutable, mutable if cloned is None else cloned)._replace(
        ordered=isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags
    )


def _of_launch(node: Node) -> Behaviour:
    arguments = read_launch(node.kwargs).arguments
    cloned: Any = node.kwargs["tensors_to_clone"] if node.target is TRITON_FUNCTIONAL else ()
    names = dict.fromkeys([*_written_by_kernel(node, arguments), *cloned])
    return _cloning({name: arguments.get(name) for name in names}, cloned)


def _written_by_kernel(node: Node, arguments: dict[str, Any]) -> Iterable[str]:
    if all(traced_value(operand) is not None for operand in node.all_input_nodes):
        try:
            return written_by(node.kwargs)
        except Undecidable:  # assume the worst
            pass
    return [name for name, value in arguments.items() if isinstance(value, Node)]


def _cloning(mutable: dict[Any, Any], cloned: Any) -> Behaviour:
    spared = nodes_in([value for key, value in mutable.items() if key not in cloned])
    clones = nodes_in([value for key, value in mutable.items() if key in cloned])
    return Behaviour(writes=spared, aliases=spared, copies=len(clones))


def _overloads(packet: Any) -> list[Any]:
    return [getattr(packet, name) for name in packet.overloads()]


def _of_python_call(node: Node, label: str) -> Behaviour:
    """Before AOTAutograd there are no schemas, but names follow ATen's."""
    name = label.rpartition(".")[2]
    packet = node.target if isinstance(node.target, OpOverloadPacket) else aten_packet(label)
    views, random = _packet_traits(packet)
    first = nodes_in(node.args[:1])
    in_place = (
        label in _IN_PLACE_OPERATORS
        or (name.endswith("_") and not name.endswith("__") and not label.startswith("operator."))
        or node.kwargs.get("inplace") is True
    )
    writes = (first if in_place else ()) + nodes_in(node.kwargs.get("out"))
    shares = views or name in _RETURN_THEIR_INPUT or label == "getattr"
    return Behaviour(
        writes=writes,
        aliases=writes or (first if shares else ()),
        reads=not views or name in _MAY_COPY or bool(writes),
        ordered=random,
        copies=name in _COPIES,
    )


@cache
def _packet_traits(packet: Any) -> tuple[bool, bool]:
    """Whether some overload is a view, and whether some overload is random."""
    overloads = _overloads(packet) if packet is not None else []
    return (
        any(op.is_view for op in overloads if returns_alias(op) and _takes_tensor(op)),
        any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads),
    )


def _takes_tensor(op: Any) -> bool:
    """False for TorchScript's overloads on lists and strings."""
    return isinstance(schema_of(op).arguments[0].type, torch.TensorType)

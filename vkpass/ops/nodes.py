"""What a node writes and aliases, and whether it must keep its order, at any stage.

An operator's effects come from its schema and from the table of undeclared effects. A Python call
is observed on fake tensors. A call about which nothing is known is assumed to have every effect.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from vkpass.compat.core import (
    TRITON_FUNCTIONAL,
    WITH_EFFECTS,
    HigherOrderOperator,
    OpOverloadPacket,
    schema_of,
)
from vkpass.compat.dispatch import is_composite
from vkpass.compat.inductor import generalized_scatters
from vkpass.compat.operators import is_registered
from vkpass.compat.triton_analysis import writes_through_pointers, written_by
from vkpass.compat.triton_nodes import is_launch, read_launch
from vkpass.ops import effects, wrappers
from vkpass.ops.functions import ARITHMETIC, generated_from, overloads
from vkpass.ops.observing import Observation, attribute, observe, traced_value
from vkpass.ops.ordering import is_ordered
from vkpass.results import Undecidable


class Effects(NamedTuple):
    writes: tuple[Node, ...] = ()
    aliases: tuple[Node, ...] = ()
    """The operands whose memory the result may share."""
    reads: bool = True
    """False for a view, which may move across a write."""
    ordered: bool = False
    """True for a random draw, a collective, or a call that may keep state."""
    copies: int = 0
    """How many tensors the call copies, if copying is its purpose."""


_PURE = Effects()

_COPIES = frozenset(
    {
        *(torch.ops.aten.clone, torch.ops.prims.clone, torch.ops.aten.copy, torch.ops.aten.copy_),
        *(torch.ops.aten.as_strided_scatter, torch.ops.prims.as_strided_scatter),
        *(torch.ops.aten.diagonal_scatter, torch.ops.aten.select_scatter),
        torch.ops.aten.slice_scatter,
    }
)
_IN_PLACE_OPERATORS = frozenset(
    getattr(operator, name)
    for name in """
    iadd isub imul imatmul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift iconcat
    setitem delitem
    """.split()  # noqa: SIM905
)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def effects_of(node: Node) -> Effects:
    target: Any = node.target
    if not node.op.startswith("call_"):
        return _PURE
    if effects.is_operator(target):
        return _of_operator_node(node)
    if target is operator.getitem and isinstance(node.args[1], int | str):
        return Effects(aliases=nodes_in(node.args[0]), reads=False)
    if is_launch(target):
        return _of_launch(node)
    if wrappers.is_functionalized(target):
        does = _cloning(wrappers.mutable_operands(node), wrappers.cloned_operands(node))
        return does._replace(ordered=_calls_ordered(node))
    if target is WITH_EFFECTS and effects.is_operator(op := wrappers.wrapped_op(node)):
        return _of_operator(op, node.args[2:], node.kwargs)._replace(ordered=True, reads=True)
    if isinstance(target, HigherOrderOperator) or (node.op == "call_module" and subgraphs(node)):
        return _of_nested(node)
    return _of_python_call(node)


def written_inputs(graph: Graph) -> set[int]:
    """The positions of the inputs that a graph may write, also through a view.

    This protects the user's tensors, so it assumes that a custom op or kernel writes every operand.
    """
    does = {n: _unknown(n) if _may_be_foreign(n) else effects_of(n) for n in graph.nodes}
    written = _written_roots(does)
    return {i for i, node in enumerate(graph.find_nodes(op="placeholder")) if node in written}


def _may_be_foreign(node: Node) -> bool:
    target = node.target
    ops = overloads(target) if isinstance(target, OpOverloadPacket) else [target]
    nested = isinstance(target, HigherOrderOperator) or node.op == "call_module"
    return nested or is_launch(target) or any(map(effects.is_custom, ops))


def nodes_in(value: Any) -> tuple[Node, ...]:
    found: list[Node] = []
    map_arg(value, found.append)
    return tuple(found)


def subgraphs(node: Node) -> list[GraphModule]:
    """The graphs that a node calls, as a submodule or as operands of a higher-order op."""
    named = [node] if node.op == "call_module" else []
    named += [operand for operand in node.all_input_nodes if operand.op == "get_attr"]
    found = (attribute(node.graph.owning_module, name) for name in named)
    return [module for module in found if isinstance(module, GraphModule)]


def _written_roots(does: dict[Node, Effects]) -> set[Node]:
    return _roots(does, (operand for one in does.values() for operand in one.writes))


def _roots(does: dict[Node, Effects], nodes: Iterable[Node]) -> set[Node]:
    """The placeholders and attributes whose memory `nodes` may share."""
    found = set(nodes)
    for node in reversed(does):
        if node in found:
            found.update(does[node].aliases)
    return {node for node in found if node.op in ("placeholder", "get_attr")}


def _tensor_operands(node: Node) -> tuple[Node, ...]:
    """The operands that may hold tensors, which excludes sizes and subgraphs."""
    root = node.graph.owning_module
    return tuple(
        operand
        for operand in node.all_input_nodes
        if not isinstance(traced_value(operand), _NUMBERS)
        and not (operand.op == "get_attr" and isinstance(attribute(root, operand), GraphModule))
    )


def _unknown(node: Node) -> Effects:
    operands = _tensor_operands(node)
    return Effects(writes=operands, aliases=operands, ordered=True)


def _of_operator_node(node: Node) -> Effects:
    op: Any = node.target
    if effects.is_custom(op) and torch.Tag.maybe_aliasing_or_mutating in op.tags:
        return _unknown(node)
    does = _of_operator(op, node.args, node.kwargs)
    if not _may_return_operand(op):
        return does
    seen = None if effects.is_custom(op) else observe(node)
    return does._replace(
        aliases=_tensor_operands(node) if seen is None else _observed(node, seen).aliases
    )


@cache
def _may_return_operand(op: Any) -> bool:
    """True for a composite op, which may return an operand even if its schema shows no alias."""
    tensors = any("Tensor" in str(result.type) for result in schema_of(op).returns)
    return tensors and is_registered(op) and is_composite(op) and not effects.returns_alias(op)


def _of_operator(op: Any, args: Sequence[Any], kwargs: Any) -> Effects:
    bound = effects.bind(op, args, kwargs)
    written, aliased = effects.written_arguments(op, bound), effects.aliased_arguments(op, bound)
    return Effects(
        writes=nodes_in([bound[name] for name in written]) if written else (),
        aliases=nodes_in([bound[name] for name in aliased]) if aliased else (),
        reads=not effects.is_view(op),
        ordered=is_ordered(op, bound),
        copies=op.overloadpacket in _COPIES,
    )


def _of_launch(node: Node) -> Effects:
    arguments = read_launch(node.kwargs).arguments
    cloned: Any = node.kwargs["tensors_to_clone"] if node.target is TRITON_FUNCTIONAL else ()
    written = _written_by_kernel(node)
    tensors = [name for name, value in arguments.items() if isinstance(value, Node)]
    names = dict.fromkeys([*(tensors if written is None else written), *cloned])
    # A kernel that writes no argument runs for some other effect, such as an assertion.
    return _cloning({n: arguments.get(n) for n in names}, cloned)._replace(ordered=not written)


def _written_by_kernel(node: Node) -> list[str] | None:
    """The names of the arguments that a kernel writes, or None if it may write anything."""
    if any(traced_value(operand) is None for operand in node.all_input_nodes):
        return None
    try:
        return None if writes_through_pointers(node.kwargs) else written_by(node.kwargs)
    except Undecidable:
        return None


def _cloning(mutable: dict[Any, Any], cloned: Any) -> Effects:
    """A wrapper clones the operands that its op writes, unless reinplacing removed the clone."""
    in_place = nodes_in([value for key, value in mutable.items() if key not in cloned])
    clones = nodes_in([value for key, value in mutable.items() if key in cloned])
    return Effects(writes=in_place, aliases=in_place, copies=len(clones))


def _calls_ordered(node: Node) -> bool:
    op = wrappers.wrapped_op(node)
    if effects.is_operator(op):
        return is_ordered(op, effects.bind(op, (), node.kwargs))
    return _of_nested(node).ordered


def _of_nested(node: Node) -> Effects:
    """The effects of a call of subgraphs.

    Higher-order ops map operands to subgraph inputs in different ways, so an effect on one input
    counts for every operand.
    """
    modules = subgraphs(node)
    ops: list[Any] = [argument for argument in node.args if effects.is_operator(argument)]
    if not (modules or ops):
        return _unknown(node)
    writes = any(effects.written_arguments(op) for op in ops)
    aliases = any(effects.returns_alias(op) or is_composite(op) for op in ops)
    ordered = any(is_ordered(op, {}) for op in ops)
    for module in modules:
        does = {inner: effects_of(inner) for inner in module.graph.nodes}
        written = _written_roots(does)
        writes |= any(root.op == "placeholder" for root in written)
        aliases |= bool(_roots(does, module.graph.output_node().all_input_nodes))
        ordered |= any(root.op == "get_attr" for root in written)
        ordered |= any(one.ordered for one in does.values())
    operands = _tensor_operands(node)
    return Effects(operands if writes else (), operands if aliases else (), ordered=ordered)


def _of_python_call(node: Node) -> Effects:
    target: Any = node.target
    first = nodes_in(node.args[:1])
    copying, in_place = generalized_scatters()
    if target is copying or target is in_place:
        return Effects(copies=1) if target is copying else Effects(writes=first, aliases=first)
    if node.op == "call_function" and target in ARITHMETIC and not _tensor_operands(node):
        return _PURE
    packet = None if node.op == "call_module" else generated_from(target)
    if (seen := observe(node)) is not None:
        return _observed(node, seen, is_copy=packet in _COPIES)
    if isinstance(packet, OpOverloadPacket):
        return _of_any_overload(node, packet)
    if target in _IN_PLACE_OPERATORS:
        return Effects(writes=first, aliases=first)
    if target in (operator.getitem, operator.pos, getattr, min, max):
        return Effects(aliases=_tensor_operands(node) if target in (min, max) else first)
    return _PURE if target in ARITHMETIC else _unknown(node)


def _observed(node: Node, seen: Observation, is_copy: bool = False) -> Effects:
    """Count an incidental copy as an alias: it depends on a traced layout, which may be stale."""
    operands = node.all_input_nodes
    return Effects(
        writes=tuple(operands[i] for i in sorted(seen.writes)),
        aliases=tuple(operands[i] for i in sorted(seen.aliases if is_copy else seen.copied)),
        reads=not seen.only_views or _may_copy(node),
        ordered=seen.ordered,
        copies=is_copy,
    )


def _may_copy(node: Node) -> bool:
    """True for a call such as `reshape`, which was a view only in the layout that was observed."""
    packet = None if node.op == "call_module" else generated_from(node.target)
    if packet is None:
        return node.target not in (operator.getitem, getattr)
    return not all(map(effects.is_view, overloads(packet)))


def _of_any_overload(node: Node, packet: Any) -> Effects:
    """Without values the overload is unknown, so combine the effects of all overloads."""
    ops = overloads(packet)
    keywords = {"self": node.kwargs.get("input"), **node.kwargs}  # as torch's functions name it
    each = [_of_operator(op, node.args, keywords) for op in ops]
    given = nodes_in(node.kwargs.get("out"))
    writes = [*given, *(operand for one in each for operand in one.writes)]
    aliases = [*given, *(operand for one in each for operand in one.aliases)]
    if any(map(_may_return_operand, ops)):
        aliases += _tensor_operands(node)
    return Effects(
        writes=tuple(dict.fromkeys(writes)),
        aliases=tuple(dict.fromkeys(aliases)),
        reads=any(one.reads for one in each),
        ordered=any(one.ordered for one in each),
        copies=packet in _COPIES,
    )

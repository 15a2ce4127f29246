"""Peak live bytes and bytes written, read from a graph without running a kernel."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from vkpass.compat.core import pytree
from vkpass.ops import effects, wrappers
from vkpass.ops.layers import layer_in, runs_only_torch
from vkpass.ops.nodes import Effects, effects_of, nodes_in
from vkpass.ops.observing import Layout, Observation, propagated
from vkpass.results import Cost, Step, Undecidable
from vkpass.values.inlining import inlined
from vkpass.values.snapshot import OWN_CODE, attribute, attribute_paths
from vkpass.values.tensors import extent

aten = torch.ops.aten

_PARTIAL_WRITES = {
    **dict.fromkeys((aten.index_put_, aten._index_put_impl_), "values"),
    **dict.fromkeys((aten.index_copy_, aten.index_add_, aten.index_reduce_), "source"),
    **dict.fromkeys((aten.scatter_, aten.scatter_add_, aten.scatter_reduce_), "index"),
}
"""Ops that write only as many elements as this argument has."""

_known: WeakKeyDictionary[GraphModule, Cost | None] = WeakKeyDictionary()
"""By snapshot. The graph after one pass is the graph before the next."""


@dataclass(eq=False)
class _Buffer:
    size: int
    born: int
    last_use: int


def add_costs(step: Step) -> None:
    """Measure both graphs of a step, or neither."""
    if step.before is not None and step.after is not None:
        costs = cost_of(step.before), cost_of(step.after)
        step.cost_before, step.cost_after = costs if all(costs) else (None, None)


def cost_of(module: GraphModule) -> Cost | None:
    """None if the size of some result is unknown, or if code runs besides the graph."""
    if module not in _known:
        try:
            _known[module] = None if OWN_CODE in module.meta else _Tally(inlined(module)).cost()
        except Undecidable:
            _known[module] = None
    return _known[module]


class _Tally:
    def __init__(self, module: GraphModule) -> None:
        self._module, self._written = module, 0
        self._buffers: list[_Buffer] = []
        self._layouts: dict[Node, Any] = {}
        self._memory: dict[Node, Any] = {}
        """A node's value, with the set of buffers that it may lie in for each tensor."""

    def cost(self) -> Cost:
        for time, (node, value, seen) in enumerate(propagated(self._module.graph)):
            self._layouts[node] = value
            self._memory[node] = self._visit(node, time, seen)
        changes = [0] * (len(self._layouts) + 1)
        for buffer in self._buffers:
            changes[buffer.born] += buffer.size
            changes[buffer.last_use + 1] -= buffer.size
        return Cost(max(accumulate(changes)) + _constant_bytes(self._module), self._written)

    def _visit(self, node: Node, time: int, seen: Observation | None) -> Any:
        whole = self._memory.get(node.args[0]) if _is_lookup(node) else None  # type: ignore[arg-type]
        if isinstance(whole, tuple | list) and -len(whole) <= node.args[1] < len(whole):  # type: ignore[operator]
            return whole[node.args[1]]  # type: ignore[index]  # Its other members may be freed.
        for buffer in self._buffers_of(*node.all_input_nodes):
            buffer.last_use = time
        if not node.op.startswith("call_"):
            return None
        if node.op == "call_module" and _hides_results(attribute(self._module, node.target)):
            raise Undecidable("the results inside a module are not in the graph")
        does = _as_observed(node, seen) if seen else effects_of(node)
        self._written += sum(self._bytes_written_in_place(node, does))
        sources = list(does.aliases)

        def place(result: Any) -> frozenset[_Buffer] | None:
            if not isinstance(result, Layout):
                return None
            if sources and (seen or not does.reads):
                return self._buffers_of(*sources)
            # A wrapper returns new tensors beside the operands that it wrote in place.
            if source := next((s for s in sources if self._layouts[s] == result), None):
                sources.remove(source)
                return self._buffers_of(source)
            size = extent(result.shape, result.strides, 0) * result.dtype.itemsize
            self._buffers.append(_Buffer(size, time, time))
            self._written += 0 if _only_allocates(node) else size
            return frozenset(self._buffers[-1:])

        return map_aggregate(self._layouts[node], place)  # type: ignore[arg-type]

    def _buffers_of(self, *nodes: Node) -> frozenset[_Buffer]:
        found: list[Any] = []
        map_aggregate([self._memory[node] for node in nodes], found.append)
        return frozenset().union(*filter(None, found))

    def _bytes_written_in_place(self, node: Node, does: Effects) -> Iterator[int]:
        target: Any = node.target
        written, part = does.writes, None
        if wrappers.is_functionalized(target):  # It writes each clone twice.
            written = nodes_in(list(wrappers.mutable_operands(node).values()))
        elif effects.is_operator(target) and written:
            if torch.Tag.inplace_view in target.tags:
                return
            if name := _PARTIAL_WRITES.get(target.overloadpacket):
                part = self._layouts.get(effects.bind(target, node.args, node.kwargs)[name])
        for layout in pytree.tree_leaves([self._layouts[operand] for operand in written]):
            if isinstance(layout, Layout):
                yield prod((part or layout).shape) * layout.dtype.itemsize


def _hides_results(module: torch.nn.Module) -> bool:
    """A layer counts as one op, but the user's own composite may be a whole model."""
    return any(True for _ in layer_in(module).children()) and not runs_only_torch(module)


def _is_lookup(node: Node) -> bool:
    return node.target is operator.getitem and list(map(type, node.args)) == [Node, int]


def _as_observed(node: Node, seen: Observation) -> Effects:
    """Unlike `effects_of`, this says what the call does in these very layouts."""
    operands = node.all_input_nodes
    writes, aliases = (tuple(operands[i] for i in group) for group in (seen.writes, seen.aliases))
    return Effects(writes, aliases)


def _only_allocates(node: Node) -> bool:
    return node.target in effects.ALLOCATORS or node.target in (torch.empty, torch.empty_like)


def _constant_bytes(module: GraphModule) -> int:
    tensors: dict[int, torch.Tensor] = {}
    for path in attribute_paths(module.graph):
        value = attribute(module, path)
        held = value.state_dict(keep_vars=True) if isinstance(value, torch.nn.Module) else value
        tensors |= {id(t): t for t in pytree.tree_leaves(held) if isinstance(t, torch.Tensor)}
    return sum(
        extent(tensor.shape, tensor.stride(), 0) * tensor.element_size()
        for tensor in tensors.values()
        if tensor.layout == torch.strided
    )

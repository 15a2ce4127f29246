"""Remove views and copies that change nothing."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vkpass.compat.operators import TO_COPY
from vkpass.passes.support import effects, layouts
from vkpass.passes.support.base import Pass
from vkpass.passes.support.builder import Builder
from vkpass.passes.support.effects import named_arguments, value
from vkpass.passes.support.memory import Memory, Storage
from vkpass.passes.support.views import LAYOUT_READERS, RESHAPES, TRANSPOSES, viewed

aten = torch.ops.aten

# `detach` stays, because it affects autograd.
_VIEWS = (RESHAPES | TRANSPOSES | {aten.slice.Tensor}) - {aten.detach.default}

# Each copying op, and the argument whose elements it returns.
_COPIES: dict[Any, str] = {
    aten.clone.default: "self",
    aten.copy.default: "src",
    aten.slice_scatter.default: "src",
    torch.ops.prims.convert_element_type.default: "a",
    TO_COPY: "self",
}

# How many views back to look for a tensor that is laid out like a view.
_LOOK_BACK = 8


@dataclass(frozen=True)
class EliminateNoops(Pass):
    """Remove views, clones, casts and scatters whose result equals their input.

    A copy stays if removing it would be visible: through a later write, an aliased output, or an op
    whose arguments would then overlap.
    """

    copies: bool = True
    """False removes views only."""

    def __call__(self, graph: Graph) -> None:
        if not any(node.target in _VIEWS or node.target in _COPIES for node in graph.nodes):
            return
        build = Builder(graph)
        memory = Memory(build)
        uses = _record_uses(graph, memory)
        for position, node in enumerate(graph.nodes):
            if node not in memory or memory[node].opaque:
                continue
            if node.target in _VIEWS:
                _remove_view(memory, node)
            elif self.copies and node.target in _COPIES:
                _remove_copy(memory, uses, node, position)
        build.refresh()


def _takes_everything(node: Node) -> bool:
    """False for a slice whose bounds may cut something off at another symbolic size."""
    if node.target not in (aten.slice.Tensor, aten.slice_scatter.default):
        return True
    bound = named_arguments(node)
    start, end, step = (
        value(x) if isinstance(x, Node) else x for x in map(bound.get, ("start", "end", "step"))
    )
    size = value(bound["self"]).shape[bound["dim"]]
    is_open = end is None or layouts.surely(end >= 2**63 - 1) or layouts.surely(end >= size)
    return is_open and layouts.equal([0 if start is None else start, step], [0, 1])


def _remove_view(memory: Memory, view: Node) -> None:
    """Remove a view that changes nothing, or a chain that cancels out, such as `x.t().t()`."""
    chain: list[Node] = []
    source: Any = view
    while len(chain) < _LOOK_BACK and source.target in _VIEWS and memory.is_view(source):
        if not _takes_everything(source):
            return
        chain.append(source)
        source = viewed(source)
        if layouts.same_layout(value(view), value(source)):
            view.replace_all_uses_with(source)
            for node in chain:
                if not node.users:
                    node.graph.erase_node(node)
            return


@dataclass
class _Uses:
    writes: list[int] = field(default_factory=list)
    last: int = -1
    is_returned: bool = False
    writers_and_wrappers: set[Node] = field(default_factory=set)
    """The users that write some argument, now or once they are made in place."""


def _record_uses(graph: Graph, memory: Memory) -> dict[Storage, _Uses]:
    uses: dict[Storage, _Uses] = defaultdict(_Uses)
    for position, node in enumerate(graph.nodes):
        written = effects.written(node) if effects.is_understood(node) else []
        for storage in {memory[tensor] for tensor in written if tensor in memory}:
            uses[storage].writes.append(position)
        for source in () if node.target in LAYOUT_READERS else node.all_input_nodes:
            if source in memory:
                record = uses[memory[source]]
                record.last = position
                record.is_returned |= node.op == "output"
                if written or node.target in effects.WRAPPERS:
                    record.writers_and_wrappers.add(node)
    return uses


def _remove_copy(memory: Memory, uses: dict[Storage, _Uses], copy: Node, position: int) -> None:
    source = named_arguments(copy)[_COPIES[copy.target]]
    if source not in memory or memory[source].opaque or not isinstance(value(source), Tensor):
        return
    if not layouts.same_layout(value(copy), value(source)) or not _takes_everything(copy):
        return
    if copy.kwargs.get("pin_memory"):
        return
    own, theirs = uses[memory[copy]], uses[memory[source]]
    next_write = bisect_right(theirs.writes, position)
    if own.writes or any(write <= own.last for write in theirs.writes[next_write : next_write + 1]):
        return
    if own.is_returned and (theirs.is_returned or memory[source].is_callers):
        return
    if not own.writers_and_wrappers.isdisjoint(theirs.writers_and_wrappers):
        return
    theirs.last = max(theirs.last, own.last)
    theirs.is_returned |= own.is_returned
    theirs.writers_and_wrappers |= own.writers_and_wrappers
    memory.replace(copy, source)
    copy.graph.erase_node(copy)

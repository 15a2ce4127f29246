"""Which nodes of a graph share memory."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from vkpass.compat.core import COND, OpOverload, storage_id
from vkpass.passes.support import layouts
from vkpass.passes.support.builder import Builder, shares_storage
from vkpass.passes.support.effects import (
    is_understood,
    is_unpacking,
    mutable_names,
    nodes_in,
    reaches_any_memory,
    storages_of,
    tensors_in,
    value,
)
from vkpass.passes.support.views import RESHAPES, returns_alias, viewed

aten = torch.ops.aten


@dataclass(eq=False)
class Storage:
    root: Node
    """The first node in this memory. The others are views of it."""
    opaque: bool = False
    """True if something uses the memory in a way that is not tracked, so it must be left alone."""
    merged_into: "Storage | None" = None

    @property
    def is_callers(self) -> bool:
        return self.root.op in ("placeholder", "get_attr")


class Memory:
    """The storage of each tensor node. Schemas say what may alias, and fake values what does."""

    def __init__(self, builder: Builder) -> None:
        self._storages: dict[Node, Storage] = {}
        self._roots: dict[Any, Storage] = {}
        for node in builder.graph.nodes:
            self._place(node)
            if self._is_untracked(node):
                self._make_opaque([node, *node.all_input_nodes])
        strided = builder.graph.find_nodes(op="call_function", target=aten.as_strided.default)
        if any(self._is_untracked(node) for node in strided):
            # `as_strided` may read the gaps of a tensor, which scatters and wrappers preserve.
            roots = [storage.root for storage in self._storages.values()]
            self._make_opaque([root for root in roots if not _is_whole(value(root))])
        if any(reaches_any_memory(node) for node in builder.graph.nodes):
            self._make_opaque([node for node, s in self._storages.items() if s.is_callers])

    def __contains__(self, node: Any) -> bool:
        return isinstance(node, Node) and node in self._storages

    def __getitem__(self, node: Node) -> Storage:
        storage = self._storages[node]
        while storage.merged_into:
            storage.merged_into = storage.merged_into.merged_into or storage.merged_into
            storage = storage.merged_into
        return storage

    def is_view(self, node: Node) -> bool:
        """True if the node's result is the memory of one of its inputs, as for `add_` too."""
        source = viewed(node)
        return node in self and source in self and self[source] is self[node]  # type: ignore[index]

    def replace(self, old: Node, new: Node) -> None:
        """Replace all uses of `old` by `new`, and merge their storages."""
        if old in self and new not in self:
            self._storages[new] = self[old]
            self[old].root = new
        elif old in self and self[old] is not self[new]:
            self[new].opaque |= self[old].opaque
            self[old].merged_into = self[new]
        old.replace_all_uses_with(new)

    def _place(self, node: Node) -> None:
        source = viewed(node)
        if source is not None and source in self and shares_storage(node, source):
            self._storages[node] = self[source]
        elif isinstance(value(node), Tensor) and value(node).layout != torch.strided:
            self._storages[node] = Storage(node, opaque=True)
        elif isinstance(value(node), Tensor):
            # Inputs can share memory with each other, and so can the results of one op.
            if node.op in ("placeholder", "get_attr"):
                keys = [storage_id(value(node)), (node.op, node.target)]
            else:
                keys = [(_producer(node), storage_id(value(node)))]
            storage = next((self._roots[key] for key in keys if key in self._roots), Storage(node))
            storage.opaque |= storage.root is not node
            self._roots.update(dict.fromkeys(keys, storage))
            self._storages[node] = storage

    def _is_untracked(self, node: Node) -> bool:
        if not is_unpacking(node) and any(_is_several(n) for n in node.all_input_nodes):
            return True
        if node.op != "call_function":
            return not is_understood(node) or _is_exotic(value(node))
        operands = nodes_in(node.args[3]) if node.target is COND else node.all_input_nodes
        if not is_understood(node) or any("val" not in operand.meta for operand in operands):
            return True
        if not isinstance(node.target, OpOverload):
            return not is_unpacking(node) and _aliases_an_input(node)
        if torch.Tag.inplace_view in node.target.tags or _is_exotic(value(node)):
            return True
        if node.target is aten.as_strided.default:
            return node not in self or not layouts.stays_inside(value(node), value(self[node].root))
        if not returns_alias(node.target):
            return _aliases_an_input(node)
        if not self.is_view(node):
            return not _is_known_copy(node)
        # An `out` argument can be resized.
        source: Any = viewed(node)
        return bool(mutable_names(node.target)) and not layouts.same_layout(
            value(node), value(source)
        )

    def _make_opaque(self, nodes: list[Node]) -> None:
        """Mark the storages of `nodes` opaque, including each result of a multi-output node."""
        for node in nodes:
            if node in self:
                self[node].opaque = True
            elif _is_several(node):
                for storage in storages_of([node]):
                    self._roots.setdefault((_producer(node), storage), Storage(node)).opaque = True


def overlaps_another_argument(memory: Memory, tensors: list[Node], others: Any) -> bool:
    """True if one of `tensors` may share an element with another of them, or with `others`."""
    seen: dict[Storage, list[Node]] = {}
    for other in nodes_in(others):
        if other in memory:
            seen.setdefault(memory[other], []).append(other)
    for tensor in tensors:
        neighbours = seen.setdefault(memory[tensor], [])
        if not all(layouts.disjoint(value(tensor), value(other)) for other in neighbours):
            return True
        neighbours.append(tensor)
    return False


def _producer(node: Any) -> Node:
    while is_unpacking(node):
        node = node.args[0]
    return node


def _is_several(node: Node) -> bool:
    return isinstance(value(node), list | tuple | dict)


def _is_whole(result: Any) -> bool:
    return isinstance(result, Tensor) and not _is_exotic(result) and layouts.is_whole(result)


def _is_exotic(result: Any) -> bool:
    return any(t.layout != torch.strided or t.is_conj() or t.is_neg() for t in tensors_in(result))


def _aliases_an_input(node: Node) -> bool:
    return not storages_of([node]).isdisjoint(storages_of(node.all_input_nodes))


def _is_known_copy(node: Node) -> bool:
    """True for a reshape that the strides of its input force to copy."""
    return node.target in RESHAPES and "val" in node.meta and not node.meta.get("unbacked_bindings")

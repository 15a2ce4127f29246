"""Tracks the latest value of each storage while its writes are replaced by new tensors."""

from typing import Any

import torch
from torch.fx import Node, map_arg

from vkpass.passes.support import layouts
from vkpass.passes.support.builder import Builder
from vkpass.passes.support.effects import value
from vkpass.passes.support.memory import Memory, Storage
from vkpass.passes.support.views import viewed
from vkpass.passes.support.write_back import inverse_of, parent_of


class Versions:
    """Each version of a storage has the strides of its root, so any view of it can be rebuilt."""

    def __init__(self, build: Builder, memory: Memory) -> None:
        self._build, self._memory = build, memory
        self._latest: dict[Storage, dict[Node, Node]] = {}

    def updated(self) -> dict[Storage, Node]:
        return {storage: nodes[storage.root] for storage, nodes in self._latest.items()}

    def read(self, argument: Any) -> Any:
        """`argument`, with each of the graph's own nodes replaced by one with its latest value."""
        return map_arg(argument, self._read)

    def _read(self, node: Any) -> Node:
        latest = self._latest.get(self._memory[node]) if node in self._memory else None
        if latest is None:
            return node
        missing, known = [], node
        while known not in latest:
            missing.append(known)
            known = viewed(known)
        for view in reversed(missing):
            args, kwargs = map_arg((view.args, view.kwargs), lambda n: latest.get(n, n))
            with self._build.like(view):
                latest[view] = self._build.call(view.target, *args, **kwargs)
        return latest[node]

    def write(self, node: Node, new: Node) -> None:
        """Give `node` the elements of `new`, which has its shape and dtype."""
        storage = self._memory[node]
        while node is not storage.root:
            inverse, parent = inverse_of(node), parent_of(node)
            assert inverse is not None, "only a view with an inverse is written"
            node, new = parent, inverse(self._build, node, self._read(parent), new)
        if not layouts.same_strides(value(new), value(node)):
            new = self._build.call(torch.ops.aten.copy.default, self._read(node), new)
        self._latest[storage] = {node: new}

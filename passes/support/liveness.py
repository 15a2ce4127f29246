"""Decides whether a functional call may write its operands in place instead of copies.

Each version of a tensor has the strides and offset of the original. So the call's results, and the
scatters that write them back, can all share the operands' storage. That is safe unless a later node
would read an overwritten element whose old value it needs.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from vkpass.passes.support import effects, layouts
from vkpass.passes.support.builder import Builder
from vkpass.passes.support.effects import value
from vkpass.passes.support.memory import Memory, Storage
from vkpass.passes.support.views import (
    LAYOUT_READERS,
    RESHAPES,
    TRANSPOSES,
    VIEW_OF_SCATTER,
    viewed,
)

aten = torch.ops.aten

# With more later uses than this, a call keeps its copy. The limit keeps the pass linear.
_MAX_LATER_USES = 256


class LaterUses:
    """For each storage, the users that come after the node being rewritten."""

    def __init__(self, memory: Memory, nodes: list[Node]) -> None:
        self._memory = memory
        self.position = {node: index for index, node in enumerate(nodes)}
        self._users: dict[Storage, set[Node]] = defaultdict(set)
        for node in nodes:
            for storage in self._used_by(node):
                self._users[storage].add(node)

    def of(self, storage: Storage) -> set[Node]:
        return self._users[storage]

    def forget(self, node: Node) -> None:
        for storage in self._used_by(node):
            self._users[storage].discard(node)

    def replace(self, old: Node, new: Node) -> None:
        """`Memory.replace`, keeping track of the users."""
        users = self._users.pop(self._memory[old], set()) if old in self._memory else set()
        self._memory.replace(old, new)
        if users:
            self._users[self._memory[new]] |= users

    def _used_by(self, node: Node) -> list[Storage]:
        return [self._memory[n] for n in node.all_input_nodes if n in self._memory]


@dataclass(frozen=True)
class _Contents:
    """Which versions of the call's operands a tensor holds."""

    stale: frozenset[Node]
    """The operands whose old elements it holds, where it overlaps them."""
    covered: frozenset[Node] = frozenset()
    """The operands all of whose new elements it holds."""


@dataclass
class InPlaceCheck:
    """Simulates an in-place write to one storage, and checks each later use of it."""

    build: Builder
    memory: Memory
    later: LaterUses
    results: dict[Node, list[Node]]
    """For each operand in the storage, the nodes that take its updated copy."""
    round_trips: list[Node] = field(default_factory=list)
    """The scatters and copies that would write what is already there."""

    def __post_init__(self) -> None:
        self._home = self.memory[next(iter(self.results))]
        self._old = _Contents(frozenset(self.results))
        self._contents: dict[Node, _Contents] = {}
        self._shared: set[Storage] = set()
        self._queue: list[tuple[int, Node]] = []
        self._queued: set[Node] = set()
        self._used: set[Storage] = set()
        self._is_written_again = self._is_restored = self._is_overwritten = False

    def succeeds(self) -> bool:
        if len(self.later.of(self._home)) > _MAX_LATER_USES:
            return False
        self._share(self._home)
        for operand, results in self.results.items():
            for result in results:
                if not layouts.same_layout(value(result), value(operand)):
                    return False
                covered = frozenset({operand})
                self._contents[result] = _Contents(self._old.stale - covered, covered)
                self._share(self.memory[result])
        while self._queue:
            if not self._allows(heapq.heappop(self._queue)[1]):
                return False
        if any(storage.opaque for storage in self._shared):
            return False
        # A later write to one version would show in the others.
        if self._is_written_again and len(self._used) > 1:
            return False
        return self._is_restored or not self._home.is_callers

    def _share(self, storage: Storage) -> None:
        self._shared.add(storage)
        for user in self.later.of(storage) - self._queued:
            self._queued.add(user)
            heapq.heappush(self._queue, (self.later.position[user], user))

    def _follows(self, node: Any) -> bool:
        return node in self.memory and self.memory[node] in self._shared

    def _of(self, node: Node) -> _Contents:
        return self._old if self.memory[node] is self._home else self._contents[node]

    def _stale_in(self, node: Node, region: Tensor | None = None) -> frozenset[Node]:
        region = value(node) if region is None else region
        return frozenset(x for x in self._of(node).stale if not layouts.disjoint(value(x), region))

    def _allows(self, user: Any) -> bool:
        if user.target in LAYOUT_READERS:
            return True
        if not effects.is_understood(user):
            return False
        written = [tensor for tensor in effects.written(user) if self._follows(tensor)]
        if self.memory.is_view(user) and self._follows(user):
            self._contents[user] = self._through_view(user)
            if not written:
                return True
        if user.target is aten.copy_.default and self._is_epilogue(user):
            return self._allows_epilogue(user)
        inputs = [node for node in user.all_input_nodes if self._follows(node)]
        if self._is_overwritten and any(self.memory[n] is not self._home for n in inputs):
            return False
        if user.target in VIEW_OF_SCATTER and len(user.args) > 1 and self._follows(user.args[0]):
            return self._allows_scatter(user)
        storages = {self.memory[node] for node in inputs}
        self._used |= storages
        self._is_written_again |= bool(written)
        if user.op == "output" and len(storages | self._callers()) > 1:
            return False  # Outputs that were separate would share memory.
        return not any(self._stale_in(node) for node in inputs)

    def _callers(self) -> set[Storage]:
        return {self._home} if self._home.is_callers else set()

    def _through_view(self, view: Node) -> _Contents:
        source: Any = viewed(view)
        keeps_all = view.target in TRANSPOSES or view.target in RESHAPES
        return self._of(source) if keeps_all else _Contents(self._of(source).stale)

    def _allows_scatter(self, scatter: Any) -> bool:
        into, new, *rest = scatter.args
        options = {} if scatter.target is aten.copy.default else scatter.kwargs
        rest = [] if scatter.target is aten.copy.default else rest
        region = self.build.infer(VIEW_OF_SCATTER[scatter.target], into, *rest, **options)
        if (
            self._follows(new)
            and layouts.same_elements(region, value(new))
            and layouts.same_layout(value(scatter), value(into))
        ):
            outer, inner = self._of(into), self._of(new)
            stale = (outer.stale - inner.covered) | self._stale_in(new)
            covered = (outer.covered | inner.covered) - stale
            self._contents[scatter] = _Contents(stale, covered)
            self._share(self.memory[scatter])
            self.round_trips.append(scatter)
            return True
        self._used |= {self.memory[node] for node in (into, new) if self._follows(node)}
        if self._follows(new) and self._stale_in(new):
            return False
        return all(layouts.same_elements(value(x), region) for x in self._stale_in(into))

    def _is_epilogue(self, copy: Any) -> bool:
        is_first = self._home.is_callers and not self._is_restored
        return is_first and len(copy.args) > 1 and copy.args[0] is self._home.root

    def _allows_epilogue(self, copy: Any) -> bool:
        """Check the final `copy_`, which writes a mutated input back for the caller."""
        root, new = copy.args[:2]
        if self._follows(new):
            if self._stale_in(new) or not layouts.same_elements(value(new), value(root)):
                return False
            self.round_trips.append(copy)
            self._used.add(self._home)
        else:
            self._is_overwritten = True
        self._is_restored = True
        self._old = _Contents(frozenset())
        return True

"""Replace functional wrappers with the in-place calls that they stand for."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from vkpass.compat.core import TRITON_FUNCTIONAL, TRITON_MUTATION
from vkpass.compat.triton_nodes import mutation_keywords, viewed_bases
from vkpass.passes.support import effects, layouts
from vkpass.passes.support.base import Pass
from vkpass.passes.support.builder import Builder
from vkpass.passes.support.effects import op_of, value
from vkpass.passes.support.liveness import InPlaceCheck, LaterUses
from vkpass.passes.support.memory import Memory, Storage, overlaps_another_argument
from vkpass.passes.support.rebased_results import restore_offsets
from vkpass.passes.support.returned_arguments import separate_results
from vkpass.passes.support.wrappers import Argument, Path, Wrapped

aten = torch.ops.aten


@dataclass(frozen=True)
class Defunctionalize(Pass):
    """Turn `auto_functionalized` and functional Triton nodes back into in-place calls.

    An argument is written in place where liveness and aliasing allow, and is copied otherwise.
    Scatters and copies that would only put a result back where it is are removed.
    """

    def __call__(self, graph: Graph) -> None:
        if any(node.target in effects.WRAPPERS for node in graph.nodes):
            _Rewriter(graph).run()


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.build = Builder(graph)
        separate_results(self.build)
        restore_offsets(self.build)
        self.memory = Memory(self.build)
        self.later = LaterUses(self.memory, list(graph.nodes))
        self.orphans: set[Node] = set()

    def run(self) -> None:
        for node in self.build.graph.nodes:
            self.later.forget(node)
            call = Wrapped.read(node)
            if call and _is_fully_unpacked(call) and self._copies_its_operands(call):
                with self.build.before(node):
                    self._replace(call)
        self.build.erase_unused(node for node in self.build.graph.nodes if node in self.orphans)
        self.build.refresh()

    def _copies_its_operands(self, call: Wrapped) -> bool:
        """False if a kernel's argument is no longer a view of the base that the wrapper copies."""
        bases, memory = viewed_bases(call.node.kwargs), self.memory
        return all(
            bases[name] in memory and memory[bases[name]] is memory[operand]
            for (name, *_), operand in call.operands.items()
            if name in bases
        )

    def _replace(self, call: Wrapped) -> None:
        results = call.results()
        groups: dict[Storage, list[Path]] = defaultdict(list)
        for path, operand in call.operands.items():
            groups[self.memory[operand]].append(path)
        targets: dict[Path, Node] = {}
        for paths in groups.values():
            round_trips = self._try_in_place(call, paths, results)
            for path in paths:
                targets[path] = call.operands[path]
                if round_trips is None:
                    copies = results.get(path, ())
                    is_tracked = not any(self.memory[copy].opaque for copy in copies)
                    is_self_contained = is_tracked and self._is_self_contained(call, path)
                    targets[path] = self._copy(call, path, is_self_contained)
                for result in results.get(path, ()):
                    self.later.replace(result, targets[path])
            for node in round_trips or ():
                self._skip(node)

        returned = self._call_in_place(call, targets)
        for path, nodes in reversed(results.items()):
            for node in nodes:
                if node.users:
                    is_one = isinstance(value(returned), torch.Tensor)
                    own = returned if is_one else self.build.call(operator.getitem, returned, *path)
                    self.later.replace(node, own)
                self.build.graph.erase_node(node)
        self.orphans.update(viewed_bases(call.node.kwargs).values())
        self.build.graph.erase_node(call.node)

    def _try_in_place(
        self, call: Wrapped, paths: list[Path], results: dict[Path, list[Node]]
    ) -> list[Node] | None:
        """The scatters and copies that writing in place makes redundant, or None if unsafe."""
        operands = [call.operands[path] for path in paths]
        if not all(
            self._is_self_contained(call, path) for path in paths
        ) or overlaps_another_argument(self.memory, operands, call.others):
            return None
        copies = {call.operands[path]: results.get(path, []) for path in paths}
        check = InPlaceCheck(self.build, self.memory, self.later, copies)
        return check.round_trips if check.succeeds() else None

    def _is_self_contained(self, call: Wrapped, path: Path) -> bool:
        """True if the call reaches only the operand's own elements, and none of them overlap."""
        base = call.operands[path]
        # Version 2 can describe a view by storage offset, and that view may extend beyond its base.
        placed = (x for x in call.views() if x.path == path and x.view is aten.as_strided.default)
        views = (self.build.infer(x.view, base, *x.view_args) for x in placed)
        return layouts.has_distinct_elements(value(base)) and all(
            layouts.stays_inside(view, value(base)) for view in views
        )

    def _skip(self, round_trip: Any) -> None:
        self.later.forget(round_trip)
        self.later.replace(round_trip, round_trip.args[0])
        self.orphans.update(round_trip.all_input_nodes)
        self.build.graph.erase_node(round_trip)

    def _copy(self, call: Wrapped, path: Path, is_self_contained: bool) -> Node:
        """A copy of an operand, with the strides and offset that the wrapper gives it."""
        build, tensor = self.build, call.operands[path]
        fake = call.fake_result(path) if call.node.target is TRITON_FUNCTIONAL else None
        fake = value(tensor) if fake is None else fake
        if layouts.same_layout(build.infer(aten.clone.default, tensor), fake):
            return build.call(aten.clone.default, tensor)
        sizes, strides, offset = build.sizes(tensor), build.strides(tensor), build.offset(tensor)
        end = build.arithmetic(operator.add, offset, 1)
        for size, stride in zip(sizes, strides, strict=True):
            last = build.arithmetic(operator.mul, build.arithmetic(operator.sub, size, 1), stride)
            end = build.arithmetic(operator.add, end, last)
        end = 0 if layouts.surely(fake.numel() == 0) else end
        if is_self_contained:
            # Right even if the caller's tensor has another offset than it was traced with.
            flat = build.call(aten.empty.memory_format, [end], dtype=fake.dtype, device=fake.device)
        else:
            flat = build.call(aten.as_strided.default, tensor, [end], [1], 0)
            flat = build.call(aten.clone.default, flat)
        copy = build.call(aten.as_strided.default, flat, sizes, strides, offset)
        if is_self_contained:
            build.call(aten.copy_.default, copy, tensor)
        return copy

    def _call_in_place(self, call: Wrapped, targets: dict[Path, Node]) -> Node:
        def tensor(argument: Argument) -> Node:
            base = targets[argument.path]
            return (
                self.build.call(argument.view, base, *argument.view_args) if argument.view else base
            )

        arguments = call.arguments(tensor)
        if call.node.target is TRITON_FUNCTIONAL:
            launch = mutation_keywords(call.node.kwargs)
            launch["kwargs"] = {name: arguments[name] for name in launch["kwargs"]}
            return self.build.call(TRITON_MUTATION, **launch)
        return self.build.call_by_name(op_of(call.node), arguments)


def _is_fully_unpacked(call: Wrapped) -> bool:
    """True if only single tensors of the wrapper's result are used, and their values are known."""
    results = call.results()
    unpacking = {node for nodes in results.values() for node in nodes}
    several = [call.node, *(n for n in unpacking if not isinstance(value(n), torch.Tensor))]
    return all(user in unpacking for node in several for user in node.users) and all(
        isinstance(value(operand), torch.Tensor) for operand in call.operands.values()
    )

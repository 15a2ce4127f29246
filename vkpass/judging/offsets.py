"""Refute a pass whose kernels have a 32-bit offset that wraps at a size that the graph allows."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule

from vkpass.compat.triton_nodes import is_launch
from vkpass.numeric.offsets import Growth, Limit, as_given, find_limit
from vkpass.numeric.running.dry import DryProgram, Resized
from vkpass.numeric.running.interpreter import Interpreter
from vkpass.numeric.running.machine import LAUNCHING_OPS, Machine
from vkpass.numeric.settings import Settings
from vkpass.ops.wrappers import wrapped_op
from vkpass.results import Step
from vkpass.values.example import Example
from vkpass.values.sizes import Assignment, DynamicSizes, SymbolicLayout, evaluate

_ADVICE = "widen it with .to(tl.int64) before it grows, or bound the size with mark_dynamic(max=)"


def check_offsets(
    before: GraphModule, after: GraphModule, example: Example, settings: Settings, step: Step
) -> None:
    if not (example.sizes and _launches_kernels(after)):
        return
    old, new = (_program(graph, example, settings) for graph in (before, after))
    for limit in _limits(old, new, example, example.sizes):
        if limit.wrap:
            step.add(settings.declarations.waived(limit.finding(settings.seed, _ADVICE)))
            return
        if limit.obstacle and limit.growth.allows(2 * limit.safe):
            step.notes.append(str(limit))


def _launches_kernels(module: GraphModule) -> bool:
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    return any(is_launch(n.target) or (wrapped_op(n) or n.target) in LAUNCHING_OPS for n in calls)


def _program(module: GraphModule, example: Example, settings: Settings) -> DryProgram:
    @torch.no_grad()
    def execute(machine: Machine) -> Any:
        return Interpreter(machine).run(module, machine.outcome.inputs)

    return DryProgram(execute, example.values, settings.declarations)


def _limits(
    old: DryProgram, new: DryProgram, example: Example, sizes: DynamicSizes
) -> Iterator[Limit]:
    """Each size grows in turn. One with a bound stays there, as two may overflow only together."""
    base = sizes.traced
    for symbol in (symbol for symbol in sizes.symbols if symbol not in sizes.replaced):
        growth = _growth(example, sizes, base, symbol)
        limit = find_limit(new, growth, old)
        if limit.wrap and _wraps_no_later(old, limit):
            continue
        yield limit
        if not limit.obstacle and not growth.allows(2 * limit.safe):
            base = sizes.with_value(base, symbol, limit.safe) or base


def _wraps_no_later(old: DryProgram, limit: Limit) -> bool:
    """The pass is not to blame for a size at which the original is wrong too."""
    ours, theirs = limit.wraps_at, find_limit(old, limit.growth).wraps_at
    return bool(ours and theirs and theirs <= ours)


def _growth(example: Example, sizes: DynamicSizes, base: Assignment, symbol: Any) -> Growth:
    @cache
    def values_at(size: int) -> Assignment | None:
        return sizes.with_value(base, symbol, size)

    def inputs_at(size: int) -> list[Any]:
        values = values_at(size) or base

        def resized(value: Any, described: Any) -> Any:
            if isinstance(described, SymbolicLayout):
                return Resized(value, described.at(values))
            return as_given(value) if described is None else evaluate(described, values)

        return list(map(resized, example.values, sizes.inputs))

    held = [s for s in sizes.symbols if base[s] != sizes.traced[s] and s not in sizes.replaced]
    settled = [f"{sizes.name(s, example.names)} = {base[s]} and " for s in held]
    name = "".join(settled) + sizes.name(symbol, example.names)
    restricted = {*example.domains, *example.pinned, *example.weights}
    return Growth(name, base[symbol], inputs_at, lambda n: bool(values_at(n)), restricted)

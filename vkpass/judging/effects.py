"""Ops whose effects reach beyond the graph. A check of a real compile must not run them again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from torch.fx import GraphModule, Node

from vkpass.compat.core import WITH_EFFECTS
from vkpass.compat.operators import is_registered
from vkpass.ops.declarations import Declarations
from vkpass.ops.effects import is_custom, is_operator
from vkpass.ops.ordering import may_communicate
from vkpass.results import Undecidable


def _calls(module: GraphModule) -> Iterator[tuple[Node, Any]]:
    """Each call of an op in a graph and its subgraphs, also inside a wrapper."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            yield from ((node, op) for op in (node.target, *node.args[:2]) if is_operator(op))


def operators(module: GraphModule) -> set[Any]:
    """Every op that the graph calls, and the target of each other call."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    targets = {
        node.target for graph in graphs for node in graph.nodes if node.op == "call_function"
    }
    return targets | {op for _, op in _calls(module)}


def custom_ops(module: GraphModule) -> set[Any]:
    return {op for _, op in _calls(module) if is_custom(op)}


@dataclass(frozen=True)
class Refusal:
    """A reference implementation that keeps its op from running."""

    op: Any

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        reach = "has effects outside the graph"
        if may_communicate(self.op):
            reach = "may communicate with other ranks"
        raise Undecidable(f"{self.op} {reach}; give a stand-in in `references`")


def refusals(modules: Iterable[GraphModule], declared: Declarations) -> dict[Any, Refusal]:
    """For each op that would hang other ranks, corrupt a cache or print, or has no kernel left."""
    calls = [call for module in modules for call in _calls(module)]
    found = {op for node, op in calls if node.target is WITH_EFFECTS}
    for op in filter(is_custom, {op for _, op in calls}):
        if may_communicate(op) or declared.is_stateful(op) or not is_registered(op):
            found.add(op)
    return {op: Refusal(op) for op in found if not declared.reference_for(op)}


def may_run(modules: Iterable[GraphModule], declared: Declarations) -> bool:
    refused = {op for op, function in declared.references.items() if isinstance(function, Refusal)}
    return not refused or refused.isdisjoint(op for m in modules for _, op in _calls(m))

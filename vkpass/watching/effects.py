"""Ops whose effects reach beyond the graph, so that a check must not run them once more."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

from torch.fx import GraphModule, Node

from vkpass.compat import pipeline
from vkpass.compat.core import WITH_EFFECTS
from vkpass.ops.declarations import Declarations
from vkpass.ops.effects import is_custom, is_operator
from vkpass.ops.ordering import may_communicate
from vkpass.results import Undecidable


def _calls(module: GraphModule) -> Iterator[tuple[Node, Any]]:
    """Each call of an op in a graph and its subgraphs, also inside a wrapper."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            yield from ((node, op) for op in (node.target, *node.args[:2]) if is_operator(op))


def custom_ops(module: GraphModule) -> set[Any]:
    return {op for _, op in _calls(module) if is_custom(op)}


def unrepeatable(module: GraphModule, declared: Declarations) -> set[Any]:
    """One more run would hang the other ranks, corrupt a cache or print, or has no kernel left."""
    found = {op for node, op in _calls(module) if node.target is WITH_EFFECTS}
    for op in custom_ops(module):
        if may_communicate(op) or declared.is_stateful(op) or not pipeline.is_registered(op):
            found.add(op)
    return {op for op in found if not declared.reference_for(op)}


def refusals(
    modules: Iterable[GraphModule], declared: Declarations
) -> dict[Any, Callable[..., Any]]:
    """References that keep the check of a region from running such an op."""
    return {op: partial(_refuse, op) for m in modules for op in unrepeatable(m, declared)}


def _refuse(op: Any, *_: Any, **__: Any) -> NoReturn:
    reach = (
        "may communicate with other ranks"
        if may_communicate(op)
        else "has effects outside the graph"
    )
    raise Undecidable(f"{op} {reach}; give a stand-in in `references`")

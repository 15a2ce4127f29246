"""The ops that graphs call: which must not run again, and which declarations they use."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torch.fx import GraphModule, Node

from vkpass.compat.core import WITH_EFFECTS
from vkpass.compat.operators import is_registered
from vkpass.ops.declarations import Declarations, names_op
from vkpass.ops.effects import is_custom, is_operator
from vkpass.ops.ordering import may_communicate, not_sent
from vkpass.results import Report, Undecidable


def all_nodes(module: GraphModule) -> Iterator[Node]:
    """The nodes of a graph and of its subgraphs."""
    for part in module.modules():
        yield from part.graph.nodes if isinstance(part, GraphModule) else ()


def _called_by(node: Node) -> list[Any]:
    """The target of a call, and the op that it wraps."""
    wrapped = filter(is_operator, node.args[:2])
    return [node.target, *wrapped] if node.op == "call_function" else []


def operators(*modules: GraphModule) -> set[Any]:
    return {op for module in modules for node in all_nodes(module) for op in _called_by(node)}


def custom_ops(*modules: GraphModule) -> set[Any]:
    return set(filter(is_custom, operators(*modules)))


@dataclass(frozen=True)
class Refusal:
    """A reference implementation that keeps its op from running."""

    op: Any

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        if may_communicate(self.op):
            raise not_sent(self.op)
        message = f"{self.op} has effects outside the graph; give a stand-in in `references`"
        raise Undecidable(message)


def refusals(modules: Collection[GraphModule], declared: Declarations) -> dict[Any, Refusal]:
    """For each op that would hang other ranks, corrupt a cache or print, or has no kernel left."""
    ordered = (node for m in modules for node in all_nodes(m) if node.target is WITH_EFFECTS)
    found = {op for node in ordered for op in _called_by(node)[1:]}
    for op in custom_ops(*modules):
        if may_communicate(op) or declared.is_stateful(op) or not is_registered(op):
            found.add(op)
    return {op: Refusal(op) for op in found if not declared.reference_for(op)}


def may_run(modules: Iterable[GraphModule], declared: Declarations) -> bool:
    refused = {op for op, function in declared.references.items() if isinstance(function, Refusal)}
    return not refused or refused.isdisjoint(operators(*modules))


def used_declarations(declared: Declarations, report: Report) -> Declarations:
    """Leave out the ops that no graph calls, and the waivers that met no finding.

    Declarations about inputs and state stay, as they change what every run is given or compares.
    """
    graphs = {side for step in report.steps for side in (step.before, step.after) if side}
    called = operators(*graphs) if declared.stateful or declared.references else set()
    # A finding can change its kind after it is waived, so its reason identifies the waiver.
    reasons = {finding.waived for finding in report.all_findings}

    def is_called(name: Any) -> bool:
        return any(names_op(name, op) for op in called)

    return replace(
        declared,
        stateful=tuple(filter(is_called, declared.stateful)),
        references={op: run for op, run in declared.references.items() if is_called(op)},
        waive={kind: reason for kind, reason in declared.waive.items() if reason in reasons},
    )

"""A quick pass for trials on which two small graphs of built-in ops agree bit for bit.

Such graphs leave nothing to poison or audit, and their layouts do not depend on values. So once a
duel has compared them in full, equal bits are all that another would find. Unequal bits decide
nothing here.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from vkpass.capture.tensors import (
    copy_values,
    each_fills_a_storage,
    is_plain,
    same_bits,
    tensors_in,
    whole_storage,
)
from vkpass.numeric.conditions import Outcome
from vkpass.numeric.duel import Duel
from vkpass.numeric.machine import QUICKER, is_ordinary
from vkpass.numeric.subjects import GraphSubject, Subject
from vkpass.ops.effects import is_operator, written_arguments

_MOST_NODES, _MOST_BYTES = 128, 1 << 20  # beyond these the ops cost more than a duel adds
_READS_VALUES = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_FUNCTIONAL = frozenset({torch.Tag.core, torch.Tag.pointwise})
_LITERALS = (bool, int, float, str, torch.dtype, torch.layout, torch.memory_format, type(None))


@dataclass(frozen=True)
class Shortcut:
    reference: list[Node]
    candidate: list[Node]
    dense: bool
    """Each input is all of a storage of its own."""
    twins: dict[Node, Node] | None
    """The nodes of the candidate that the reference has too. None if either may write."""

    @classmethod
    def after(cls, duel: Duel) -> "Shortcut | None":
        """For later trials with the layouts of this duel, if its programs are that simple."""
        sides = (duel.pair.reference, duel.expected), (duel.pair.candidate, duel.actual)
        if duel.widened:  # bits that differed once mostly differ again
            return None
        if not all(map(is_plain, duel.values)):
            return None
        if sum(value.untyped_storage().nbytes() for value in duel.values) > _MOST_BYTES:
            return None
        reference, candidate = (_simple_nodes(*side) for side in sides)
        if not (reference and candidate):
            return None
        called = {node.target for node in (*reference, *candidate) if is_operator(node.target)}
        twins = _twins(reference, candidate) if all(map(_never_writes, called)) else None
        return cls(reference, candidate, each_fills_a_storage(duel.values), twins)

    def agrees(self, values: Sequence[Tensor]) -> bool:
        """True if both graphs return the same bits, and leave the same in every input's storage."""
        try:
            with torch.no_grad():
                expected, actual = self._results(values)
                return all(a is b or same_bits(a, b) for a, b in zip(expected, actual, strict=True))
        except Exception:  # a duel tells whose fault that is
            return False

    def _results(self, given: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if self.twins is None:
            return self._on_copies(self.reference, given), self._on_copies(self.candidate, given)
        values = _inputs(self.reference, given)
        expected = _run(self.reference, values)
        shared = {node: values[twin] for node, twin in self.twins.items()}
        return expected, _run(self.candidate, shared)

    def _on_copies(self, nodes: list[Node], given: Sequence[Tensor]) -> list[Tensor]:
        inputs = [tensor.clone() for tensor in given] if self.dense else copy_values(given)
        memory = [t.detach() if self.dense else whole_storage(t) for t in inputs]
        return [*_run(nodes, _inputs(nodes, inputs)), *memory]


def _never_writes(op: Any) -> bool:
    """A schema alone is not enough: several of batch norm's hide a write."""
    trusted = op.is_view or op.namespace == "prims" or not _FUNCTIONAL.isdisjoint(op.tags)
    return trusted and not written_arguments(op)


def _placeholders(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.op == "placeholder"]


def _inputs(nodes: list[Node], given: Sequence[Tensor]) -> dict[Node, Any]:
    return dict(zip(_placeholders(nodes), given, strict=True))


def _run(nodes: list[Node], values: dict[Node, Any]) -> list[Tensor]:
    """Add what `values` lacks, and return the outputs."""
    for node in nodes[:-1]:
        if node not in values:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            function: Any = QUICKER.get(node.target, node.target)
            values[node] = function(*args, **kwargs)
    return list(tensors_in(map_arg(nodes[-1].args, values.__getitem__)))


def _twins(reference: list[Node], candidate: list[Node]) -> dict[Node, Node]:
    twins = dict(zip(_placeholders(candidate), _placeholders(reference), strict=False))

    def spelt(leaf: Any) -> Any:
        # By `repr`, since 1 == 1.0 == True and 0.0 == -0.0.
        return twins.get(leaf, leaf) if isinstance(leaf, Node) else repr(leaf)

    def call(node: Node) -> Any:
        return node.target, map_aggregate((node.args, tuple(node.kwargs.items())), spelt)

    known = {call(node): node for node in reference if node.op == "call_function"}
    for node in candidate:
        if node.op == "call_function" and (twin := known.get(call(node))):
            twins[node] = twin
    return twins


def _simple_nodes(subject: Subject, outcome: Outcome) -> list[Node] | None:
    if not isinstance(subject, GraphSubject) or subject.differentiate:
        return None
    if outcome.error or outcome.opaque or outcome.stateful_calls or outcome.drew_random:
        return None
    # These are the ops that really ran, those inside composite ones too.
    if not all(is_ordinary(op) and _READS_VALUES.isdisjoint(op.tags) for op in outcome.dtypes):
        return None
    nodes = subject.module.graph.nodes
    simple = len(nodes) <= _MOST_NODES and all(map(is_plain, outcome.outputs.values()))
    return list(nodes) if simple and all(map(_is_simple, nodes)) else None


def _is_simple(node: Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    leaves: list[Any] = []
    map_aggregate((node.args, node.kwargs), leaves.append)
    known = node.target is operator.getitem or is_ordinary(node.target)
    return node.op == "call_function" and known and all(map(_is_operand, leaves))


def _is_operand(leaf: Any) -> bool:
    if isinstance(leaf, torch.device):
        return leaf.type != "meta"
    return isinstance(leaf, (Node, *_LITERALS))

"""Find the first node of a rewritten graph that computes a value which the original does not.

Nodes are compared by value, so this needs no correspondence between the two graphs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.compat.core import storage_id
from vkpass.numeric.elements import as_real
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.ops.effects import ALLOCATORS, draws_random
from vkpass.results import Label, Role
from vkpass.values.tensors import is_strided, tensors_in


@dataclass(frozen=True)
class _Fingerprint:
    """A few numbers that summarise a tensor's values, taken in row-major order."""

    count: int
    finite: int
    norm: float
    projections: tuple[float, ...]
    rounding: float

    @classmethod
    def of(cls, tensor: Tensor) -> "_Fingerprint":
        flat = as_real(tensor.detach()).double().flatten()
        finite = flat.isfinite()
        flat = torch.where(finite, flat, 0)
        steps = torch.arange(len(flat), dtype=torch.float64, device=flat.device)
        projections = tuple(float(flat @ (steps * pace + 1).cos()) for pace in (2.399963, 0.73))
        eps = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
        return cls(len(flat), int(finite.sum()), float(flat.norm()), projections, max(eps, 2e-8))

    def near(self, other: "_Fingerprint", slack: float) -> bool:
        allowed = slack * max(self.rounding, other.rounding) * max(self.norm, other.norm)
        pairs = zip((self.norm, *self.projections), (other.norm, *other.projections), strict=True)
        same_count = (self.count, self.finite) == (other.count, other.finite)
        return same_count and all(math.isclose(a, b, rel_tol=0, abs_tol=allowed) for a, b in pairs)


class _Recording:
    """An observer that records what each node of the outermost graph returns or writes."""

    def __init__(self, module: GraphModule) -> None:
        self._graph = module.graph
        self.made: dict[Node, list[_Fingerprint]] = {}
        self.last_writers: dict[int, Node] = {}
        self.overwritten: dict[Node, tuple[Node, Node]] = {}
        """For a node that read an overwritten operand: that operand, and the node that wrote it."""

    def __call__(self, node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        if node.graph is not self._graph:
            return evaluate()
        operands = [(n, values[n]) for n in node.all_input_nodes if is_strided(values[n])]
        for operand, tensor in operands:
            writer = self.last_writers.get(storage_id(tensor))
            if writer is not None and writer > operand:
                self.overwritten.setdefault(node, (operand, writer))
        earlier = [_Fingerprint.of(tensor) for _, tensor in operands]
        value = evaluate()
        self.made[node] = [_Fingerprint.of(t) for t in tensors_in(value) if is_strided(t)]
        for (_, tensor), was in zip(operands, earlier, strict=True):
            if (now := _Fingerprint.of(tensor)) != was:
                self.last_writers[storage_id(tensor)] = node
                self.made[node].append(now)
        return value


def diverging_node(
    before: GraphSubject,
    after: GraphSubject,
    values: Sequence[Any],
    conditions: Conditions,
    natives: tuple[Outcome, Outcome] | None,
    written_input: int | None,
    exact: bool,
) -> tuple[Node | None, str]:
    """Return the node, and a clause to append to the finding's message.

    If the two `natives` runs are given, the graphs are compared in float64.
    """
    old, new = _Recording(before.module), _Recording(after.module)
    actual = after.run(values, replace(conditions, widened_from=natives and natives[1]), new)
    expected = before.run(values, replace(conditions, widened_from=natives and natives[0]), old)
    by_count: dict[int, list[_Fingerprint]] = {}
    for made in old.made.values():
        for known in made:
            by_count.setdefault(known.count, []).append(known)
    survivors = {(node.name, node.target): made for node, made in old.made.items()}

    def is_new(node: Node, slack: float) -> bool:
        namesakes = survivors.get((node.name, node.target), [])
        return not all(
            any(value.near(known, slack) for known in (*namesakes, *by_count.get(value.count, ())))
            for value in new.made[node]
        )

    def matters(node: Node) -> bool:
        """False for a new node that only feeds other new nodes, as its value may be a mere step."""
        readers = (node, *node.users)
        visible = any(n.op == "output" or (n.name, n.target) in survivors for n in readers)
        return visible or node in new.last_writers.values()

    candidates = [n for n in new.made if n.op.startswith("call") and n.target not in ALLOCATORS]
    for slack in (0.0,) if exact else (4.0, 0.0):
        for node in candidates:
            if matters(node) and is_new(node, slack):
                operand, writer = new.overwritten.get(node, (None, None))
                clause = f"; {node.name} reads {operand} after {writer} wrote to it"
                return node, clause if writer else ""
        if written_input is not None:
            sides = (new, actual, "writes it"), (old, expected, "wrote it before the pass")
            for recording, outcome, verb in sides:
                if writer := recording.last_writers.get(storage_id(outcome.inputs[written_input])):
                    return writer, f"; {writer.name} {verb}"
    return None, ""


def input_position(label: Label | None, names: Sequence[str]) -> int | None:
    is_input = label and label.is_side_effect and label.role in (Role.UPDATED, Role.STORAGE)
    return list(names).index(label.path) if label and is_input and label.path in names else None


def output_node(subject: GraphSubject, label: Label | None) -> Node | None:
    """The node that a graph returns under this label."""
    marks: dict[int, Node] = {}
    returned = torch.fx.node.map_arg(
        subject.module.graph.output_node().args[0],
        lambda node: id(marks.setdefault(id(node), node)),
    )
    return marks.get(subject.labelled(returned).get(label, 0)) if label else None


def moved_draw(before: GraphModule, after: GraphModule) -> Node | None:
    """The first random op that the pass moved, added or removed."""
    old, new = (
        [node for node in module.graph.nodes if draws_random(node.target, node.args, node.kwargs)]
        for module in (before, after)
    )
    names = [node.name for node in old]
    if len(old) == len(new) and sorted(names) != sorted(node.name for node in new):
        return None
    moved = (node for i, node in enumerate(new) if names[i : i + 1] != [node.name])
    return next(moved, old[len(new)] if len(old) > len(new) else None)

"""Which layers add most of a lossy program's error.

Each value of the original is matched with the nearest value that the other program computes, so
this needs no correspondence between the two. A layer adds what the relative error grows by in it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from vkpass.compat.core import no_dispatch_modes
from vkpass.numeric.comparing.paired_run import Pair
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject, Subject
from vkpass.ops.origin import module_path
from vkpass.values.snapshot import placeholders
from vkpass.values.tensors import is_strided, tensors_in

_SAMPLE = 1024  # elements of each tensor
_UNRELATED = 0.9  # A value that is further than this from all others has no counterpart.
_MOST_LAYERS, _LEAST_SHARE = 5, 0.02


@dataclass(eq=False)
class _Value:
    layer: str | None
    """None for a value that no layer is charged with."""
    count: int
    sample: Tensor
    operands: list["_Value"] = field(default_factory=list)


def error_by_layer(pair: Pair, values: Sequence[Any], conditions: Conditions) -> dict[str, float]:
    """The layers that add most, each with its share of all that the layers add."""
    old, new = (
        _record(side, pair.example.weights, values, conditions)
        for side in (pair.reference, pair.candidate)
    )
    groups: dict[int, list[Tensor]] = {}
    for value in new:
        groups.setdefault(value.count, []).append(value.sample)
    candidates = {count: torch.stack(group) for count, group in groups.items()}
    errors: dict[_Value, float] = {}
    added: dict[str, float] = defaultdict(float)
    for value in old:
        arrived = max((errors[operand] for operand in value.operands), default=0.0)
        errors[value] = arrived
        if value.count in candidates and (size := float(value.sample.norm())):
            nearest = float((candidates[value.count] - value.sample).norm(dim=1).min()) / size
            errors[value] = nearest if nearest < _UNRELATED else arrived
        if value.layer is not None and errors[value] > arrived:
            added[value.layer] += errors[value] ** 2 - arrived**2  # independent errors add so
    total = sum(added.values())
    shares = sorted(((part / total, layer) for layer, part in added.items()), reverse=True)
    return {layer: round(part, 3) for part, layer in shares[:_MOST_LAYERS] if part >= _LEAST_SHARE}


def _record(
    subject: Subject, weights: frozenset[int], values: Sequence[Any], conditions: Conditions
) -> list[_Value]:
    """The activations of one run: those of a graph's nodes, or of a model's innermost modules."""
    if isinstance(subject, GraphSubject):
        inputs = {n for i, n in enumerate(placeholders(subject.module)) if i not in weights}
        recording = _GraphRecording(inputs)
        subject.run(values, conditions, recording)
        return [value for made in recording.made.values() for value in made]
    seen: list[_Value] = []

    def hook(path: str, _module: Any, args: Any, result: Any) -> None:
        operands = _sampled(None, args, [])
        seen.extend([*operands, *_sampled(path, result, operands)])

    with ExitStack() as hooks:
        for path, layer in subject.layers().items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, path)))
        subject.run(values, conditions)
    return seen


class _GraphRecording:
    def __init__(self, inputs: set[Node]) -> None:
        self._inputs = inputs
        self.made: dict[Node, list[_Value]] = {}
        """Only the nodes that depend on an input other than a weight."""

    def __call__(self, node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        result, operands = evaluate(), [n for n in node.all_input_nodes if n in self.made]
        if node in self._inputs or (operands and node.op != "output"):
            layer = node.target if node.op == "call_module" else module_path(node) or node.name
            arrived = [value for operand in operands for value in self.made[operand]]
            self.made[node] = _sampled(str(layer), result, arrived)
        return result


def _sampled(layer: str | None, result: Any, operands: list[_Value]) -> list[_Value]:
    found = []
    with no_dispatch_modes():
        for tensor in tensors_in(result):
            if is_strided(tensor) and tensor.is_floating_point() and (count := tensor.numel()):
                generator = torch.Generator().manual_seed(count)
                picks = torch.randint(count, (_SAMPLE,), generator=generator, device="cpu")
                flat = tensor.detach().flatten()
                sample = (flat if count <= _SAMPLE else flat[picks]).float().cpu()
                found.append(_Value(layer, count, sample.nan_to_num(0, 0, 0), operands))
    return found

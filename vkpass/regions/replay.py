"""Whether the failure of a window changes anything that the whole graph leaves behind."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from vkpass.numeric.comparing.metrics import as_real, unequal_bits
from vkpass.numeric.comparing.structure import observed
from vkpass.numeric.harness import Settings
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.regions.contexts import RegionContext
from vkpass.regions.linear_layers import LinearLayer
from vkpass.regions.partition import Partition
from vkpass.results import Finding, Kind
from vkpass.values.example import Example
from vkpass.values.tensors import is_strided

# Far below what a test of the whole graph may ask, and far above what sound rewrites reach.
_FLOAT64_NOISE = 1e-10


def shows_in_whole_graph(
    partition: Partition,
    window: RegionContext,
    start: int,
    finding: Finding,
    example: Example,
    settings: Settings,
) -> bool:
    """Run both whole graphs, with the counterexample's values at the walls before node `start`."""
    drawn = finding.counterexample.inputs if finding.counterexample else ()
    values = list(example.values)
    for (old, _), value in zip(window.piece.inputs, drawn, strict=False):
        number = partition.input_numbers.get(old)
        if number is not None and _fits(value, values[number]):
            values[number] = value
    forced = [*zip(window.sources, drawn, strict=False), *((w, None) for w in window.silenced)]
    forced = [(wall, value) for wall, value in forced if wall.node[0] < start]
    native, wide = [], []
    for which, module in enumerate(partition.modules):
        subject = GraphSubject(module, settings.declarations)
        observer, conditions = _forcing(partition, which, forced), Conditions(settings.seed)
        native.append(subject.run(values, conditions, observer))
        if finding.kind in (Kind.VALUE, Kind.MUTATION):
            widened = replace(conditions, widened_from=native[-1])
            wide.append(subject.run(values, widened, observer))
    if native[0].error or native[1].error:
        return native[0].error is None
    if wide and not any(outcome.error for outcome in wide):
        return any(_far_apart(*pair) for pair in _results(wide, example))
    return any(bool(unequal_bits(*pair).any()) for pair in _results(native, example))


def _fits(value: Any, original: Any) -> bool:
    return is_strided(value) and is_strided(original) and value.shape == original.shape


def _forcing(partition: Partition, which: int, forced: list[tuple[LinearLayer, Any]]) -> Observer:
    entries = partition.sides[which].entries
    table = {
        entries[wall.place[which]].node: (entries[wall.result[which]].node, value)
        for wall, value in forced
    }

    def observe(node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        result = evaluate()
        if node in table:
            home, value = table[node]
            target = result if home is node else values[home]
            if value is None:
                target.zero_()
            elif _fits(value, target):
                target.copy_(value)
        return result

    return observe


def _results(outcomes: Sequence[Outcome], example: Example) -> list[tuple[Tensor, Tensor]]:
    expected, actual = (observed(outcome, example) for outcome in outcomes)
    pairs = ((value, actual.get(label)) for label, value in expected.items())
    return [(a, b) for a, b in pairs if isinstance(b, Tensor) and _fits(a, b) and a.numel()]


def _far_apart(expected: Tensor, actual: Tensor) -> bool:
    one, other = as_real(expected).double(), as_real(actual).double()
    noise = _FLOAT64_NOISE * float(one.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(one, other, rtol=0, atol=noise, equal_nan=True)

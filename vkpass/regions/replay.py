"""Run the whole graphs, to see whether a difference in a context changes their results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.numeric.comparing.criteria import BITS, Tolerance
from vkpass.numeric.comparing.structure import observed
from vkpass.numeric.elements import as_real
from vkpass.numeric.inputs.inventing import invent_example
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.numeric.settings import Settings
from vkpass.ops.observing import traced_value
from vkpass.regions.contexts import RegionContext
from vkpass.regions.linear_layers import LinearLayer
from vkpass.regions.partition import Partition
from vkpass.regions.values import largest_tensor, stored_elements
from vkpass.results import Finding, Kind, Undecidable
from vkpass.values.example import Example
from vkpass.values.tensors import is_strided

# Much tighter than the whole graph's own tolerance, yet well above a sound rewrite's error.
_FLOAT64_NOISE = 1e-10
_LARGEST_WHOLE_GRAPH = 1 << 24


def runnable_example(
    modules: tuple[GraphModule, GraphModule], example: Example, settings: Settings
) -> Example | None:
    """`example` with invented values if it has none. None if the graphs are too large for that."""
    if example.has_data:
        return example
    at = example.sizes.traced if example.sizes else None
    peak = largest_tensor([traced_value(node) for node in modules[0].graph.nodes], at)
    if stored_elements(example.values) + peak > _LARGEST_WHOLE_GRAPH:
        return None
    try:
        invented = invent_example(modules, example, settings.seed, settings.declarations)
    except Undecidable:
        return None
    for value, original in zip(invented.values, example.values, strict=True):
        if getattr(original, "requires_grad", False):
            value.requires_grad_()
    return invented


def shows_in_whole_graph(
    partition: Partition,
    context: RegionContext,
    start: int,
    finding: Finding,
    example: Example,
    settings: Settings,
) -> bool:
    """Run both graphs, forcing the counterexample's values on the layers before node `start`."""
    drawn = finding.counterexample.inputs if finding.counterexample else ()
    values = list(example.values)
    for (old, _), value in zip(context.subgraphs.inputs, drawn, strict=False):
        number = partition.input_numbers.get(old)
        if number is not None and _fits(value, values[number]):
            values[number] = value
    forced = [*zip(context.sources, drawn, strict=False), *((w, None) for w in context.zeroed)]
    forced = [(layer, value) for layer, value in forced if layer.node[0] < start]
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
    return any(a.dtype != b.dtype or BITS.fault(a, b) for a, b in _results(native, example))


def _fits(value: Any, original: Any) -> bool:
    return is_strided(value) and is_strided(original) and value.shape == original.shape


def _forcing(partition: Partition, which: int, forced: list[tuple[LinearLayer, Any]]) -> Observer:
    entries = partition.sides[which].entries
    table = {
        entries[layer.ready_at[which]].node: (entries[layer.result[which]].node, value)
        for layer, value in forced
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
    noise = _FLOAT64_NOISE * float(as_real(expected).double().nan_to_num(0, 0, 0).abs().max())
    return Tolerance(rtol=0, atol=noise).fault(expected, actual) is not None

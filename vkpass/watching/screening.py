"""Screening a watched graph, or its generated code, on the real inputs, with no weight copied."""

from collections.abc import Collection
from typing import Any

from torch.fx import GraphModule, Node

from vkpass.capture.invocation import label_outputs
from vkpass.numeric.harness import Settings
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.subjects import GraphSubject, Subject
from vkpass.numeric.screening import Screen, screen
from vkpass.ops import written_inputs
from vkpass.results import Label, Results
from vkpass.values.example import Example
from vkpass.watching.graphs import Code
from vkpass.watching.inputs import LIGHT_BYTES, size_in_bytes, with_aliases


class _Generated(Subject):
    can_widen = False

    def __init__(self, code: Code, outputs: int | None) -> None:
        super().__init__()
        self._code, self._outputs = code, outputs

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        return label_outputs(list(self._code(list(machine.outcome.inputs)))[: self._outputs])


class _FirstOutputs(GraphSubject):
    outputs: int | None = None

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        return dict(list(super().execute(machine, observer).items())[: self.outputs])


def subject_for(side: GraphModule | Code, settings: Settings, outputs: int | None) -> Subject:
    """`outputs` limits it to the first few results."""
    if not isinstance(side, GraphModule):
        return _Generated(side, outputs)
    subject = _FirstOutputs(side, settings.declarations)
    subject.outputs = outputs
    return subject


def screen_call(
    module: GraphModule,
    candidate: GraphModule | Code,
    example: Example,
    settings: Settings,
    outputs: int | None = None,
) -> Screen | None:
    """None if a side raises."""
    everything = set(range(len(example.values)))
    graphs = [side for side in (module, candidate) if isinstance(side, GraphModule)]
    written = set().union(*(written_inputs(side.graph) for side in graphs))
    # A write could reach an output after its sketch was taken.
    unkept = set() if written else _finished_outputs(graphs, settings.internal_outputs)
    if size_in_bytes(example.values) <= LIGHT_BYTES:
        written = everything
    elif not isinstance(candidate, GraphModule):  # generated code may reuse an input's memory
        written |= everything - example.weights
    shared = frozenset(everything - with_aliases(example.values, written))
    old, new = (subject_for(side, settings, outputs) for side in (module, candidate))
    return screen(old, new, example, settings, Conditions(settings.seed, shared=shared), unkept)


def _finished_outputs(modules: list[GraphModule], internal: Collection[Label]) -> set[Node]:
    """Internal outputs that nothing else reads. To keep all gradients would double the weights."""
    found: set[Node] = set()
    for module in modules if internal else ():
        results: Any = module.graph.output_node().args[0]
        kept = {node for i, node in enumerate(results) if Label.output(i) not in internal}
        found |= {n for n in results if isinstance(n, Node) and len(n.users) == 1} - kept
    return found

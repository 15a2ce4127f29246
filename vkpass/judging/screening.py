"""Screening a step: one run of each side on the real inputs, with no weight copied."""

from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from vkpass.compat.core import storage_id
from vkpass.judging import effects
from vkpass.judging.judgement import Judgement
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject, Subject
from vkpass.numeric.screening import Screen, screen
from vkpass.numeric.settings import Settings
from vkpass.ops.nodes import written_inputs
from vkpass.results import Label
from vkpass.values.example import Example
from vkpass.values.tensors import by_storage, is_strided


def screen_step(judgement: Judgement) -> Screen | None:
    """None if a side raises, or must not run."""
    (before, after), settings = judgement.graphs, judgement.settings
    if not effects.may_run((before, after), settings.declarations):
        return None
    return screen_graph(before, judgement.candidate or after, judgement.example, settings)


def screen_graph(
    module: GraphModule, candidate: GraphModule | Subject, example: Example, settings: Settings
) -> Screen | None:
    """None if a side raises."""
    everything = set(range(len(example.values)))
    graphs = [side for side in (module, candidate) if isinstance(side, GraphModule)]
    written = set().union(*(written_inputs(side.graph) for side in graphs))
    # A later write could change an output that was summarised and freed early.
    unkept = set() if written else _finished_outputs(graphs, settings.contract.internal_outputs)
    if size_in_bytes(example.values) <= settings.budget.input_bytes:
        written = everything
    elif isinstance(candidate, Subject):  # generated code may reuse an input's memory
        written |= everything - example.weights
    shared = frozenset(everything - with_aliases(example.values, written))
    old, new = (
        side if isinstance(side, Subject) else GraphSubject(side, settings.declarations)
        for side in (module, candidate)
    )
    return screen(old, new, example, settings, Conditions(settings.seed, shared=shared), unkept)


def size_in_bytes(values: Sequence[Any]) -> int:
    return sum(group[0].untyped_storage().nbytes() for group in by_storage(values).values())


def with_aliases(values: Sequence[Any], positions: set[int]) -> set[int]:
    """These positions, and those of the tensors that share a storage with one of them."""
    strided = {i: storage_id(value) for i, value in enumerate(values) if is_strided(value)}
    storages = {storage for i, storage in strided.items() if i in positions}
    return positions | {i for i, storage in strided.items() if storage in storages}


def _finished_outputs(modules: list[GraphModule], internal: Collection[Label]) -> set[Node]:
    """Internal outputs that no node reads. Keeping every gradient would double the memory."""
    found: set[Node] = set()
    for module in modules if internal else ():
        results: Any = module.graph.output_node().args[0]
        kept = {node for i, node in enumerate(results) if Label.output(i) not in internal}
        found |= {n for n in results if isinstance(n, Node) and len(n.users) == 1} - kept
    return found

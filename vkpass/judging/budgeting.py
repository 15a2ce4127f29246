"""Which inputs a step is decided on, so that it stays within the `Budget`.

A small graph gets every trial on its real inputs. Any other is decided without its weights, by a
proof or region by region, and then run once on the real inputs, unless it is large, proved and
free of custom ops.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import inf
from typing import Any

from torch.fx import GraphModule, Node

from vkpass.compat.core import storage_id
from vkpass.judging import effects
from vkpass.judging.methods import Judgement, decide
from vkpass.numeric.inputs.recipes import FEW_TRIALS, TrialKind
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.screening import Screen, screen
from vkpass.numeric.settings import Budget
from vkpass.ops.nodes import written_inputs
from vkpass.ops.observing import traced_value
from vkpass.results import Label, Step, Verdict, not_checked
from vkpass.values.example import Example, traced_size
from vkpass.values.tensors import by_storage, is_strided, tensors_in

_TOO_LARGE = (
    "the results differ on the call's inputs, which are too large for a full comparison; "
    "watch a model with fewer layers"
)


def within_budget(judgement: Judgement) -> Step:
    edit, example, settings = judgement.edit, judgement.example, judgement.settings
    budget, is_graph = settings.budget, judgement.candidate is None
    at = example.sizes.traced if example.sizes else None
    may_run = effects.may_run(judgement.graphs, settings.declarations)
    is_small = _has_small_tensors(judgement, budget)
    is_deep = is_graph and len(edit.before.graph.nodes) > budget.whole_nodes
    if may_run and is_small and not is_deep:
        return decide(judgement)
    if may_run and not is_graph:
        return _add_real_run(judgement, judgement.step, is_small)
    screen_first = (
        budget.screen_inductor_first and edit.by_inductor and not settings.contract.gradients
    )
    if screen_first and _passes_screening(judgement):
        return Step(edit.name, Verdict.TESTED, runs=[TrialKind.GIVEN.value])

    weightless = replace(example, values=Example.without_data(edit.before, at).values)
    step = decide(replace(judgement, example=weightless))
    # A proof trusts each op's schema, which only a custom op is likely to break.
    no_custom_ops = not effects.custom_ops(*judgement.graphs)
    proof_suffices = step.verdict == Verdict.PROVED and no_custom_ops and not is_small
    if proof_suffices or not may_run or step.verdict == Verdict.REFUTED:
        return step
    if is_small and (step.verdict == Verdict.UNKNOWN or not no_custom_ops):
        return decide(judgement)
    return _add_real_run(judgement, step, is_small)


def _has_small_tensors(judgement: Judgement, budget: Budget) -> bool:
    example = judgement.example
    if budget.input_bytes == budget.tensor_bytes == inf:
        return True
    at = example.sizes.traced if example.sizes else None
    values = tensors_in([traced_value(node) for node in judgement.edit.before.graph.nodes])
    largest = max((traced_size(v.numel(), at) * v.element_size() for v in values), default=0)
    return size_in_bytes(example.values) <= budget.input_bytes and largest <= budget.tensor_bytes


def _add_real_run(judgement: Judgement, step: Step, is_small: bool) -> Step:
    """Add a run on the real inputs to `step`. Only a difference earns a full comparison."""
    settings = judgement.settings
    if _passes_screening(judgement):
        step.runs.append(TrialKind.GIVEN.value)
    elif size_in_bytes(judgement.example.values) > settings.budget.confirm_bytes:
        step.add(not_checked(_TOO_LARGE))
    else:
        settings = settings.with_trials(FEW_TRIALS if is_small else [TrialKind.GIVEN])
        whole = decide(replace(judgement, settings=settings))
        if whole.verdict == Verdict.REFUTED:
            return whole
        step.runs += whole.runs
        known = {finding.kind for finding in step.findings}
        step.add(*(f for f in whole.findings if f.verdict or f.kind not in known))
    return step


def _passes_screening(judgement: Judgement) -> bool:
    seen = screen_step(judgement)
    if seen is None or not seen.values_agree:
        return False
    # Proofs and regions have checked the strides and aliasing of a graph, but of nothing else.
    ignored = judgement.settings.contract.ignore
    return judgement.candidate is None or all(m.kind in ignored for m in seen.layouts)


def screen_step(judgement: Judgement) -> Screen | None:
    """Run each side once, with no weight copied. None if a side raises, or must not run."""
    example, settings = judgement.example, judgement.settings
    if not effects.may_run(judgement.graphs, settings.declarations):
        return None
    everything, subjects = set(range(len(example.values))), judgement.subjects(gradients=False)
    graphs = judgement.graphs[: 1 if judgement.candidate else 2]
    written = set().union(*(written_inputs(side.graph) for side in graphs))
    # A later write could change an output that was summarised and freed early.
    unkept = set() if written else _finished_outputs(graphs, settings.contract.internal_outputs)
    if size_in_bytes(example.values) <= settings.budget.input_bytes:
        written = everything
    elif judgement.candidate:  # generated code may reuse an input's memory
        written |= everything - example.weights
    shared = frozenset(everything - with_aliases(example.values, written))
    return screen(*subjects, example, settings, Conditions(settings.seed, shared=shared), unkept)


def size_in_bytes(values: Sequence[Any]) -> int:
    return sum(group[0].untyped_storage().nbytes() for group in by_storage(values).values())


def with_aliases(values: Sequence[Any], positions: set[int]) -> set[int]:
    """These positions, and those of the tensors that share a storage with one of them."""
    strided = {i: storage_id(value) for i, value in enumerate(values) if is_strided(value)}
    storages = {storage for i, storage in strided.items() if i in positions}
    return positions | {i for i, storage in strided.items() if storage in storages}


def _finished_outputs(modules: Sequence[GraphModule], internal: Collection[Label]) -> set[Node]:
    """Internal outputs that no node reads. Keeping every gradient would double the memory."""
    found: set[Node] = set()
    for module in modules if internal else ():
        results: Any = module.graph.output_node().args[0]
        kept = {node for i, node in enumerate(results) if Label.output(i) not in internal}
        found |= {n for n in results if isinstance(n, Node) and len(n.users) == 1} - kept
    return found

"""Which inputs a step is decided on, so that it stays within the `Budget`.

A small graph gets every trial on its real inputs. Any other is decided without its weights, by a
proof or region by region, and then run once on the real inputs, unless it is large, proved and
free of custom ops. That run also decides a step that the regions leave open.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import islice
from math import inf
from typing import Any

from torch.fx import GraphModule, Node

from vkpass.compat.core import storage_id
from vkpass.judging import effects
from vkpass.judging.methods import Judgement, decide, doubts
from vkpass.numeric.comparing.counterexample import counterexample
from vkpass.numeric.comparing.structure import Mismatch
from vkpass.numeric.inputs.recipes import FEW_TRIALS, TrialKind
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.screening import Screen, difference_in_float64, screen
from vkpass.numeric.settings import Budget, Settings
from vkpass.ops.nodes import written_inputs
from vkpass.ops.observing import traced_value
from vkpass.results import Finding, Kind, Label, Step, Verdict, new_findings, not_checked
from vkpass.values.example import Example, traced_size
from vkpass.values.tensors import by_storage, is_strided, tensors_in

_TOO_LARGE = (
    "the results differ on the call's inputs, which are too large for a full comparison in the "
    "memory that is free; watch a model with fewer layers"
)


def within_budget(judgement: Judgement) -> Step:
    edit, example, settings = judgement.edit, judgement.example, judgement.settings
    budget, is_graph = settings.budget, judgement.candidate is None
    at = example.sizes.traced if example.sizes else None
    may_run = effects.may_run(judgement.graphs, settings.declarations)
    is_small = has_small_tensors(edit.before, example, budget)
    is_deep = is_graph and len(edit.before.graph.nodes) > budget.whole_nodes
    if may_run and is_small and not is_deep:
        return decide(judgement)
    if may_run and not is_graph:
        return _add_real_run(judgement, judgement.step, screen_step(judgement), is_small)
    screen_first = (
        budget.screen_inductor_first and edit.by_inductor and not settings.contract.gradients
    )
    if screen_first and is_cleared(screen_step(judgement), settings, layouts=not is_graph):
        return Step(edit.name, Verdict.TESTED, runs=[TrialKind.GIVEN.value])

    weightless = replace(example, values=Example.without_data(edit.before, at).values)
    step = decide(by_regions := replace(judgement, example=weightless))
    # A proof trusts each op's schema, which only a custom op is likely to break.
    no_custom_ops = not effects.custom_ops(*judgement.graphs)
    proof_suffices = step.verdict == Verdict.PROVED and no_custom_ops and not is_small
    if proof_suffices or not may_run or step.verdict == Verdict.REFUTED:
        return step
    if is_small and (step.verdict == Verdict.UNKNOWN or not no_custom_ops):
        return decide(judgement)
    if step.verdict == Verdict.UNKNOWN and example.has_data:
        return _decided_by_a_run(judgement, step, by_regions.suspected)
    return _add_real_run(judgement, step, screen_step(judgement), is_small)


def _decided_by_a_run(judgement: Judgement, undecided: Step, suspected: bool) -> Step:
    seen = screen_step(judgement, gradients=judgement.settings.contract.gradients)
    step = _add_real_run(judgement, _left_to_a_run(judgement, undecided), seen, False, alone=True)
    is_settled = step.verdict == Verdict.REFUTED or (seen and seen.identical)
    if is_settled or (judgement.edit.by_inductor and not suspected):
        return step
    return _add_float64_run(judgement, step, suspected)


def _left_to_a_run(judgement: Judgement, undecided: Step) -> Step:
    """The step without what the regions could not decide. The doubts that no run settles stay."""
    step = replace(undecided, verdict=Verdict.TESTED, findings=[], notes=list(undecided.notes))
    lasting = doubts(replace(judgement))
    step.add(*lasting)
    for finding in new_findings(undecided.findings, lasting):
        if finding.verdict and finding.kind == Kind.NOT_CHECKED:
            step.notes.append(f"the graphs ran whole on the call's inputs, as {finding.message}")
        else:
            step.add(finding)
    return step


def has_small_tensors(module: GraphModule, example: Example, budget: Budget) -> bool:
    if budget.input_bytes == budget.tensor_bytes == inf:
        return True
    at = example.sizes.traced if example.sizes else None
    values = tensors_in([traced_value(node) for node in module.graph.nodes])
    largest = max((traced_size(v.numel(), at) * v.element_size() for v in values), default=0)
    return size_in_bytes(example.values) <= budget.input_bytes and largest <= budget.tensor_bytes


def _add_real_run(
    judgement: Judgement, step: Step, seen: Screen | None, is_small: bool, alone: bool = False
) -> Step:
    """Add a run on the real inputs to `step`. Only a difference earns a full comparison.

    The run is `alone` if no proof or region has checked the strides, aliasing and gradients.
    """
    settings = judgement.settings
    if is_cleared(seen, settings, layouts=alone or judgement.candidate is not None):
        step.runs.append(TrialKind.GIVEN.value)
        return step
    settings = settings.with_trials(FEW_TRIALS if is_small else [TrialKind.GIVEN])
    whole = confirmed(
        seen, judgement.example, settings, lambda: decide(replace(judgement, settings=settings))
    )
    if whole.verdict == Verdict.REFUTED:
        return replace(whole, name=step.name)
    step.runs += whole.runs
    known = {finding.kind for finding in step.findings}
    step.add(*(f for f in whole.findings if f.verdict or f.kind not in known))
    return step


def _add_float64_run(judgement: Judgement, step: Step, suspected: bool) -> Step:
    """A difference refutes at once if a region has shown one too. It may be a folded constant."""
    example, settings = judgement.example, judgement.settings
    sides = judgement.subjects(gradients=False)
    mismatch = difference_in_float64(sides, example, *_screening_conditions(judgement))
    if mismatch is None or mismatch.kind in settings.contract.ignore:
        return step
    if suspected:
        step.add(on_given_inputs(mismatch, example, settings))
        return step
    given = replace(judgement, settings=settings.with_trials([TrialKind.GIVEN]))
    whole = confirmed(None, example, settings, lambda: decide(given))
    step.add(*whole.findings)
    return step


def is_cleared(seen: Screen | None, settings: Settings, *, layouts: bool) -> bool:
    if seen is None or not seen.values_agree:
        return False
    return not layouts or all(m.kind in settings.contract.ignore for m in seen.layouts)


def confirmed(
    seen: Screen | None, example: Example, settings: Settings, compare: Callable[[], Step]
) -> Step:
    """Follow up a screening that did not clear a step, with `compare` if there is memory for it."""
    step = Step("", Verdict.TESTED)
    size, only_layouts = size_in_bytes(example.values), bool(seen and seen.values_agree)
    if size <= min(
        settings.budget.confirm_bytes, settings.budget.input_bytes if only_layouts else inf
    ):
        step = compare()
    elif seen and only_layouts:  # which no further run can change
        found = (m for m in seen.layouts if m.kind not in settings.contract.ignore)
        for mismatch in islice(found, 1):
            step.add(on_given_inputs(mismatch, example, settings))
    else:
        step.add(not_checked(_TOO_LARGE))
    if step.verdict == Verdict.UNKNOWN and seen and seen.gross:
        step = Step(step.name, Verdict.TESTED, runs=[TrialKind.GIVEN.value])
        step.add(on_given_inputs(seen.gross, example, settings))
    return step


def on_given_inputs(mismatch: Mismatch, example: Example, settings: Settings) -> Finding:
    shown = counterexample(TrialKind.GIVEN.value, settings.seed, example.names, example.values)
    shown.point_at(mismatch.label)
    return settings.declarations.waived(
        Finding(mismatch.kind, mismatch.message, counterexample=shown)
    )


def screen_step(judgement: Judgement, *, gradients: bool = False) -> Screen | None:
    """Run each side once, with no weight copied. None if a side raises, or must not run."""
    example, settings = judgement.example, judgement.settings
    if not effects.may_run(judgement.graphs, settings.declarations):
        return None
    subjects = judgement.subjects(gradients=gradients)
    return screen(*subjects, example, settings, *_screening_conditions(judgement))


def _screening_conditions(judgement: Judgement) -> tuple[Conditions, set[Node]]:
    """Which inputs need no copy, and which outputs need not be kept."""
    example, settings = judgement.example, judgement.settings
    everything = set(range(len(example.values)))
    graphs = judgement.graphs[: 1 if judgement.candidate else 2]
    written = set().union(*(written_inputs(side.graph) for side in graphs))
    # A later write could change an output that was summarised and freed early.
    unkept = set() if written else _finished_outputs(graphs, settings.contract.internal_outputs)
    if size_in_bytes(example.values) <= settings.budget.input_bytes:
        written = everything
    elif judgement.candidate:  # generated code may reuse an input's memory
        written |= everything - example.weights
    shared = frozenset(everything - with_aliases(example.values, written))
    return Conditions(settings.seed, shared=shared), unkept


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

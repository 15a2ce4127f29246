"""Treat state as further inputs: the tensors that two programs touch outside their arguments.

Such a tensor cannot be replaced by a copy, because vkpass does not know where the program keeps
it. So each run writes the trial's values into it, and restores the user's values afterwards.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from vkpass.compat import patched
from vkpass.compat.core import has_internal_overlap, storage_id
from vkpass.numeric.comparing.paired_run import CANDIDATE, REFERENCE, SIDES
from vkpass.numeric.evidence import Evidence
from vkpass.numeric.inputs.drawing import InputGenerator, is_float
from vkpass.numeric.inputs.recipes import REDRAWN, TrialKind
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import Setup, Subject
from vkpass.numeric.settings import Settings
from vkpass.results import Finding, Kind, Verdict, not_checked
from vkpass.values.example import Example
from vkpass.values.tensors import is_strided, is_uniform, same_tensor_contents

TWO_CALLS = "two calls in a row"
_MOST_ATTEMPTS = 3  # With other values in its state, a program may touch yet more state.

Examine = Callable[[Example, Settings], Evidence]


@dataclass
class _State:
    """One storage of state, or two that play the same role on the two sides."""

    name: str
    tensors: dict[int, Tensor]
    """The tensor that each side touches."""
    written: bool = False
    declared: bool = False
    ops: set[Any] = field(default_factory=set)

    def of(self, side: int) -> Tensor:
        return self.tensors.get(side, next(iter(self.tensors.values())))


def with_state(
    examine: Examine, sides: tuple[Subject, Subject], example: Example, settings: Settings
) -> Evidence:
    """Call `examine`, and call it again with more inputs if the runs found new state."""
    found = _find_state(sides, settings)
    for _ in range(_MOST_ATTEMPTS):
        extended, setups = _as_inputs(found, example, settings)
        with patched(sides[0], "setup", setups[0]), patched(sides[1], "setup", setups[1]):
            evidence = examine(extended, settings)
            if evidence.clean:
                _call_twice(examine, sides, extended, settings, evidence)
            for side in sides:  # It takes a second run to tell state from a temporary tensor.
                if any(touched.runs == 1 for touched in side.footprint.storages.values()):
                    side.run(extended.values, Conditions(settings.seed))
        known, found = found, _find_state(sides, settings)
        if _storages(found) <= _storages(known):
            break
    # The runs have shown which ops use the state that was compared.
    compared = [each for each in found if _storages([each]) <= _storages(known)]
    evidence.stateful |= {op for each in (*known, *compared) if each.written for op in each.ops}
    evidence.findings += _uncompared_state(sides, [*known, *compared])
    if kept := [extended.names[i] for i in sorted(extended.pinned - example.pinned)]:
        evidence.notes.append(f"this state kept its values in every trial: {', '.join(kept[:6])}")
    for finding in (*evidence.findings, *evidence.inherited):
        if finding.counterexample:  # Leave out the state, so that the inputs fit the graph.
            finding.counterexample.inputs = finding.counterexample.inputs[: len(example.values)]
    return evidence


def _storages(found: list[_State]) -> set[int]:
    return {storage_id(tensor) for each in found for tensor in each.tensors.values()}


def _find_state(sides: tuple[Subject, Subject], settings: Settings) -> list[_State]:
    found = {
        storage_id(tensor): _State(name, dict.fromkeys(SIDES, tensor), declared=True)
        for name, tensor in settings.declarations.state.items()
        if is_strided(tensor) and not tensor.is_meta
    }
    for side, subject in enumerate(sides):
        for storage, touched in list(subject.footprint.storages.items()):
            tensor = touched.tensor(storage)
            lasting = touched.runs > 1 and tensor.numel() and not tensor.is_meta
            if lasting or storage_id(tensor) in found:
                each = found.setdefault(storage_id(tensor), _State(touched.name, {}))
                each.tensors.setdefault(side, tensor)
                each.written |= touched.written
                each.ops |= touched.ops
    return _with_namesakes_joined(list(found.values()))


def _with_namesakes_joined(found: list[_State]) -> list[_State]:
    """Pair equal tensors of the same name. A patched copy of a file has its own globals."""
    only = {each.name: each for each in found if list(each.tensors) == [REFERENCE]}
    kept = []
    for each in found:
        namesake = only.get(each.name) if list(each.tensors) == [CANDIDATE] else None
        if namesake and same_tensor_contents(namesake.of(REFERENCE), each.of(CANDIDATE)):
            only.pop(each.name).tensors |= each.tensors
            namesake.written |= each.written
            namesake.ops |= each.ops
        else:
            kept.append(each)
    return kept


def _as_inputs(
    found: list[_State], example: Example, settings: Settings
) -> tuple[Example, list[Setup]]:
    """Append the state to the example's inputs, and say where each side keeps it."""
    originals = dict(enumerate(example.values)) | dict(example.origins)
    inputs = {storage_id(value): i for i, value in originals.items() if is_strided(value)}
    # A table that only the candidate reads may have been computed from the rest of the state.
    has_table = any(
        REFERENCE not in each.tensors and not (each.written or is_uniform(each.of(CANDIDATE)))
        for each in found
    )
    homes: list[dict[int, Tensor]] = [{}, {}]
    added: list[tuple[str, Tensor]] = []
    pinned = set()
    for each in found:
        position = inputs.get(storage_id(each.of(REFERENCE)))
        if position is None:
            position = len(example.values) + len(added)
            taken = each.name in (*example.names, *(name for name, _ in added))
            added.append((f"{each.name} ({position})" if taken else each.name, each.of(REFERENCE)))
            if not _may_vary(each, has_table):
                pinned.add(position)
        for side, home in enumerate(homes):
            own = len(each.tensors) > 1 and side == CANDIDATE
            home[position] = each.of(side) if own else originals.get(position, each.of(side))
    extended = example.with_state(added, settings.declarations)
    extended = replace(extended, pinned=example.pinned | (pinned - extended.domains.keys()))
    return extended if added else example, [Setup(len(example.values), home) for home in homes]


def _may_vary(state: _State, has_table: bool) -> bool:
    tensor = state.of(REFERENCE)
    if not tensor.is_floating_point() and not (tensor.is_cpu and is_uniform(tensor)):
        return False  # It may hold lengths or offsets, which a kernel uses unchecked.
    if state.declared or (state.written and REFERENCE in state.tensors):
        return True
    if tensor.is_cpu and (tensor.is_shared() or not tensor.untyped_storage().resizable()):
        return False  # Another process may see this memory, or it may be a read-only file.
    if REFERENCE not in state.tensors or has_table:
        return False
    # The candidate may compute what the reference looks up in a table, so a table stays fixed.
    # A uniform tensor is varied, because zeros or ones would hide that the candidate ignores it.
    return CANDIDATE in state.tensors or is_uniform(tensor)


def _call_twice(
    examine: Examine,
    sides: tuple[Subject, Subject],
    example: Example,
    settings: Settings,
    evidence: Evidence,
) -> None:
    """Call each side twice, with other values, and check that the first results survive."""
    candidate = sides[CANDIDATE]
    has_state = candidate.footprint.stores_tensors or any(side.setup.homes for side in sides)
    may_repeat = candidate.can_repeat and TrialKind.REDRAWN in settings.budget.trials
    if not (may_repeat and (has_state or candidate.runs_python)):
        return
    generator = InputGenerator(example, settings.seed)
    values = generator.resampled() if settings.lossy else generator.by_recipe(REDRAWN)
    second = {
        position: (example.values[position], value)
        for position, value in enumerate(values)
        if position not in example.weights and is_float(value) and not has_internal_overlap(value)
    }
    settings = settings.ignoring(Kind.STRIDES, Kind.ALIASING)  # Single calls have checked these.
    with (
        patched(sides[0], "setup", replace(sides[0].setup, second_call=second)),
        patched(sides[1], "setup", replace(sides[1].setup, second_call=second)),
    ):
        twice = examine(example, settings.with_trials([TrialKind.GIVEN]))
    evidence.runs += [TWO_CALLS] * bool(twice.runs)
    for finding in twice.findings:
        if finding.verdict == Verdict.REFUTED and finding.counterexample:
            finding.counterexample.trial = TWO_CALLS
            evidence.findings.append(finding)


def _uncompared_state(sides: tuple[Subject, Subject], found: list[_State]) -> Iterator[Finding]:
    """Report a new stateful op whose state was not found, as nothing then checks its effect."""
    reference, candidate = sides
    seen = {op for each in found for op in each.ops}
    if any(each.declared for each in found) or reference.footprint.stores_tensors:
        return
    if blind := sorted(map(str, candidate.stateful_ops - reference.stateful_ops - seen)):
        message = (
            f"{', '.join(blind)} is a new stateful op, and none of its state was found, so what it "
            "leaves behind was not compared; give the tensors that it writes in state="
        )
        yield not_checked(message)

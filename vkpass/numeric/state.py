"""Make inputs of the tensors that two programs touch outside their arguments.

Such a tensor cannot be replaced by a copy, because nothing says where the program keeps it. So
each run writes the trial's values into it, and its footprint puts the user's values back.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vkpass.compat import patched
from vkpass.compat.core import has_internal_overlap, storage_id
from vkpass.numeric.inputs.drawing import InputGenerator, is_float
from vkpass.numeric.inputs.recipes import REDRAWN, TrialKind
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import Setup, Subject
from vkpass.results import Finding, Kind, Verdict
from vkpass.values.example import Example
from vkpass.values.tensors import is_strided, is_uniform, same_tensor_contents

if TYPE_CHECKING:
    from vkpass.numeric.harness import Evidence, Settings

TWO_CALLS = "two calls in a row"
_REFERENCE, _CANDIDATE = 0, 1
_MOST_ATTEMPTS = 3  # other values of the state can lead a program to more state

Examine = Callable[[Example, "Settings"], "Evidence"]


@dataclass
class _Outside:
    """One storage from outside, or a pair of them that the two sides use in the same role."""

    name: str
    tensors: dict[int, Tensor]
    """By the side that touches it."""
    written: bool = False
    declared: bool = False
    ops: set[Any] = field(default_factory=set)

    def of(self, side: int) -> Tensor:
        return self.tensors.get(side, next(iter(self.tensors.values())))


def with_state(
    examine: Examine, sides: tuple[Subject, Subject], example: Example, settings: "Settings"
) -> "Evidence":
    """Call `examine`, and call it again with more inputs if the runs touched state from outside."""
    found = _outside(sides, settings)
    for _ in range(_MOST_ATTEMPTS):
        extended, setups = _as_inputs(found, example, settings)
        with patched(sides[0], "setup", setups[0]), patched(sides[1], "setup", setups[1]):
            evidence = examine(extended, settings)
            if not any(finding.verdict for finding in evidence.findings):
                _call_twice(examine, sides, extended, settings, evidence)
            for side in sides:  # only a second run tells a lasting tensor from a temporary one
                if any(touched.runs == 1 for touched in side.footprint.storages.values()):
                    side.run(extended.values, Conditions(settings.seed))
        known, found = found, _outside(sides, settings)
        if _storages(found) <= _storages(known):
            break
    # The runs have shown which ops use the state that was compared.
    compared = [each for each in found if _storages([each]) <= _storages(known)]
    evidence.stateful |= {op for each in (*known, *compared) if each.written for op in each.ops}
    evidence.findings += _uncompared_state(sides, [*known, *compared])
    if kept := [extended.names[i] for i in sorted(extended.pinned - example.pinned)]:
        evidence.notes.append(f"this state kept its values in every trial: {', '.join(kept[:6])}")
    for finding in (*evidence.findings, *evidence.inherited):
        if finding.counterexample:  # its inputs are for calling a graph with
            finding.counterexample.inputs = finding.counterexample.inputs[: len(example.values)]
    return evidence


def _storages(found: list[_Outside]) -> set[int]:
    return {storage_id(tensor) for each in found for tensor in each.tensors.values()}


def _outside(sides: tuple[Subject, Subject], settings: "Settings") -> list[_Outside]:
    found = {
        storage_id(tensor): _Outside(name, {0: tensor, 1: tensor}, declared=True)
        for name, tensor in settings.declarations.state.items()
        if is_strided(tensor) and not tensor.is_meta
    }
    for side, subject in enumerate(sides):
        for storage, touched in list(subject.footprint.storages.items()):
            tensor = touched.tensor(storage)
            lasting = touched.runs > 1 and tensor.numel() and not tensor.is_meta
            if lasting or storage_id(tensor) in found:
                each = found.setdefault(storage_id(tensor), _Outside(touched.name, {}))
                each.tensors.setdefault(side, tensor)
                each.written |= touched.written
                each.ops |= touched.ops
    return _with_namesakes_joined(list(found.values()))


def _with_namesakes_joined(found: list[_Outside]) -> list[_Outside]:
    """A patched copy of a file has globals of its own, which stand for those of the original."""
    only = {each.name: each for each in found if list(each.tensors) == [_REFERENCE]}
    kept = []
    for each in found:
        twin = only.get(each.name) if list(each.tensors) == [_CANDIDATE] else None
        if twin and same_tensor_contents(twin.of(_REFERENCE), each.of(_CANDIDATE)):
            only.pop(each.name).tensors |= each.tensors
            twin.written |= each.written
            twin.ops |= each.ops
        else:
            kept.append(each)
    return kept


def _as_inputs(
    found: list[_Outside], example: Example, settings: "Settings"
) -> tuple[Example, list[Setup]]:
    """The example with the state after its own values, and where each side keeps that state."""
    originals = dict(enumerate(example.values)) | dict(example.origins)
    inputs = {storage_id(value): i for i, value in originals.items() if is_strided(value)}
    # A table that only the candidate reads may have been computed from the rest of the state.
    has_table = any(
        _REFERENCE not in each.tensors and not (each.written or is_uniform(each.of(_CANDIDATE)))
        for each in found
    )
    homes: list[dict[int, Tensor]] = [{}, {}]
    added: list[tuple[str, Tensor]] = []
    pinned = set()
    for each in found:
        position = inputs.get(storage_id(each.of(_REFERENCE)))
        if position is None:
            position = len(example.values) + len(added)
            taken = each.name in (*example.names, *(name for name, _ in added))
            added.append((f"{each.name} ({position})" if taken else each.name, each.of(_REFERENCE)))
            if not _may_vary(each, has_table):
                pinned.add(position)
        for side, home in enumerate(homes):
            own = len(each.tensors) > 1 and side == _CANDIDATE
            home[position] = each.of(side) if own else originals.get(position, each.of(side))
    extended = example.with_state(added, settings.declarations)
    extended = replace(extended, pinned=example.pinned | (pinned - extended.domains.keys()))
    return extended if added else example, [Setup(len(example.values), home) for home in homes]


def _may_vary(outside: _Outside, has_table: bool) -> bool:
    tensor = outside.of(_REFERENCE)
    if not tensor.is_floating_point() and not (tensor.is_cpu and is_uniform(tensor)):
        return False  # it may hold lengths or offsets, which something trusts
    if outside.declared or (outside.written and _REFERENCE in outside.tensors):
        return True
    if tensor.is_cpu and (tensor.is_shared() or not tensor.untyped_storage().resizable()):
        return False  # another process may see this memory, or it may be a read-only file
    if _REFERENCE not in outside.tensors or has_table:
        return False
    # The candidate may compute what the reference looks up. But all zeros or ones hide its loss.
    return _CANDIDATE in outside.tensors or is_uniform(tensor)


def _call_twice(
    examine: Examine,
    sides: tuple[Subject, Subject],
    example: Example,
    settings: "Settings",
    evidence: "Evidence",
) -> None:
    """Hold the results of one call across a second one, which gets other values."""
    candidate = sides[_CANDIDATE]
    has_state = candidate.footprint.stores_tensors or any(side.setup.homes for side in sides)
    may_repeat = candidate.can_repeat and TrialKind.REDRAWN in settings.trials
    if not (may_repeat and (has_state or candidate.runs_python)):
        return
    values = InputGenerator(example, settings.seed).by_recipe(REDRAWN)
    second = {
        position: (example.values[position], value)
        for position, value in enumerate(values)
        if position not in example.weights and is_float(value) and not has_internal_overlap(value)
    }
    ignored = [*settings.ignore, Kind.STRIDES, Kind.ALIASING]  # single calls have shown those
    with (
        patched(sides[0], "setup", replace(sides[0].setup, second_call=second)),
        patched(sides[1], "setup", replace(sides[1].setup, second_call=second)),
    ):
        twice = examine(example, replace(settings, trials=[TrialKind.GIVEN], ignore=ignored))
    evidence.runs += [TWO_CALLS] * bool(twice.runs)
    for finding in twice.findings:
        if finding.verdict == Verdict.REFUTED and finding.counterexample:
            finding.counterexample.trial = TWO_CALLS
            evidence.findings.append(finding)


def _uncompared_state(sides: tuple[Subject, Subject], found: list[_Outside]) -> Iterator[Finding]:
    """The calls of two different stateful ops cannot be compared, so their state has to be."""
    reference, candidate = sides
    seen = {op for each in found for op in each.ops}
    if any(each.declared for each in found) or reference.footprint.stores_tensors:
        return
    if blind := sorted(map(str, candidate.stateful_ops - reference.stateful_ops - seen)):
        message = (
            f"{', '.join(blind)} is a new stateful op, and none of its state was found, so what it "
            "leaves behind was not compared; give the tensors that it writes in state="
        )
        yield Finding(Kind.NOT_CHECKED, message, Verdict.UNKNOWN)

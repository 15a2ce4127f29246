"""Refute a candidate whose Triton kernels race. In lockstep, such a kernel is often right."""

from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

from vkpass.numeric.comparing import structure
from vkpass.numeric.comparing.criteria import Criterion
from vkpass.numeric.comparing.paired_run import PairedRun
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.subjects import Subject
from vkpass.results import Finding, Label, Role

if TYPE_CHECKING:
    from vkpass.kernels.races import Race


def new_race(run: PairedRun, criterion: Criterion) -> Finding | None:
    """A race that changes a result of the candidate which no race of the reference changes."""
    from vkpass.kernels.races import find_races  # needs Triton

    def changed(first: Outcome, second: Outcome) -> list[Label]:
        if first.error or second.error:
            return [] if first.error and second.error else [Label(Role.CALL)]
        seen = (structure.observed(outcome, run.pair.example) for outcome in (first, second))
        return [label for label, fault in criterion.faults(*seen) if fault.verdict]

    def effects(subject: Subject) -> Iterator[tuple["Race", object]]:
        """A race that cannot be run stands for itself."""
        again = partial(subject.run, run.values, Conditions(run.conditions.seed))
        for race, labels in find_races(again, changed):
            yield from ((race, label) for label in labels) if labels else [(race, race.lines)]

    known = cache(lambda: {effect for _, effect in effects(run.pair.reference)})
    for race, effect in effects(run.pair.candidate):
        is_tie = race.conflict.other.writes and _writes_an_index_twice(run)
        if not is_tie and effect not in known():
            return race.finding(f"{effect} changes")
    return None


def _writes_an_index_twice(run: PairedRun) -> bool:
    """Then the reference, too, leaves open which write wins."""
    indices = (run.values[position] for position in run.expected.integers.distinct)
    return any(index.unique().numel() < index.numel() for index in indices)

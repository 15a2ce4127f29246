"""Refute a candidate whose Triton kernels race. In lockstep, such a kernel is often right."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from vkpass.numeric.comparing import structure
from vkpass.numeric.comparing.criteria import Criterion
from vkpass.numeric.comparing.paired_run import PairedRun
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.subjects import Subject
from vkpass.results import Finding, brief

if TYPE_CHECKING:
    from vkpass.kernels.races import Race


def new_race(run: PairedRun, criterion: Criterion) -> Finding | None:
    """A race that changes a result of the candidate, at lines where the reference has none."""
    from vkpass.kernels.races import find_races  # needs Triton

    def difference(first: Outcome, second: Outcome) -> str | None:
        if error := first.error or second.error:
            return None if first.error and second.error else f"it raises {brief(error)}"
        seen = (structure.observed(outcome, run.pair.example) for outcome in (first, second))
        changed = (label for label, fault in criterion.faults(*seen) if fault.verdict)
        return next((f"{label} changes" for label in changed), None)

    def races(subject: Subject) -> Iterator[tuple["Race", str | None]]:
        conditions = Conditions(run.conditions.seed)
        return find_races(partial(subject.run, run.values, conditions), difference)

    known = None
    for race, effect in races(run.pair.candidate):
        if known is None:
            known = {old.lines for old, _ in races(run.pair.reference)}
        is_tie = race.conflict.other.writes and _writes_an_index_twice(run)
        if race.lines not in known and not is_tie:
            return race.finding(effect)
    return None


def _writes_an_index_twice(run: PairedRun) -> bool:
    """Then the reference, too, leaves open which write wins."""
    indices = (run.values[position] for position in run.expected.integers.distinct)
    return any(index.unique().numel() < index.numel() for index in indices)

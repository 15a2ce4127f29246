"""Refute two programs of a launch whose order changes a result."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import TYPE_CHECKING

from vkpass import kernels
from vkpass.checks.differences import Difference, run_difference
from vkpass.checks.guarded_runs import GuardedFunction
from vkpass.checks.triton.rounding import ConfigRounding
from vkpass.kernels import KernelCall
from vkpass.numeric.comparing.criteria import BITS
from vkpass.numeric.running.guarded import GuardedRun
from vkpass.numeric.running.poison import poisoned_with
from vkpass.results import Finding, Kind, Step, Undecidable, progress

if TYPE_CHECKING:
    from vkpass.kernels.races import Conflict

Schedule = Callable[[KernelCall], None]


def find_race(checked: GuardedFunction, step: Step, base: GuardedRun, trial: str) -> Finding | None:
    """Find conflicts in one more run, and then see whether any of them matters."""
    launches = [call for call in base.launches if call.interpreted]
    if not any(math.prod(call.grid) > 1 for call in launches):
        return None
    from vkpass.kernels import races  # needs Triton

    found: dict[int, list[Conflict]] = {}

    def watched(number: int) -> Schedule:
        return lambda call: found.update({number: races.conflicts(call, launches[number])})

    _run(checked, {n: watched(n) for n, call in enumerate(launches) if math.prod(call.grid) > 1})
    step.runs.append(f"{trial}, with races looked for")
    # Atomics sum in the order of the programs, which is no fault.
    criterion = ConfigRounding(base.results) if any(map(races.has_atomics, launches)) else BITS

    def effect(number: int, schedule: Schedule) -> Difference | None:
        progress.announce("check_memory: reordering programs")
        run = _run(checked, {number: schedule})
        # A program that waits for another makes some orders impossible.
        return None if isinstance(run.error, Undecidable) else run_difference(base, run, criterion)

    for number, conflict, order, schedule in _experiments(found):
        if difference := effect(number, schedule):
            message = f"{conflict.describe(launches[number])}; {difference} if {order}"
            finding = checked.refutation(Kind.RACE, message, trial, difference)
            finding.source = conflict.writer.source
            others = (c.describe(launches[number]) for c in found[number] if c is not conflict)
            finding.detail = "\n".join(f"Also unordered: {other}" for other in others) or None
            return finding
    return None


def _experiments(
    found: Mapping[int, list["Conflict"]],
) -> Iterator[tuple[int, "Conflict", str, Schedule]]:
    from vkpass.kernels import races

    for number, conflicts in found.items():
        for conflict in conflicts:
            for order, schedule in races.schedules(conflict).items():
                yield number, conflict, order, schedule
        if conflicts:  # Other programs with the same lines may have values that matter.
            yield number, conflicts[0], "all programs run in reverse order", races.backwards


def _run(checked: GuardedFunction, schedules: Mapping[int, Schedule]) -> GuardedRun:
    """A run in which the interpreted launches with these numbers follow their schedules."""
    numbers, usual = count(), kernels.interpret
    with kernels.interpreted_by(lambda call: schedules.get(next(numbers), usual)(call)):
        return checked.run(poisoned_with(0))

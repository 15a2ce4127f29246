"""Refute two programs of a launch whose order changes a result."""

import math

from vkpass.checks.differences import run_difference
from vkpass.checks.guarded_runs import GuardedFunction
from vkpass.numeric.running.guarded import GuardedRun
from vkpass.numeric.running.poison import poisoned_with
from vkpass.results import Finding, Step


def find_race(checked: GuardedFunction, step: Step, base: GuardedRun, trial: str) -> Finding | None:
    if not any(call.interpreted and math.prod(call.grid) > 1 for call in base.launches):
        return None
    from vkpass.kernels.races import find_races  # needs Triton

    step.runs.append(f"{trial}, with races looked for")
    for race, difference in find_races(lambda: checked.run(poisoned_with(0)), run_difference):
        finding = race.finding(difference)
        if difference:
            shown = checked.refutation(finding.kind, finding.message, trial, difference)
            finding.counterexample = shown.counterexample
        return finding
    return None

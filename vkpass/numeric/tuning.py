"""Repeat a comparison under each autotune config, with fewer trials the more configs there are."""

from collections.abc import Callable, Collection
from itertools import cycle, islice

from vkpass import kernels
from vkpass.kernels import Round
from vkpass.numeric.evidence import Evidence
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.results import of_new_kinds

_ORDINARY = (TrialKind.GIVEN, TrialKind.REDRAWN)
# A config mostly sets block sizes, so its faults show at other sizes rather than at other values.
_FOR_EVERY_CONFIG = (*_ORDINARY, TrialKind.SIZES, TrialKind.FAR_SIZES)
_HARD_TRIAL_REPEATS = 2
"""The configs after the first share this many runs of each hard trial. Each gets at least one."""

_TRIAL_RUN = "after the autotuner's trial run"
_TRIAL_RUN_ADVICE = "name what the kernel updates in restore_value or reset_to_zero"


def under_each_config(
    examine: Callable[[Collection[TrialKind]], Evidence], trials: Collection[TrialKind]
) -> Evidence:
    """Call `examine` with the trials for each round of configs, until one refutes."""
    hard = [name for name in trials if name not in _FOR_EVERY_CONFIG]
    turns = cycle(hard)
    with kernels.each_config() as configs:
        rounds = configs.rounds("autotune configs")
        next(rounds)
        total = examine(trials)
        for finding in (*total.findings, *total.inherited):
            if example := finding.counterexample:
                example.trial = configs.label(example.trial)
        if total.refuted or not configs.is_tuned:
            return total
        for kind in rounds:
            chosen = {*_ORDINARY}
            if kind is Round.NEXT:
                share = max(1, _HARD_TRIAL_REPEATS * len(hard) // (configs.count - 1))
                chosen.update(_FOR_EVERY_CONFIG, islice(turns, share))
            _add(total, examine([name for name in trials if name in chosen]), configs.label(""))
            if total.refuted:
                return total
        with kernels.tuning_rehearsed():
            rehearsed = examine([name for name in trials if name in _ORDINARY])
        for finding in rehearsed.findings:
            finding.message += f"; {_TRIAL_RUN_ADVICE}"
        _add(total, rehearsed, configs.label(f", {_TRIAL_RUN}"))
    return total


def _add(total: Evidence, later: Evidence, suffix: str) -> None:
    """Add the runs of a later round, and its findings of a new kind."""
    later.report_error(total)
    total.runs += [run + suffix for run in later.runs]
    total.notes += [note for note in later.notes if note not in total.notes]
    for known, found in ((total.findings, later.findings), (total.inherited, later.inherited)):
        for finding in of_new_kinds(found, known):
            finding.message += f" ({suffix.removeprefix(', ')})" if suffix else ""
            if finding.counterexample:
                finding.counterexample.trial += suffix
            known.append(finding)

"""The first part of a search: verify the model itself, and choose where the rest will run."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vkpass.capture.calling import name_of
from vkpass.capture.invocation import Invocation
from vkpass.compat.forking import NO_AUTOGRAD_AFTER_FORK
from vkpass.judging.passes import judge_passes
from vkpass.judging.trace import captured
from vkpass.programs import placement
from vkpass.programs.failures import FATAL, fatal_symptom, is_long_enough
from vkpass.programs.job import Job
from vkpass.programs.placement import Placement, Work
from vkpass.programs.portable import NotPortable
from vkpass.programs.probing import harmless_pass
from vkpass.results import Finding, Kind, Report, Step, UsageError, Verdict, not_checked
from vkpass.results.progress import announce
from vkpass.workers import Failure, OutOfTime

_NOT_PORTABLE = "the model and the passes cannot be rebuilt in a new process ({why})"
_ONLY_ON_THE_CPU = (
    "{cause}, so the search ran on CPU copies, and the GPU was not checked; define them "
    "at the top level of a module that can be imported, or search with CPU tensors"
)
_NOT_CONTAINED = "{cause}, so the search ran in this process, with no timeout"


@dataclass
class Baseline:
    report: Report
    placement: Placement | None
    """None if no search is possible."""
    moved_to_the_cpu: bool = False


def verify_the_model(check: "ModelCheck") -> Baseline:
    job = check.job
    on_a_gpu = placement.uses_a_gpu(Invocation(job.model, check.args, check.kwargs).tensors)
    announce("verifying the model")
    try:
        if on_a_gpu or not placement.can_fork(job):
            return _in_a_spawned_worker(check, on_a_gpu)
        placement.warm_up(job.options.stage)
        forked = Placement(job, "fork")
        return check.baseline(forked, check.verified(forked))
    except OutOfTime:
        message = "the time ran out while the model itself was being verified; raise seconds"
        return Baseline(check.unverified(not_checked(message)), None)


def _in_a_spawned_worker(check: "ModelCheck", on_a_gpu: bool) -> Baseline:
    """The worker imports the user's code again, so check that its copy acts like the original."""
    here, report = Placement(check.job, "inline"), None
    try:
        spawned = Placement(check.job, "spawn")
        copy = check.verified(spawned)
        if isinstance(copy, Failure) and copy.kind in FATAL:
            return check.baseline(spawned, copy)
        if isinstance(copy, Failure):
            raise NotPortable(copy.message)
        report = check.verified(here)
        if isinstance(report, Report) and _rewrites(report) != _rewrites(copy):
            raise NotPortable("the passes act differently there")
        return check.baseline(spawned, report)
    except NotPortable as error:
        cause = _NOT_PORTABLE.format(why=error)
    baseline = check.baseline(Placement.for_the_cpu(check.job), report or check.verified(here))
    if on_a_gpu:
        message = _ONLY_ON_THE_CPU.format(cause=cause)
        baseline.report.findings.append(not_checked(message))
    else:
        baseline.report.notes.append(_NOT_CONTAINED.format(cause=cause))
    return replace(baseline, moved_to_the_cpu=on_a_gpu)


def _rewrites(report: Report) -> list[Any]:
    return [(step.name, step.verdict, step.diff and step.diff.delta) for step in report.steps]


@dataclass
class ModelCheck:
    """The user's own call of `verify`, to be run in a worker."""

    job: Job
    args: Sequence[Any]
    kwargs: Mapping[str, Any] | None
    expect: Any
    allow_unchanged: Any
    timeout: float
    until: float

    def verified(self, where: Placement) -> Report | Failure:
        def work(*_: Any) -> Any:
            try:
                return self._verify(self.job.passes, self.allow_unchanged).to_dict()
            except UsageError as error:
                return str(error)

        outcome = self._attempt(where, work)
        if isinstance(outcome, str) and where.start == "spawn":  # only the copy may be at fault
            return Failure(Kind.INTERNAL, outcome)
        if isinstance(outcome, str) and NO_AUTOGRAD_AFTER_FORK in outcome and where.start == "fork":
            # The model calls autograd itself. Its programs do not, so they can still be forked.
            return self.verified(Placement(self.job, "inline"))
        if isinstance(outcome, str):
            raise UsageError(outcome)
        return outcome if isinstance(outcome, Failure) else Report.from_dict(outcome)

    def baseline(self, where: Placement, outcome: Report | Failure) -> Baseline:
        if isinstance(outcome, Report):
            return Baseline(outcome, where)
        if outcome.kind == Kind.INTERNAL:
            return Baseline(self.unverified(outcome.finding()), where)
        if self._passes_caused(where, outcome):
            report, name = self.unverified(), fatal_symptom(self.job, outcome).step
            report.steps.append(Step(name, Verdict.CRASHED, [outcome.finding()]))
            return Baseline(report, where)
        finding = outcome.finding()
        if outcome.kind == Kind.HANG:
            message = f"verifying the model {outcome.message}; raise timeout, or use a smaller one"
            finding = Finding(Kind.NOT_CHECKED, message, Verdict.UNKNOWN, detail=finding.detail)
        return Baseline(self.unverified(finding), None)

    def unverified(self, *findings: Finding) -> Report:
        name, options = name_of(self.job.model), self.job.options
        return Report("", name, findings=[*findings], options=options.shown(), seed=options.seed)

    def _verify(self, passes: Any, allow_unchanged: Any) -> Report:
        judge = partial(judge_passes, self.job.model, self.args, passes, self.job.options)
        return judge(kwargs=self.kwargs, expect=self.expect, allow_unchanged=allow_unchanged)

    def _passes_caused(self, where: Placement, failure: Failure) -> bool:
        """Compare with a harmless pass. Judging can be slow, so a hang must show without it."""
        job = self.job

        def seconds_with(passes: Any) -> Work:
            def work(*_: Any) -> float:
                started = time.monotonic()
                if failure.kind == Kind.HANG:
                    with captured(job.model, self.args, passes, job.options, kwargs=self.kwargs):
                        pass
                else:
                    self._verify(passes, allow_unchanged=True)
                return time.monotonic() - started

            return work

        control = self._attempt(where, seconds_with([harmless_pass]))
        if isinstance(control, Failure) or failure.kind != Kind.HANG:
            return not isinstance(control, Failure)
        return is_long_enough(self.timeout, control, job) and isinstance(
            self._attempt(where, seconds_with(job.passes)), Failure
        )

    def _attempt(self, where: Placement, work: Work) -> Any:
        return where.once(work, timeout=self.timeout, until=self.until, muted=False)

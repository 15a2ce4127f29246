"""`fuzz`: search the programs near a model for one that a pass gets wrong."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vkpass.capture.calling import resolve_passes
from vkpass.differ import Count
from vkpass.fuzzing.baseline import ModelCheck, verify_the_model
from vkpass.fuzzing.search import GRACE, Limits, Results, Search
from vkpass.ops.declarations import Domain, InputName, State
from vkpass.ops.ordering import NotSent, silence
from vkpass.options import Options
from vkpass.programs.failures import attach
from vkpass.programs.folder import checked_folder
from vkpass.programs.job import Job
from vkpass.programs.origins import programs_of
from vkpass.programs.placement import on_the_cpu
from vkpass.programs.pool import DEFAULT_TIMEOUT, ProgramPool
from vkpass.results import Report, Step, UsageError, Verdict, not_checked, progress
from vkpass.results.progress import INTERRUPTION

DEFAULT_PROGRAMS = 300
_LARGEST_MODEL = 1 << 25
_ENOUGH = 20
"""A search that compares fewer nearby programs is `unknown`. So is one that compares this many
and sees a pass fire on none of them."""


class _Default(int):
    """Marks the default of `programs`, which does not apply if `seconds` is given."""


@silence()
@progress.shown()
def fuzz(
    model: Any,
    args: Sequence[Any],
    passes: Any,
    *,
    programs: int | None = _Default(DEFAULT_PROGRAMS),
    seconds: float | None = None,
    jobs: int = 1,
    timeout: float = DEFAULT_TIMEOUT,
    keep_going: bool = False,
    reproducers: str | os.PathLike[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    stage: str | None = None,
    dynamic: bool = False,
    backward: bool | None = None,
    exact: bool = False,
    expect: Iterable[Count] = (),
    allow_unchanged: bool | Iterable[str] = False,
    seed: int = 0,
    donated: Iterable[InputName] = (),
    domains: Mapping[InputName, Domain] | None = None,
    stateful: Iterable[Any] = (),
    state: State = (),
    references: Mapping[Any, Callable[..., Any]] | None = None,
    waive: Mapping[str, str] | Iterable[str] | None = None,
) -> Report:
    """Verify the passes on the model, then on programs near it, and shrink what they get wrong.

    It stops after `programs` valid programs, after `seconds`, or at the first miscompile unless
    `keep_going`. The options from `kwargs` on are those of `verify`. See docs/how-to/fuzz.md.
    """
    limits = _checked_limits(programs, seconds, jobs, timeout, keep_going)
    folder, members = checked_folder(reproducers), resolve_passes(passes)
    options = Options.checked(
        args,
        kwargs,
        model=model,
        passes=members,
        stage=stage,
        dynamic=dynamic,
        backward=backward,
        exact=exact,
        seed=seed,
        donated=donated,
        domains=domains,
        stateful=stateful,
        state=state,
        references=references,
        waive=waive,
    )
    if not options.stage.traces:
        raise UsageError(
            f"fuzz searches traced programs, so it cannot run at the stage {options.stage}; use "
            'verify there, or give stage="aten" if the pass also works on a trace'
        )
    job = Job(model, members, options)
    check = ModelCheck(job, args, kwargs, expect, allow_unchanged, timeout, limits.deadline + GRACE)
    baseline = verify_the_model(check)
    report, placement, results = baseline.report, baseline.placement, Results()
    report.check = "fuzz"
    try:
        originals = programs_of(job, args, kwargs, largest=_LARGEST_MODEL) if placement else []
        if baseline.moved_to_the_cpu:
            originals = list(map(on_the_cpu, originals))
        if placement and originals:
            with ProgramPool(placement, originals[0], jobs=jobs, timeout=timeout) as pool:
                Search(job, pool, limits, results).run(originals)
    except NotSent as reason:
        report.findings.append(not_checked(f"no program was searched, as {reason}"))
        return report
    except KeyboardInterrupt:
        message = f"the search was interrupted after {results.figures['valid']} programs"
        report.findings.append(not_checked(message))
        report.options.update(INTERRUPTION)
    _add_results(report, results, job, folder)
    _check_enough_was_compared(report, results, limits)
    return report


def _checked_limits(
    programs: Any, seconds: Any, jobs: Any, timeout: Any, keep_going: bool
) -> Limits:
    if isinstance(programs, _Default):
        programs = int(programs) if seconds is None else None
    elif programs is None and seconds is None:
        raise UsageError("a search needs a budget: give programs or seconds")
    for name, count in (("programs", 1 if programs is None else programs), ("jobs", jobs)):
        if type(count) is not int or count < 1:
            raise UsageError(f"{name} should be a positive integer, not {count!r}")
    for name, span in (("seconds", 1 if seconds is None else seconds), ("timeout", timeout)):
        if type(span) not in (int, float) or not span > 0:
            raise UsageError(f"{name} should be a positive number, not {span!r}")
    return Limits(programs, time.monotonic() + (seconds or math.inf), keep_going)


def _check_enough_was_compared(report: Report, results: Results, limits: Limits) -> None:
    reached = limits.programs is not None and results.figures["valid"] >= limits.programs
    if report.ok and not reached and results.nearby < _ENOUGH:
        timed_out = time.monotonic() >= limits.deadline
        cause = "raise seconds" if timed_out else "too few valid programs lie near this model"
        message = f"the search compared only {results.nearby} nearby programs; {cause}"
        report.findings.append(not_checked(message))


def _add_results(report: Report, results: Results, job: Job, folder: Path | None) -> None:
    fired_on_the_model = {step.name for step in report.steps if step.verdict != Verdict.UNCHANGED}
    for found in results.failing.values():
        step, finding = found.as_step()
        step.graph, step.findings = "a nearby program", [finding]
        step.verdict = found.symptom.verdict
        if found.program.changes:
            step.notes.append(f"found where {'; '.join(found.program.changes)}")
        else:
            step.graph = "the model, shrunk"
        finding.reproduce = "verify(program, ...), with the program above"
        step.notes += attach(finding, found, job, folder)
        report.steps.append(step)
    failed = {symptom.step for symptom in results.failing}
    for name, runs in results.judged.items():
        if name not in failed:
            report.steps.append(Step(name, Verdict.TESTED, graph="nearby programs", runs=runs))
    judged = results.judged_nearby if results.nearby >= _ENOUGH else results.judged
    searched = {part for name in (*judged, *failed) for part in (name, *name.split(": "))}
    for name in report.must_fire:
        if name in fired_on_the_model and name not in searched and not results.failing:
            message = f"{name} fired on the model, but was judged on no program near it"
            report.findings.append(not_checked(message))
    report.findings += results.findings.values()
    report.notes += dict.fromkeys(results.notes)
    report.figures = dict(results.figures)

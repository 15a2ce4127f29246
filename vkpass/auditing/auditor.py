"""`audit`: give each pattern of a pass a verdict, with no model."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from vkpass.auditing.baseline import Baseline
from vkpass.auditing.catalogue import selected
from vkpass.auditing.examining import Outcome, Plan
from vkpass.auditing.running import COLLECTIONS, Work, outcomes
from vkpass.capture.calling import resolve_passes
from vkpass.ops.declarations import State
from vkpass.options import Options
from vkpass.programs.folder import checked_folder
from vkpass.programs.job import Job
from vkpass.results import Report, Step, UsageError, Verdict, not_checked
from vkpass.results.progress import INTERRUPTION, announce
from vkpass.workers import OutOfTime

DEFAULT_TIMEOUT = 300.0


def audit(
    passes: Any,
    *,
    only: str | Iterable[str] = (),
    programs: int | None = None,
    seconds: float | None = None,
    jobs: int = 1,
    timeout: float = DEFAULT_TIMEOUT,
    device: str | torch.device = "cpu",
    reproducers: str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    update: bool = False,
    dynamic: bool = False,
    exact: bool = False,
    require_proof: bool = False,
    seed: int = 0,
    stateful: Iterable[Any] = (),
    state: State = (),
    references: Mapping[Any, Callable[..., Any]] | None = None,
    waive: Mapping[str, str] | Iterable[str] | None = None,
) -> Report:
    """Make programs on which each pattern of the passes fires, and judge them.

    `passes` are `PatternMatcherPass` objects, passes that hold some, "inductor" or "vllm". The
    options from `dynamic` on are those of `verify`. See docs/how-to/audit.md.
    """
    texts = _checked_texts(only)
    _check_limits(programs, seconds, jobs, timeout)
    until, known = time.monotonic() + (seconds or math.inf), _baseline(baseline, update)
    declared: Any = {"stateful": stateful, "state": state, "references": references, "waive": waive}
    options = Options.checked(
        dynamic=dynamic, exact=exact, require_proof=require_proof, seed=seed, **declared
    )
    collection = passes if isinstance(passes, str) and passes in COLLECTIONS else None
    job = Job(collection, [] if collection else resolve_passes(passes), options)
    work = Work(Plan(options, _checked_device(device), programs, checked_folder(reproducers)))
    shown = {name: value for name, value in options.shown().items() if name != "stage"}
    report = Report("audit", collection or job.name, options=shown, seed=seed)
    report.declarations = options.declarations.lines()
    announce("collecting the patterns")
    with work.collected(job) as everything:
        chosen, done = selected(list(everything.values()), texts), {}
        stopped = "the time ran out before this pattern was judged; raise seconds"
        try:
            for outcome in outcomes(job, work, chosen, jobs=jobs, timeout=timeout, until=until):
                done[outcome.step.name] = outcome
        except OutOfTime:
            pass
        except KeyboardInterrupt:
            stopped = "the audit was interrupted before this pattern was judged"
            report.options.update(INTERRUPTION)
    unfinished = [pattern.name for pattern in chosen if pattern.name not in done]
    for name in (pattern.name for pattern in chosen):
        outcome = done.get(name) or Outcome(Step(name, Verdict.UNKNOWN, [not_checked(stopped)]))
        report.steps.append(outcome.step)
    report.figures = {
        "patterns": len(chosen),
        "fired": sum(outcome.fired for outcome in done.values()),
        "programs": sum(outcome.programs for outcome in done.values()),
    }
    if known and baseline is not None:
        if update:
            known.update(Path(baseline), [outcome.step for outcome in done.values()], everything)
            report.notes.append(f"wrote {len(done)} patterns to {baseline}")
            if not unfinished and not report.ok:
                report.known_failure = "the baseline now holds these verdicts"
        else:
            known.compare(report, unfinished, everything)
    return report


def _checked_texts(only: Any) -> list[str]:
    texts = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    for text in texts:
        if not isinstance(text, str) or not text:
            raise UsageError(f"only takes parts of the names of patterns, not {text!r}")
    return texts


def _check_limits(programs: Any, seconds: Any, jobs: Any, timeout: Any) -> None:
    if programs is not None and (type(programs) is not int or programs < 0):
        raise UsageError(f"programs should be a whole number, not {programs!r}")
    if type(jobs) is not int or jobs < 1:
        raise UsageError(f"jobs should be a positive integer, not {jobs!r}")
    for name, span in (("seconds", 1 if seconds is None else seconds), ("timeout", timeout)):
        if type(span) not in (int, float) or not span > 0:
            raise UsageError(f"{name} should be a positive number, not {span!r}")


def _checked_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError):
        raise UsageError(f"torch cannot make a tensor on the device {device!r}") from None


def _baseline(path: Any, update: bool) -> Baseline | None:
    if path is None:
        if update:
            raise UsageError("update needs a baseline file to write")
        return None
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"baseline should be the path of a file, not {path!r}")
    if Path(path).exists():
        return Baseline.read(Path(path))
    if not update:  # a mistyped path must not switch the comparison off
        raise UsageError(f"no such baseline: {path}; update writes it")
    if not os.access(Path(path).parent, os.W_OK):
        raise UsageError(f"cannot write {path}: {Path(path).parent} is no writable folder")
    return Baseline({})

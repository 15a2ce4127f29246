"""Examine patterns in worker processes, so that one which hangs or dies fails alone."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pkgutil import resolve_name
from typing import Any

from vkpass import kernels
from vkpass.auditing.building import build_programs
from vkpass.auditing.catalogue import Pattern, inductors_patterns, patterns_in
from vkpass.auditing.examining import Outcome, Plan, examine
from vkpass.capture.calling import resolve_passes
from vkpass.compat import pattern_trees
from vkpass.programs.job import Job
from vkpass.programs.placement import Placement, quiet, received, warm_up
from vkpass.programs.portable import NotPortable
from vkpass.results import Kind, Step, Verdict, not_checked
from vkpass.results.progress import announce
from vkpass.results.serial import from_plain, to_plain
from vkpass.workers import Failure, fork_is_safe

COLLECTIONS = "inductor", "vllm"

_VLLMS_PASSES = "vkpass.integrations.vllm.pattern_passes:pattern_passes"
_WORKERS_LIFE = ExitStack()
_SHARES = 3
"""Most patterns need little time, so each may take this many even shares of what is left."""
_PROGRAMS_TO_BLAME = 12


class _Extent(Enum):
    BUILD_WITHOUT_PATTERN = auto()
    BUILD = auto()
    JUDGE = auto()


@dataclass(frozen=True)
class _Task:
    name: str
    seconds: float = math.inf
    extent: _Extent = _Extent.JUDGE


@dataclass
class Work:
    """What a worker does. The job's model is the name of a collection, or None."""

    plan: Plan
    _patterns: dict[str, Pattern] = field(default_factory=dict)

    @contextmanager
    def collected(self, job: Job) -> Iterator[dict[str, Pattern]]:
        """The patterns by name. They can be examined inside the block."""
        with ExitStack() as stack:
            with quiet():
                if job.model == "inductor":
                    found = inductors_patterns(self.plan.device)
                elif job.model == "vllm":
                    with pattern_trees.examples_kept():
                        passes = stack.enter_context(resolve_name(_VLLMS_PASSES)())
                    found = patterns_in(resolve_passes(passes))
                else:
                    found = patterns_in(job.passes)
            self._patterns = {pattern.name: pattern for pattern in found}
            yield self._patterns

    def __call__(self, job: Job, task: _Task) -> dict[str, Any] | None:
        if not self._patterns:  # a forked worker inherits them, and a spawned one does not
            _WORKERS_LIFE.enter_context(self.collected(job))
        pattern = self._patterns[task.name]
        plan = replace(self.plan, options=job.options, is_collection=job.model is not None)
        if task.extent is _Extent.JUDGE:
            return to_plain(examine(pattern, plan, time.monotonic() + task.seconds))
        off = [pattern.entry] if task.extent is _Extent.BUILD_WITHOUT_PATTERN else []
        with quiet(), kernels.cpu_triton(), pattern_trees.switched_off(off):
            build_programs(pattern, plan.options, plan.device, _PROGRAMS_TO_BLAME, math.inf)
        return None


def outcomes(
    job: Job, work: Work, chosen: Sequence[Pattern], *, jobs: int, timeout: float, until: float
) -> Iterator[Outcome]:
    """Yield each outcome as it is known. Raises `OutOfTime` at `until`."""

    def tasks() -> Iterator[_Task]:
        for done, pattern in enumerate(chosen):
            share = (until - time.monotonic()) * min(0.5, _SHARES * jobs / (len(chosen) - done))
            yield _Task(pattern.name, min(share, timeout / 3))

    failures: list[tuple[str, Failure]] = []
    with _pool(job, work, chosen, jobs, timeout) as pool:
        announce(chosen[0].name, 0, len(chosen))
        for done, completion in enumerate(pool.run(tasks(), until=until), start=1):
            announce(completion.task.name, done, len(chosen))
            if isinstance(result := received(completion.result), Failure):
                failures.append((completion.task.name, result))
            else:
                yield from_plain(Outcome, result, "outcome")

        def fails(name: str, extent: _Extent) -> bool:
            [completion] = pool.run([_Task(name, extent=extent)], until=until)
            return isinstance(received(completion.result), Failure)

        for name, failure in failures:
            announce(f"finding out why {name} failed", len(chosen), len(chosen))
            yield _blamed(name, failure, fails)


def _blamed(name: str, failure: Failure, fails: Callable[[str, _Extent], bool]) -> Outcome:
    """Guessed arguments can kill a worker too, and a real compile can be slow."""
    finding = failure.finding()
    if failure.kind == Kind.INTERNAL:
        finding.message = f"a fault inside vkpass left this unjudged: {failure.message}"
    elif fails(name, _Extent.BUILD_WITHOUT_PATTERN):
        why = f"the pattern could not be made to fire: on a guess, {failure.message}"
        finding = replace(not_checked(why), detail=finding.detail)
    elif failure.kind == Kind.HANG and not fails(name, _Extent.BUILD):
        why = f"judging its programs {failure.message}; raise timeout"
        finding = replace(not_checked(why), detail=finding.detail)
    return Outcome(Step(name, finding.verdict or Verdict.UNKNOWN, [finding]))


def _pool(job: Job, work: Work, chosen: Sequence[Pattern], jobs: int, timeout: float) -> Any:
    """A forked worker cannot use a GPU, and in some builds it cannot trace a backward graph."""
    searches = (pattern_trees.search_function(pattern.entry) for pattern in chosen)
    needs_autograd = any(search and search.is_joint for search in searches)
    if work.plan.device.type == "cpu" and (not needs_autograd or fork_is_safe()):
        warm_up(job.options.stage)
        return Placement.for_the_cpu(job).pool(work, timeout=timeout, jobs=jobs)
    with suppress(NotPortable):
        return Placement(job, "spawn").pool(Work(work.plan), timeout=timeout, jobs=jobs)
    return Placement(job, "inline").pool(work, timeout=timeout)

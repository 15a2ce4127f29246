"""Probes and confirms programs in worker processes."""

import math
import pickle
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from vkpass.programs.job import Job
from vkpass.programs.placement import Placement, quiet, received
from vkpass.programs.probing import Confirmation, Probe, ProbePlan, StateLeakCheck, confirm, probe
from vkpass.programs.program import Program
from vkpass.programs.transport import pack
from vkpass.results import Kind
from vkpass.workers import Failure

DEFAULT_TIMEOUT = 60.0

_SHORTEST_TIMEOUT = 2.0

Request = tuple[Program, ProbePlan]


class _StateLeaked(Failure):
    """An earlier program changed the state of an op in this worker."""


class ProgramPool:
    """Each method raises `OutOfTime` once `time.monotonic()` passes its `until`."""

    def __init__(
        self, placement: Placement, original: Program, *, jobs: int, timeout: float
    ) -> None:
        self._placement, self._timeout = placement, timeout
        self._pool = placement.pool(
            partial(_probe, StateLeakCheck(original)), jobs=jobs, timeout=timeout
        )
        self.slowest = 0.0
        """The most seconds that a probe has taken."""

    def __enter__(self) -> "ProgramPool":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.__exit__()

    @property
    def timeout(self) -> float:
        return self._pool.timeout

    def probes(
        self, requests: Iterable[Request], until: float = math.inf
    ) -> Iterator[Probe | Failure]:
        """Yield the results in the order of `requests`, however many workers there are."""
        tasks = (pack((replace(program, values={}), plan)) for program, plan in requests)
        early, due = {}, 0
        for completion in self._pool.run(tasks, until=until):
            result = received(completion.result)
            if isinstance(result, _StateLeaked):  # the pool has replaced that worker
                program, plan = pickle.loads(completion.task)
                result = self.probe(program, plan, until)
            if isinstance(result, Probe):
                self.slowest = max(self.slowest, result.seconds)
            early[completion.index] = result
            while due in early:
                yield early.pop(due)
                due += 1

    def probe(self, program: Program, plan: ProbePlan, until: float = math.inf) -> Probe | Failure:
        [result] = self.probes([(program, plan)], until)
        return result

    def probe_alone(self, program: Program, plan: ProbePlan, until: float) -> Probe | Failure:
        """Probe in a new process, where no other program has left any state."""
        task = pack((replace(program, values={}), plan))
        return self._placement.once(
            lambda job, _: _probe(StateLeakCheck(None), job, task),
            timeout=self._timeout,
            until=until,
        )

    def confirm(self, program: Program, until: float = math.inf) -> Confirmation | Failure | None:
        """Run `verify` in a new process, as the user's own test would."""

        def work(job: Job, _: None) -> Confirmation | None:
            with quiet():
                return confirm(job, program)

        return self._placement.once(work, timeout=self._timeout, until=until)

    def expect_hangs(self) -> None:
        """Shorten the timeout, since more hangs are likely once one is known."""
        self._pool.timeout = min(self._timeout, max(_SHORTEST_TIMEOUT, 4 * self.slowest))


def _probe(leak_check: StateLeakCheck, job: Job, task: bytes) -> Probe | Failure:
    started = time.monotonic()
    with quiet():
        if not leak_check.is_clean(job):
            return _StateLeaked(Kind.INTERNAL, "an earlier program changed the state of an op")
        result = probe(job, *pickle.loads(task))
    return replace(result, seconds=time.monotonic() - started)

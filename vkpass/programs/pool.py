"""Probes and confirms programs in worker processes."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from vkpass.programs.job import Job
from vkpass.programs.placement import Placement, quiet, received
from vkpass.programs.probing import Confirmation, Method, Probe, StateLeakCheck, confirm, probe
from vkpass.programs.program import Program
from vkpass.programs.transport import pack, unpack
from vkpass.results import Kind
from vkpass.workers import Failure

DEFAULT_TIMEOUT = 60.0

_TAINTED = Failure(Kind.INTERNAL, "an earlier program changed the state of an op")
_SHORTEST_TIMEOUT = 2.0
_IN_FULL = Method()

Request = tuple[Program, Method]


class ProgramPool:
    """A method that is given `until`, a `time.monotonic`, raises `OutOfTime` once that passes."""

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
        """In the order of `requests`, however many workers there are."""
        tasks = (pack((replace(program, values={}), method)) for program, method in requests)
        early, due = {}, 0
        for outcome in self._pool.run(tasks, until=until):
            result = received(outcome.result)
            if result == _TAINTED:  # the pool has replaced that worker
                program, method = unpack(outcome.task)
                result = self.probe(program, method, until)
            if isinstance(result, Probe):
                self.slowest = max(self.slowest, result.seconds)
            early[outcome.index] = result
            while due in early:
                yield early.pop(due)
                due += 1

    def probe(
        self, program: Program, method: Method = _IN_FULL, until: float = math.inf
    ) -> Probe | Failure:
        [result] = self.probes([(program, method)], until)
        return result

    def probe_alone(self, program: Program, method: Method, until: float) -> Probe | Failure:
        """In a process where no other program has run."""
        task = pack((replace(program, values={}), method))
        return self._placement.once(
            lambda job, _: _probe(StateLeakCheck(None), job, task),
            timeout=self._timeout,
            until=until,
        )

    def confirm(self, program: Program, until: float = math.inf) -> Confirmation | Failure | None:
        """In a process where no other program has run, as none has in the user's test."""

        def work(job: Job, _: None) -> Confirmation | None:
            with quiet():
                return confirm(job, program)

        return self._placement.once(work, timeout=self._timeout, until=until)

    def expect_hangs(self) -> None:
        """One hang is known, so stop waiting the whole timeout for each further one."""
        self._pool.timeout = min(self._timeout, max(_SHORTEST_TIMEOUT, 4 * self.slowest))


def _probe(canary: StateLeakCheck, job: Job, task: bytes) -> Probe | Failure:
    started = time.monotonic()
    with quiet():
        if not canary.is_well(job):
            return _TAINTED
        result = probe(job, *unpack(task))
    return replace(result, seconds=time.monotonic() - started)

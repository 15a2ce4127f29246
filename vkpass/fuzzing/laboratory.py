"""Runs the work on programs in worker processes, where a hang or a segfault loses nothing."""

import gc
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from vkpass.checks.verify import verify
from vkpass.checks.workers import Failure, Pool, Start, fork_is_safe
from vkpass.fuzzing.job import Job
from vkpass.fuzzing.probing import (
    Canary,
    Confirmation,
    Method,
    Probe,
    add_dead_node,
    confirm,
    probe,
)
from vkpass.fuzzing.program import Program
from vkpass.fuzzing.transport import pack, unpack
from vkpass.results import Kind, progress

DEFAULT_TIMEOUT = 60.0

_TAINTED = "an earlier program changed the state of an op"
_SHORTEST_TIMEOUT = 2.0
_ALLOCATIONS_PER_COLLECTION = 5000  # with fewer, the objects of a program are walked many times
_IN_FULL = Method()

Request = tuple[Program, Method]


def start_method(job: Job, tensors: Iterable[torch.Tensor]) -> Start:
    """A forked process can use no GPU, and perhaps no autograd."""
    simple = all(tensor.is_cpu or tensor.is_meta for tensor in tensors) and not job.backward
    can_fork = (simple and sys.platform == "linux") or fork_is_safe()
    return "fork" if can_fork else "inline"


@cache
def warm_up(stage: str) -> None:
    """torch loads much on first use. Once here is cheaper than once in each worker."""
    with _quiet():
        verify(lambda x: x.sin(), [torch.ones(2, device="cpu")], [add_dead_node], stage=stage)


@contextmanager
def _quiet() -> Iterator[None]:
    """Many programs are wrong on purpose, and torch logs and warns about each."""
    with ExitStack() as stack, warnings.catch_warnings(), progress.listening(None):
        if (level := logging.root.manager.disable) < logging.CRITICAL:
            logging.disable(logging.CRITICAL)
            stack.callback(logging.disable, level)
        warnings.simplefilter("ignore")
        yield


def _prepare_worker() -> None:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # What a pass or a kernel prints would come once for each run of each program.
    logging.disable(logging.CRITICAL)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def in_fresh_process(
    work: Callable[[], Any], start: Start, timeout: float, *, muted: bool = False
) -> Any:
    """The result of `work`, or a `Failure`. Whatever state it changes is gone afterwards."""

    def packed(_: None) -> Any:
        return work() if start == "inline" else pack(work())

    with Pool(
        packed, timeout=timeout, start=start, warm_up=_prepare_worker if muted else None
    ) as pool:
        [outcome] = pool.run([None])
    return unpack(outcome.result) if isinstance(outcome.result, bytes) else outcome.result


class Laboratory:
    def __init__(self, job: Job, original: Program, *, jobs: int, timeout: float) -> None:
        self._job, self._canary = job, Canary(job, original)
        self._start = start_method(job, original.tensors)
        self._pool = Pool(
            self._work, jobs=jobs, timeout=timeout, start=self._start, warm_up=_prepare_worker
        )
        self._timeout, self._slowest = timeout, 0.0

    def __enter__(self) -> "Laboratory":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.__exit__()

    def probes(self, requests: Iterable[Request]) -> Iterator[Probe | Failure]:
        """In the order of `requests`, however many workers there are."""
        tasks = (pack((replace(program, values={}), method)) for program, method in requests)
        early, due = {}, 0
        for outcome in self._pool.run(tasks):
            early[outcome.index] = self._received(outcome.task, outcome.result)
            while due in early:
                yield early.pop(due)
                due += 1

    def probe(self, program: Program, method: Method = _IN_FULL) -> Probe | Failure:
        return self._attempt(pack((replace(program, values={}), method)))

    def confirm(self, program: Program) -> Confirmation | Failure | None:
        """In a process where no other program has run, as neither has in the user's test."""

        def work() -> Confirmation | None:
            with _quiet():
                return confirm(self._job, program)

        return in_fresh_process(work, self._start, self._timeout, muted=True)

    def expect_hangs(self) -> None:
        """One hang is known, so stop waiting the whole timeout for each further one."""
        self._pool.timeout = min(self._timeout, max(_SHORTEST_TIMEOUT, 4 * self._slowest))

    def _attempt(self, task: bytes) -> Probe | Failure:
        [outcome] = self._pool.run([task])
        return self._received(task, outcome.result)

    def _received(self, task: bytes, result: Any) -> Probe | Failure:
        if isinstance(result, Failure):  # the pool has replaced that worker
            return self._attempt(task) if result.message == _TAINTED else result
        seconds, answer = unpack(result)
        self._slowest = max(self._slowest, seconds)
        return answer

    def _work(self, task: bytes) -> bytes | Failure:
        started = time.monotonic()
        with _quiet():
            if not self._canary.is_well():
                return Failure(Kind.INTERNAL, _TAINTED)
            answer = probe(self._job, *unpack(task))
        return pack((time.monotonic() - started, answer))

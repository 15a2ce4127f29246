"""Choose the process that runs a search, so that a hang, a segfault or a GPU fault is contained.

A forked worker is cheap and inherits everything, but it cannot use a GPU, and in some builds it
cannot use autograd. Such work goes to a spawned worker, which is sent a copy of the job.
"""

import gc
import logging
import math
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from vkpass.capture.stage import Stage
from vkpass.compat.forking import gpu_is_broken
from vkpass.judging.passes import judge_passes
from vkpass.options import Options
from vkpass.programs.job import Job
from vkpass.programs.portable import NotPortable, Portable
from vkpass.programs.probing import harmless_pass
from vkpass.programs.program import Program, map_leaves
from vkpass.programs.transport import pack
from vkpass.results import Kind, brief, progress
from vkpass.workers import Failure, Pool, Start, fork_is_safe

_ALLOCATIONS_PER_COLLECTION = 5000  # the default makes the collector walk each program often

Work = Callable[[Job, Any], Any]


def uses_a_gpu(tensors: Iterable[torch.Tensor]) -> bool:
    return not all(tensor.is_cpu or tensor.is_meta for tensor in tensors)


def can_fork(job: Job) -> bool:
    """True if a forked worker can run the job on CPU tensors."""
    return (sys.platform == "linux" and not job.options.backward) or fork_is_safe()


def on_the_cpu(program: Program) -> Program:
    return moved(program, torch.device("cpu"))


def moved(program: Program, device: torch.device) -> Program:
    """The copied inputs keep their strides and shared storage."""

    def there(value: Any) -> Any:
        is_device = isinstance(value, torch.device) or str(value).partition(":")[0] == "cuda"
        return device if is_device else value

    calls = [
        replace(call, args=map_leaves(call.args, there), kwargs=map_leaves(call.kwargs, there))
        for call in program.calls
    ]
    inputs = pickle.loads(pack(program.inputs, device=str(device)))
    return replace(program, inputs=inputs, calls=tuple(calls), values={})


class Placement:
    """Makes workers for one job. With "spawn", raises `NotPortable` if the job cannot be sent."""

    def __init__(self, job: Job, start: Start) -> None:
        self.job, self.start = job, start
        self._copy = _portable(job, job) if start == "spawn" else None

    @classmethod
    def for_the_cpu(cls, job: Job) -> "Placement":
        """Fork if possible. Otherwise run in this process, where nothing is contained."""
        return cls(job, "fork" if can_fork(job) else "inline")

    def pool(self, work: Work, *, timeout: float, jobs: int = 1, muted: bool = True) -> Any:
        """Make a pool that calls `work(job, task)`. Decode each result with `received`."""
        options: dict[str, Any] = {"jobs": jobs, "timeout": timeout, "start": self.start}
        if self._copy:
            spawned = _Spawned(self._copy, _portable(work, self.job), muted)
            return Pool(spawned, warm_up=spawned.prepare, **options)
        if self.start == "inline":
            return Pool(partial(work, self.job), **options)
        return Pool(partial(_packed, work, self.job), warm_up=_mute if muted else None, **options)

    def once(
        self, work: Work, *, timeout: float, until: float = math.inf, muted: bool = True
    ) -> Any:
        """Run `work` in a worker of its own, and return its result or a `Failure`."""
        with self.pool(work, timeout=timeout, muted=muted) as pool:
            [outcome] = pool.run([None], until=until)
        return received(outcome.result)


def places_to_shrink(
    job: Job, program: Program, *, may_spawn: bool
) -> Iterator[tuple[Placement, Program]]:
    """Yield placements, best first. None uses the GPU from the user's own process."""
    if uses_a_gpu(program.tensors):
        if may_spawn:
            with suppress(NotPortable):
                yield Placement(job, "spawn"), program
        program = on_the_cpu(program)
    yield Placement.for_the_cpu(job), program


def _portable(value: Any, job: Job) -> Portable:
    return Portable(value, job.modules(), job.options.declarations.state.values())


def received(result: Any) -> Any:
    return pickle.loads(result) if isinstance(result, bytes) else result


def _packed(work: Work, job: Job, task: Any) -> bytes | Failure:
    try:
        result = work(job, task)
    except Exception:
        if not gpu_is_broken():
            raise
        result = None
    if gpu_is_broken():  # no result can be trusted after a GPU fault
        return Failure(Kind.PROCESS_DIED, "a kernel faulted, and left the GPU unusable")
    return result if isinstance(result, Failure) else pack(result)


class _Spawned:
    def __init__(self, job: Portable, work: Portable, muted: bool) -> None:
        self._copies, self._muted = (job, work), muted
        self._loaded: tuple[Job, Work] | Failure

    def prepare(self) -> None:
        if self._muted:
            _mute()
        try:
            self._loaded = self._copies[0].load(), self._copies[1].load()
            warm_up(self._loaded[0].options.stage)
        except (Exception, SystemExit) as error:
            self._loaded = Failure(Kind.INTERNAL, brief(error))

    def __call__(self, task: Any) -> bytes | Failure:
        if isinstance(self._loaded, Failure):
            return self._loaded
        job, work = self._loaded
        return _packed(work, job, task)


@cache
def warm_up(stage: Stage) -> None:
    """Trigger torch's lazy imports, so that forked workers share them and no timeout pays."""
    with quiet():
        args = [torch.ones(2, device="cpu")]
        judge_passes(lambda x: x.sin(), args, [harmless_pass], Options(stage=stage))


@contextmanager
def quiet() -> Iterator[None]:
    """Silence torch, which logs and warns about each of the many invalid programs."""
    with ExitStack() as stack, warnings.catch_warnings(), progress.listening(None):
        if (level := logging.root.manager.disable) < logging.CRITICAL:
            logging.disable(logging.CRITICAL)
            stack.callback(logging.disable, level)
        warnings.simplefilter("ignore")
        yield


def _mute() -> None:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # Whatever a pass or a kernel prints would repeat for every run of every program.
    logging.disable(logging.CRITICAL)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)

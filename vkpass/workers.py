"""A pool of reusable worker processes. If a task hangs or dies, only that task fails.

    with Pool(work, jobs=2, timeout=30) as pool:
        for completion in pool.run(tasks):
            ...

A forked worker inherits `work`, which may therefore close over anything, and the caller's
settings as they were at the fork. Tasks and results are pickled, so keep them plain data.
"""

import contextlib
import ctypes
import faulthandler
import gc
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, Literal, TypeVar

from vkpass.compat.forking import gpu_is_broken, prepare_worker
from vkpass.ops.origin import frames_in, is_engine_file
from vkpass.results import Finding, Kind, UsageError, Verdict, brief, progress

Task = TypeVar("Task")
Result = TypeVar("Result")

Start = Literal["fork", "spawn", "inline"]
"""With "spawn", `work` is pickled, and the running script is not imported again. With "inline"
it runs in the caller, with no protection."""

POLL_SECONDS = 0.1
MAX_GROWTH = 2**30
"""A worker is replaced once its memory has grown by this many bytes since its first task."""

_STARTED = "started"
_PR_SET_PDEATHSIG = 1


@dataclass
class Failure:
    """Why a task gave no result."""

    kind: Kind
    """HANG, PROCESS_DIED (also for running out of memory), or INTERNAL if `work` raised."""
    message: str
    stack: str = ""
    """The worker's stack, if it is known."""

    def finding(self) -> Finding:
        verdict = Verdict.UNKNOWN if self.kind == Kind.INTERNAL else Verdict.CRASHED
        return Finding(self.kind, self.message, verdict, detail=self.stack or None)


@dataclass
class Completion(Generic[Task, Result]):
    index: int
    """The position of the task among those given."""
    task: Task
    result: Result | Failure


class OutOfTime(Exception):
    """The caller's time is up."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds
        """How long the oldest unfinished task had run."""


def fork_is_safe() -> bool:
    """False where a worker forked now could not use the GPU, or could not run autograd.

    Such a worker can still run inference on the CPU. This does not initialise CUDA.
    """
    import torch

    def differentiate(_: None) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).backward()

    if sys.platform != "linux" or torch.cuda.device_count():
        return False
    # Some builds refuse once this process has used autograd, even with no GPU.
    with Pool(differentiate) as pool:
        return all(completion.result is None for completion in pool.run([None]))


class Pool(Generic[Task, Result]):
    """Workers start when needed, and stay for later calls of `run` until the block ends.

    `timeout` (seconds) and `memory` (resident bytes, on Linux) limit each task. `warm_up` runs
    once in each worker, outside those limits. What a worker prints goes to stderr.
    """

    def __init__(
        self,
        work: Callable[[Task], Result],
        *,
        jobs: int = 1,
        timeout: float | None = None,
        memory: int | None = None,
        start: Start = "fork",
        warm_up: Callable[[], object] | None = None,
    ) -> None:
        if type(jobs) is not int or jobs < 1:
            raise UsageError(f"jobs should be a positive integer, not {jobs!r}")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout should be a positive number of seconds, not {timeout!r}")
        self.work, self.warm_up, self.start = work, warm_up, start
        self.jobs, self.timeout, self.memory = jobs, timeout, memory
        self._workers: list[_Worker] = []

    def __enter__(self) -> "Pool[Task, Result]":
        return self

    def __exit__(self, *error: object) -> None:
        while self._workers:
            self._workers.pop().stop()

    def run(
        self,
        tasks: Iterable[Task],
        *,
        timeout_of: Callable[[Task], float] | None = None,
        until: float = math.inf,
    ) -> Iterator[Completion[Task, Result]]:
        """Yield each completion as it finishes. A task is taken only when a worker is free for it.

        Ctrl-C raises `KeyboardInterrupt` in the caller, who keeps what was yielded. Leaving the
        loop stops the tasks that are still running. So does `OutOfTime`, which is raised once
        `time.monotonic` has passed `until`.
        """
        waiting = enumerate(tasks)
        if self.start == "inline":
            for index, task in waiting:
                if time.monotonic() > until:
                    raise OutOfTime
                yield Completion(index, task, _attempt(self.work, task))
            return
        running: dict[_Worker, tuple[int, Task]] = {}
        try:
            while True:
                while len(running) < self.jobs and (entry := next(waiting, None)):
                    worker = self._free_worker()
                    running[worker] = entry
                    worker.begin(entry[1])
                if not running:
                    return
                if (now := time.monotonic()) > until:
                    raise OutOfTime(max(now - (worker.started or now) for worker in running))
                wait([worker.pipe for worker in running], POLL_SECONDS)
                for worker, (_, task) in list(running.items()):
                    timeout = timeout_of(task) if timeout_of else self.timeout
                    for result in worker.finished(timeout, self.memory):
                        yield Completion(*running.pop(worker), result)
        finally:
            for worker in running:
                worker.stop()

    def _free_worker(self) -> "_Worker":
        for worker in self._workers:
            if not worker.pipe.closed and not worker.busy:
                if worker.process.is_alive():
                    return worker
                worker.stop()
        self._workers = [worker for worker in self._workers if not worker.pipe.closed]
        self._workers.append(_Worker(self))
        return self._workers[-1]


class _Worker:
    """The parent's side of one process."""

    def __init__(self, pool: Pool[Any, Any]) -> None:
        context: Any = multiprocessing.get_context(pool.start)
        self.pipe, theirs = context.Pipe()
        self.stacks, their_stacks = context.Pipe(duplex=False)
        inherited = [self.pipe, *(w.pipe for w in pool._workers)] if pool.start == "fork" else []
        self.process = context.Process(
            target=_serve, args=(pool.work, pool.warm_up, theirs, their_stacks, inherited)
        )
        with warnings.catch_warnings(), _starting(pool.start):
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            self.process.start()
        theirs.close()
        their_stacks.close()
        self.busy = False
        self.started: float | None = None
        self.warm_size: int | None = None

    def begin(self, task: Any) -> None:
        self.busy, self.started = True, None
        with suppress(ConnectionError):  # `finished` says how it died
            self.pipe.send(task)

    def finished(self, timeout: float | None, memory: int | None) -> list[Any]:
        """Return a list with the task's result or failure. It is empty while the task runs."""
        alive = self.process.is_alive()
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if message != _STARTED:
                    return [self._accept(*message)]
                self.started = time.monotonic()
        except (EOFError, OSError):
            self.process.join(5)
            alive = False
        if not alive:
            return [self._fail(Kind.PROCESS_DIED, cause_of_death(self.process.exitcode))]
        if self.started is None:
            return []
        if timeout is not None and time.monotonic() - self.started > timeout:
            return [self._fail(Kind.HANG, f"did not finish in {timeout:g} s")]
        if memory is not None and self._size() > memory:
            return [self._fail(Kind.PROCESS_DIED, f"used over {memory / 2**30:g} GiB of memory")]
        return []

    def stop(self) -> None:
        if self.pipe.closed:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with any compiler that it started
        self.process.kill()
        self.process.join()
        self.process.close()
        self.pipe.close()
        self.stacks.close()

    def _accept(self, result: Any, reusable: bool) -> Any:
        self.busy = False
        size = self._size()
        self.warm_size = self.warm_size or size
        if not reusable or size - self.warm_size > MAX_GROWTH:
            self.stop()
        return result

    def _fail(self, kind: Kind, message: str) -> Failure:
        if self.process.is_alive():
            os.kill(self.process.pid, signal.SIGUSR1)  # asks for its stack, and ends it
            self.process.join(2)
        text = os.read(self.stacks.fileno(), 2**16) if self.stacks.poll() else b""
        self.stop()
        return Failure(kind, message, _tidy_stack(text.decode(errors="replace")))

    def _size(self) -> int:
        try:
            pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        except OSError:
            return 0
        return int(pages) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def _starting(start: Start) -> Iterator[None]:
    """Keep spawning from running the user's script again or fixing their start method."""
    script, default = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    sys.modules["__main__"] = ModuleType("__main__") if start == "spawn" else script
    try:
        yield
    finally:
        sys.modules["__main__"] = script
        multiprocessing.set_start_method(default, force=True)


def cause_of_death(code: int | None) -> str:
    if code is None or code >= 0:
        return f"the process exited with code {code}"
    if code == -signal.SIGKILL:
        return "the process was killed (SIGKILL), most likely for running out of memory"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    return f"the process died of {name} ({signal.strsignal(-code)})"


def _tidy_stack(dump: str, shown: int = 12) -> str:
    """The innermost frames of a faulthandler dump, in the order of a traceback."""
    frames = list(takewhile(lambda frame: frame.filename != __file__, frames_in(dump)))
    # Hide vkpass's own frames, except for the innermost one.
    outer = (f for f in frames[1:] if not is_engine_file(f.filename))
    frames = [*frames[:1], *(f for f in outer if f.filename != contextlib.__file__)][:shown]
    lines = [f'  File "{f.filename}", line {f.lineno} in {f.name}' for f in reversed(frames)]
    return "\n".join(["Stack (most recent call last):", *lines]) if lines else ""


def _attempt(work: Callable[[Any], Any], task: Any) -> Any:
    try:
        return work(task)
    except MemoryError:
        return Failure(Kind.PROCESS_DIED, "ran out of memory", traceback.format_exc())
    except SystemExit as error:
        return Failure(Kind.PROCESS_DIED, f"called exit({error.code!r})", traceback.format_exc())
    except Exception as error:
        return Failure(Kind.INTERNAL, brief(error), traceback.format_exc())


def _serve(
    work: Callable[[Any], Any],
    warm_up: Callable[[], object] | None,
    pipe: Connection,
    stacks: Connection,
    inherited: list[Connection],
) -> None:
    for other in inherited:  # otherwise this process would never see the parent close its end
        other.close()
    _detach(stacks.fileno())
    # Under "spawn" a library's locks have names, which a killed worker would leave behind.
    multiprocessing.set_start_method(None, force=True)
    prepare_worker()
    with progress.listening(None), suppress(EOFError, ConnectionError):
        if warm_up:
            warm_up()
        gc.freeze()  # collections then skip torch's million objects, and leave their pages shared
        while True:
            task = pipe.recv()
            pipe.send(_STARTED)
            result = _attempt(work, task)
            sys.stdout.flush()
            try:
                pipe.send((result, not isinstance(result, Failure) and not gpu_is_broken()))
            except Exception as error:
                message = f"the result cannot be sent between processes: {brief(error)}"
                pipe.send((Failure(Kind.INTERNAL, message), True))


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _detach(stack_file: int) -> None:
    """Leave signals and the terminal to the parent, and die with it."""
    os.setpgid(0, 0)
    die_with_parent()
    if sys.platform == "linux":
        with suppress(OSError):  # short of memory, the kernel should pick a worker
            Path("/proc/self/oom_score_adj").write_text("1000")
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=False, chain=True)
    os.dup2(2, 1)
    # Make new streams, since a progress bar's thread may have held the locks of the old ones.
    sys.stdout = sys.stderr = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)

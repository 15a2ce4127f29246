"""Runs Triton launches on a CPU, and lets checks observe them and reorder their programs."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

from vkpass.compat import shared
from vkpass.compat.triton_launches import KernelCall, launches_routed
from vkpass.results import KernelFault, Undecidable

T = TypeVar("T")
LaunchHook = Callable[[KernelCall], AbstractContextManager[Any]]

# Like the patches, these hold for the whole process: backward passes run on other threads.
_hooks: list[LaunchHook] = []
_interpreters: list[Callable[[KernelCall], None]] = []


@cache
def has_triton() -> bool:
    try:
        return find_spec("triton") is not None
    except ImportError:
        return False


@shared
def cpu_triton() -> Iterator[None]:
    """Let `@triton.jit` kernels run on CPU tensors, and let tracers capture their launches.

    CUDA tensors still run the real kernel. A kernel that cannot be interpreted faithfully raises
    `Undecidable`, and an access out of bounds raises `OutOfBounds` before it happens. On any
    device an autotuner times nothing: it runs its first config, unless a check chooses another.
    """
    with launches_routed(_run) if has_triton() else nullcontext():
        yield


@contextmanager
def _pushed(stack: list[T], item: T) -> Iterator[None]:
    stack.append(item)
    try:
        with cpu_triton():
            yield
    finally:
        stack.remove(item)


def around_launches(hook: LaunchHook) -> AbstractContextManager[None]:
    """Run every launch in the block, on any device, inside the context `hook(call)`."""
    return _pushed(_hooks, hook)


@contextmanager
def recorded_launches() -> Iterator[list[KernelCall]]:
    """Yield a list that gains each launch that runs in the block."""
    calls: list[KernelCall] = []

    @contextmanager
    def record(call: KernelCall) -> Iterator[None]:
        calls.append(call)
        yield

    with around_launches(record):
        yield calls


@contextmanager
def stops_kept() -> Iterator[None]:
    """On exit, raise any error with which vkpass stopped a launch, even if the block caught it.

    On a GPU that launch would have run, so a fallback in an `except` must not be judged instead.
    """
    stops: list[Exception] = []

    @contextmanager
    def keep(call: KernelCall) -> Iterator[None]:
        try:
            yield
        except (KernelFault, Undecidable) as stop:
            stops.append(stop)
            raise

    try:
        with around_launches(keep):
            yield
    except Exception:
        if not stops:
            raise
    if stops:
        raise stops[0]


def interpreted_by(run: Callable[[KernelCall], None]) -> AbstractContextManager[None]:
    """Let `run` carry out each launch on CPU tensors, such as in an order of its own."""
    return _pushed(_interpreters, run)


def shuffled_programs(seed: int) -> AbstractContextManager[None]:
    """Run the programs of each interpreted launch in a random order, as a GPU might."""
    source = random.Random(seed)

    def shuffled(call: KernelCall) -> None:
        count = math.prod(call.grid)
        interpret(call, source.sample(range(count), count), in_turn=True)

    return interpreted_by(shuffled)


def interpret(call: KernelCall, *programs: Any, **options: Any) -> None:
    from vkpass.kernels import evaluator  # slow to import, and needs Triton

    evaluator.interpret(call, *programs, **options)


def _run(call: KernelCall, launch_real_kernel: Callable[[], Any]) -> Any:
    with ExitStack() as stack:
        for hook in tuple(_hooks):
            stack.enter_context(hook(call))
        if not call.interpreted:
            return launch_real_kernel()
        return _interpreters[-1](call) if _interpreters else interpret(call)

"""Find the least size of an input at which a 32-bit offset in a Triton kernel wraps.

The program runs on fake tensors of growing sizes, and `kernels.wraps` tries each of its launches.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vkpass.compat.triton_nodes import is_rejected_config
from vkpass.numeric.running.dry import DryLaunch, DryProgram, Resized
from vkpass.numeric.running.indices import is_integer
from vkpass.results import Counterexample, Finding, Kind, Undecidable, brief, progress

if TYPE_CHECKING:
    from vkpass.kernels.wraps import Wrap

WRAP = 2**31
MOST_ELEMENTS = 2**33
"""In a tensor of a launch that is tried. Unsigned offsets have wrapped by then."""
_MOST_IN_ANY_LAUNCH = 2**36
_LARGEST_STEP = 16
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128)
_INDICES = (torch.int32, torch.int64)
_MOST_INDICES = 4096


@dataclass(frozen=True)
class Growth:
    """One way for the inputs to grow."""

    name: str
    """Such as "x.shape[0]"."""
    start: int
    inputs_at: Callable[[int], Sequence[Any]]
    """Each tensor comes as a `Resized`."""
    allows: Callable[[int], bool] = lambda size: True
    restricted: Collection[int] = ()
    """The positions of the inputs whose values may not be chosen freely."""


@dataclass(frozen=True)
class Limit:
    """How far a size can grow."""

    growth: Growth
    safe: int
    """The largest size at which no offset was seen to wrap."""
    wraps_at: int | None = None
    wrap: "Wrap | None" = None
    obstacle: str | None = None
    """Why larger sizes could not be tried."""
    reads_values: bool = False

    def __str__(self) -> str:
        size = f"{self.growth.name} = {self.safe}"
        if self.wrap:
            line = next(iter(self.wrap.overflows), self.wrap.source)
            return f"32-bit offsets are safe up to {size}; at {self.wraps_at}, one wraps ({line})"
        if self.obstacle:
            return f"32-bit offsets were not tried beyond {size}: {self.obstacle}"
        proviso = "; what Python reads from tensors kept its given value" * self.reads_values
        return f"32-bit offsets are safe up to {size}, the largest size tried{proviso}"

    def finding(self, seed: int, advice: str) -> Finding:
        assert self.wrap and self.wraps_at
        trial = f"{self.growth.name} = {self.wraps_at}"
        message = f"at {trial}, a 32-bit offset wraps: {self.wrap.effect}; {advice}"
        finding = Finding(Kind.OFFSET_WRAPS, message, counterexample=Counterexample(trial, seed))
        finding.source = self.wrap.source
        finding.detail = "\n".join(f"Overflows: {line}" for line in self.wrap.overflows) or None
        return finding


def find_limit(program: DryProgram, growth: Growth, original: DryProgram | None = None) -> Limit:
    """A launch that `original` makes too is left out."""
    limit = _Search(program, growth, original).limit()
    return replace(limit, reads_values=bool(program.readings))


class _Search:
    def __init__(self, program: DryProgram, growth: Growth, original: DryProgram | None) -> None:
        self._program, self._growth, self._original = program, growth, original
        self._launches, self._allowed = cache(self._dry_run), cache(self._next_allowed)
        self._most_seconds = math.inf

    def limit(self) -> Limit:
        growth, safe, obstacle = self._growth, self._growth.start, None
        try:
            for size, launches in self._ladder():
                for launch in (changed := self._changed(size, launches)):
                    try:
                        if self._wrap(launch, size) and not self._always_wraps(launch):
                            return self._least(size, changed)
                    except Undecidable as error:  # Another launch may still show a wrap.
                        obstacle = obstacle or str(error)
                safe = size if launches and not obstacle else safe
        except Undecidable as error:
            obstacle = obstacle or str(error)
        return Limit(growth, safe, obstacle=obstacle)

    def _ladder(self) -> Iterator[tuple[int, list[DryLaunch]]]:
        """Growing sizes, each with the launches whose tensors have about 2**31 elements there.

        One huge size would not do, as Triton makes an argument 64 bits wide once it has to be.
        """
        size, is_last = self._growth.start, False
        while launches := self._launches(size):
            spans = [max(launch.elements, 1) for launch in launches]
            is_last |= max(spans) > _MOST_IN_ANY_LAUNCH or size > MOST_ELEMENTS
            least = 0 if is_last else WRAP // 2
            yield size, [x for x in launches if least < x.elements <= MOST_ELEMENTS]
            if is_last or min(spans) > MOST_ELEMENTS // 2:
                return
            # The square root allows for a tensor that has this size twice.
            target = size * min(max(math.isqrt(WRAP // max(spans)), 2), _LARGEST_STEP)
            larger = self._allowed(target)
            if is_last := larger is None:
                between = range(size + 1, target)
                count = bisect_left(between, True, key=lambda n: self._allowed(n) is None)
                larger = self._allowed(size + count)
            size = larger or size

    def _next_allowed(self, size: int) -> int | None:
        """The graph may need a size to be a multiple of something."""
        rounded = (-(-size // step) * step for step in (*_MULTIPLES, self._growth.start))
        return next(filter(self._growth.allows, dict.fromkeys(rounded)), None)

    def _dry_run(self, size: int) -> list[DryLaunch]:
        progress.announce(f"32-bit offsets at {self._growth.name} = {size}")
        try:
            return self._timed(self._growth.inputs_at(size))
        except Exception as error:
            reason = str(error) if isinstance(error, Undecidable) else brief(error)
            raise Undecidable(f"a run on fake tensors at {size} stopped: {reason}") from error

    def _changed(self, size: int, launches: list[DryLaunch]) -> list[DryLaunch]:
        shared: set[Hashable] = set()
        if self._original and launches:
            with suppress(Exception):  # Then all launches count.
                shared = {x.key for x in self._original.launches(self._growth.inputs_at(size))}
        return [launch for launch in launches if launch.key not in shared]

    def _timed(self, inputs: Sequence[Any]) -> list[DryLaunch]:
        """Stop before Python code that builds a list of the size takes all memory."""
        for _ in range(3):  # A pause of the garbage collector does not repeat.
            started = time.thread_time()
            launches = self._program.launches(inputs)
            if (seconds := time.thread_time() - started) < self._most_seconds:
                self._most_seconds = min(self._most_seconds, 10 * seconds + 0.1)
                return launches
        raise Undecidable("the time that Python takes grows with that size")

    def _wrap(self, launch: DryLaunch, size: int) -> "Wrap | None":
        """Try a launch with the given indices, and then with the largest that the size allows."""
        from vkpass.kernels.wraps import Wrap, find_wrap  # needs Triton

        inputs, given = self._growth.inputs_at(self._growth.start), {}
        for name, position in launch.inputs.items():
            tensor = inputs[position].tensor
            if is_integer(tensor) and tensor.numel() and not tensor.is_meta:
                given[name] = tensor.flatten()[:_MOST_INDICES].cpu().numpy()
        try:
            if wrap := find_wrap(launch.call, given):
                return wrap
        except Undecidable:
            raise
        except Exception as error:
            if is_rejected_config(error):
                return None
            raise Undecidable(f"at {size}, {brief(error)}") from error
        # A launcher that reads values may choose its kernel by the largest index.
        for name in () if self._program.readings else given:
            is_index = launch.call.tensors[name].dtype in _INDICES
            if is_index and launch.inputs[name] not in self._growth.restricted and size <= WRAP:
                with suppress(Undecidable):  # Then it is no index into what has grown.
                    if wrap := find_wrap(launch.call, {**given, name: np.array([size - 1])}):
                        effect = f"{wrap.effect}, if {name} holds {size - 1}"
                        return Wrap(effect, wrap.source, wrap.overflows)
        return None

    def _wrap_at(self, size: int, kernel: Any) -> "Wrap | None":
        with suppress(Undecidable):
            for launch in (x for x in self._launches(size) if x.call.kernel is kernel):
                with suppress(Undecidable):
                    if wrap := self._wrap(launch, size):
                        return wrap
        return None

    def _always_wraps(self, launch: DryLaunch) -> bool:
        """If it wraps at the given size, whose results were checked, then it is meant to."""
        return bool(self._wrap_at(self._growth.start, launch.call.kernel))

    def _least(self, size: int, launches: list[DryLaunch]) -> Limit:
        """The least size at which one of these launches wraps. One does at `size`."""
        limit = Limit(self._growth, size)
        for kernel, launch in {launch.call.kernel: launch for launch in launches}.items():
            if self._wrap_at(limit.safe, kernel) and not self._always_wraps(launch):
                # Most kernels wrap just as a tensor passes 2**31 elements.
                limit = self._bisected(kernel, limit.safe, size * WRAP // max(launch.elements, 1))
        return limit

    def _bisected(self, kernel: Any, high: int, guess: int) -> Limit:
        growth, low, guesses = self._growth, self._growth.start, [guess + 2, guess + 1, guess]
        while high - low > 1:
            guesses = [size for size in guesses if low < size < high]
            middle = guesses.pop() if guesses else (low + high) // 2
            if self._wrap_at(self._allowed(middle) or high, kernel):
                high = middle
            else:
                low = middle
        safe = next(filter(growth.allows, range(low, growth.start, -1)[:256]), growth.start)
        size = self._allowed(high) or high
        return Limit(growth, safe, size, self._wrap_at(size, kernel))


def as_given(value: Any) -> Any:
    """An input that keeps its layout."""
    if not isinstance(value, torch.Tensor):
        return value
    return Resized(value, (list(value.shape), list(value.stride()), 0))

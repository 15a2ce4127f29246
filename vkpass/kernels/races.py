"""Finds two accesses by different programs whose order changes a result.

One program pauses just before its access, or just after it, while the other runs. The two runs
differ in nothing else, not even in the order of their atomics, so any difference is a race.
"""

import ctypes
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TypeVar

from vkpass.compat.triton_launches import KernelCall
from vkpass.kernels.addresses import Span
from vkpass.kernels.batch import Access
from vkpass.kernels.conflicts import Conflict, Conflicts, Touch, is_atomic
from vkpass.kernels.evaluator import KernelError, interpret, kernel_of, may_wait
from vkpass.kernels.ir import Op
from vkpass.kernels.launching import interpreted_by
from vkpass.results import Finding, KernelFault, Kind, Undecidable, Verdict, progress

R = TypeVar("R")
D = TypeVar("D")
Observer = Callable[[Access], None]
Order = Callable[[KernelCall, Observer | None], None]
"""A way to run a launch."""

_MOST_POLLS = 64
_MOST_WAITS = 2
"""After so many orders in which one line had to wait for another, a lock lies between them."""


@dataclass(frozen=True)
class Race:
    conflict: Conflict
    description: str
    orders: tuple[Order, Order]
    """They leave different bytes behind."""
    blocks: bool
    """In the second order, the other program waits for the paused one, so it cannot be run."""

    @property
    def lines(self) -> frozenset[str | None]:
        return frozenset((self.conflict.writer.source, self.conflict.other.source))

    def finding(self, effect: object) -> Finding:
        source = self.conflict.writer.source
        if self.blocks:
            message = (
                f"{self.description}; nothing orders the two, and one order makes a program "
                "wait, which cannot be run here; take a lock with an atomic"
            )
            return Finding(Kind.NOT_CHECKED, message, Verdict.UNKNOWN, source=source)
        message = f"{self.description}; {effect} if they swap places"
        return Finding(Kind.RACE, message, source=source)


def find_races(
    run: Callable[[], R], difference: Callable[[R, R], D | None]
) -> Iterator[tuple[Race, D | None]]:
    """The races in the launches that `run` makes, each with the difference in its results.

    Those that block come last, and have no difference.
    """
    suspects, numbers = list[tuple[int, Race]](), count()

    def examine(call: KernelCall) -> None:
        number = next(numbers)
        suspects.extend((number, race) for race in _suspects(call))

    def under(number: int, order: Order) -> R:
        progress.announce("reordering programs")
        seen = count()
        with interpreted_by(lambda call: (order if next(seen) == number else _usual)(call, None)):
            return run()

    with interpreted_by(examine):
        run()
    for number, race in sorted(suspects, key=lambda suspect: suspect[1].blocks):
        if race.blocks:
            yield race, None
            continue
        first, second = (under(number, order) for order in race.orders)
        # Results that vary by themselves show nothing.
        found = difference(first, second)
        if found and not difference(first, under(number, race.orders[0])):
            yield race, found


def _suspects(call: KernelCall) -> list[Race]:
    """Run a launch as usual, and find the races that change what it leaves in memory."""
    if math.prod(call.grid) < 2:
        interpret(call)
        return []
    trials = _Trials(call)
    usual = trials.writes(_usual)
    try:
        return list(_races(call, trials))
    finally:
        trials.put(usual)


def _races(call: KernelCall, trials: "_Trials") -> Iterator[Race]:
    waits = Counter[tuple[Op, Op]]()

    def swapped(conflict: Conflict, paused: Touch, other: Touch) -> Race | None:
        for orders in _swaps(call, paused, other):
            if waits[paused.op, other.op] == _MOST_WAITS:
                break
            if (first := trials.outcome(orders[0])) is None:
                waits[paused.op, other.op] += 1
            elif (second := trials.outcome(orders[1])) != first:
                return Race(conflict, conflict.describe(call), orders, blocks=second is None)
        return None

    # Lockstep comes first, as one program alone would take all the work from a queue.
    for order in (_in_lockstep, _usual):
        if isinstance(trials.outcome(order, (seen := Conflicts(trials.written)).see), dict):
            break
    for conflict in (conflicts := seen.found()):
        pair = conflict.writer, conflict.other
        if race := swapped(conflict, *pair) or swapped(conflict, *pair[::-1]):
            yield race
    # Other programs with the same lines may have values that matter.
    is_plain = conflicts and not any(map(is_atomic, kernel_of(call).ops))
    if is_plain and trials.outcome(_usual) != trials.outcome(_backwards):
        yield Race(conflicts[0], conflicts[0].describe(call), (_usual, _backwards), blocks=False)


class _Trials:
    """Runs one launch many times, and undoes its writes each time."""

    def __init__(self, call: KernelCall) -> None:
        self._call = call
        self.written: dict[int, tuple[Span, bytes]] = {}
        """By its address, each storage that a run wrote to, with its first contents."""

    def writes(self, order: Order, observer: Observer | None = None) -> dict[int, bytes]:
        """The contents of each storage that the launch changes."""

        def see(access: Access) -> None:
            span = access.place.extent.storage
            if access.writes and span and span.start not in self.written:
                self.written[span.start] = span, _contents(span)
            if observer:
                observer(access)

        try:
            order(self._call, see)
            now = ((start, _contents(span), old) for start, (span, old) in self.written.items())
            return {start: new for start, new, old in now if new != old}
        finally:
            self.put({start: old for start, (_, old) in self.written.items()})

    def outcome(self, order: Order, observer: Observer | None = None) -> object:
        """The writes, or the type of the error. None if the programs cannot run in that order."""
        try:
            return self.writes(order, observer)
        except (KernelFault, KernelError) as error:
            return type(error)
        except Undecidable:
            return None

    def put(self, contents: Mapping[int, bytes]) -> None:
        for start, data in contents.items():
            ctypes.memmove(start, data, len(data))


def _contents(span: Span) -> bytes:
    return bytes((ctypes.c_char * (span.end - span.start)).from_address(span.start))


def _usual(call: KernelCall, observer: Observer | None) -> None:
    interpret(call, observer=observer)


def _in_lockstep(call: KernelCall, observer: Observer | None) -> None:
    interpret(call, in_turn=False, observer=_impatient(call, observer))


def _backwards(call: KernelCall, observer: Observer | None) -> None:
    interpret(call, range(math.prod(call.grid))[::-1], in_turn=True, observer=observer)


def _swaps(call: KernelCall, paused: Touch, other: Touch) -> Iterator[tuple[Order, Order]]:
    """Pairs of orders. Pausing at an atomic would also reorder it with the other atomics."""
    here, there = paused.position, other.position
    rest = [position for position in range(math.prod(call.grid)) if position not in (here, there)]
    earlier, later = [p for p in rest if p < here], [p for p in rest if p > max(here, there)]
    # A program may wait for those before it, so first keep close to the order of the grid.
    plans = [(earlier, [*range(here + 1, there), there], later)]
    if paused.writes and other.writes:  # Later programs could overwrite the difference.
        plans.append((rest, [there], []))
    for plan in () if is_atomic(paused.op) else plans:
        yield partial(_pausing, paused, False, *plan), partial(_pausing, paused, True, *plan)


def _pausing(
    paused: Touch,
    afterwards: bool,
    earlier: Sequence[int],
    meanwhile: Sequence[int],
    later: Sequence[int],
    call: KernelCall,
    observer: Observer | None,
) -> None:
    """Run `meanwhile` just before the access `paused`, or just after it."""
    waiting, is_made = [meanwhile], False

    def run(programs: Sequence[int]) -> None:
        interpret(call, programs, observer=_impatient(call, observer))

    def pause(access: Access) -> None:
        nonlocal is_made
        was_made, is_made = is_made, is_made or paused.is_made_by(access)
        if waiting and (was_made if afterwards else is_made):
            run(waiting.pop())
        if observer:
            observer(access)

    run(earlier)
    interpret(call, [paused.position], observer=_impatient(call, pause))
    run(waiting.pop() if waiting else [])
    run(later)


def _impatient(call: KernelCall, observer: Observer | None) -> Observer | None:
    """Give up on a program that only polls, as what it waits for is not running."""
    if not may_wait(kernel := kernel_of(call)):
        return observer
    polls, poller = 0, -1

    def see(access: Access) -> None:
        nonlocal polls, poller
        program = int(access.programs[0])
        if program != poller or (access.writes and not is_atomic(access.op)):
            polls, poller = 0, program
        polls += is_atomic(access.op) and kernel.is_used(access.op)
        if polls > _MOST_POLLS:
            raise Undecidable("it waits for a program that is paused")
        if observer:
            observer(access)

    return see

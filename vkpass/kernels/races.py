"""Finds two programs of a launch that touch one element, with a write and no synchronisation.

Such a conflict is only a suspicion, as the value may never be used. `schedules` gives the orders
in which to run the launch again, to see whether a result changes.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from vkpass.compat.triton_launches import KernelCall
from vkpass.kernels.addresses import Span
from vkpass.kernels.batch import Access
from vkpass.kernels.evaluator import interpret, kernel_of
from vkpass.kernels.formats import Array
from vkpass.kernels.ir import Op


@dataclass(frozen=True)
class Touch:
    """One program's access to one element."""

    op: Op
    source: str | None
    writes: bool
    tensor: str
    offset: int
    """In bytes, from the start of `tensor`."""
    position: int
    """Of the program, in the grid."""


@dataclass(frozen=True)
class Conflict:
    writer: Touch
    other: Touch

    def describe(self, call: KernelCall) -> str:
        first, second = self.writer, self.other
        target = "it" if first.tensor == second.tensor else f"it through {second.tensor}"
        return (
            f"kernel {call.name}, program {call.program(first.position)} writes byte offset "
            f"{first.offset} of {first.tensor} ({first.source}), and program "
            f"{call.program(second.position)} {'writes' if second.writes else 'reads'} {target} "
            f"({second.source})"
        )


class _Range:
    """For each cell, the least and the greatest of the numbers that it was given.

    The least is held inverted, so that untouched cells are zeros, which take no memory.
    """

    def __init__(self, cells: int, dtype: str) -> None:
        self._inverted, self.high = np.zeros(cells, dtype), np.zeros(cells, dtype)

    def add(self, cells: Array, numbers: Array) -> None:
        numbers = numbers.astype(self.high.dtype, copy=False)
        np.maximum.at(self.high, cells, numbers)
        np.maximum.at(self._inverted, cells, ~numbers)

    def ends(self, cells: Array) -> tuple[Array, Array]:
        return ~self._inverted[cells], self.high[cells]

    def varied(self) -> Array:
        return np.flatnonzero(~self._inverted < self.high)


@dataclass
class _Site:
    """What one op did to one tensor."""

    op: Op
    source: str | None
    writes: bool
    tensor: str
    start: int
    """The tensor's offset in its storage, in bytes."""
    programs: _Range

    def touch(self, byte: int, position: int) -> Touch:
        return Touch(self.op, self.source, self.writes, self.tensor, byte - self.start, position)


class _Shadow:
    """What a launch did to one storage, whose cells are as wide as the first access."""

    def __init__(self, storage: Span, width: int) -> None:
        self._start, self.width = storage.start, width
        self._cells = -((storage.start - storage.end) // width) + 1
        self.programs, self.stored = _Range(self._cells, "u4"), _Range(self._cells, f"u{width}")
        self.sites: dict[tuple[Op, str], _Site] = {}

    def add(self, access: Access) -> None:
        name, start = access.place.extent.title, access.place.extent.start - self._start
        if (key := (access.op, name)) not in self.sites:
            seen = _Range(self._cells, "u4")
            self.sites[key] = _Site(access.op, access.source, access.writes, name, start, seen)
        offsets, programs, bits = access.lanes()
        for part in range(0, access.place.cells.itemsize, self.width):
            cells = (offsets + (start + part)) // self.width
            self.programs.add(cells, programs)
            self.sites[key].programs.add(cells, programs)
            if bits is not None:
                self.stored.add(cells, bits >> 8 * part)


def _is_atomic(op: Op) -> bool:
    return "atomic" in op.name or op.name == "tt.descriptor_reduce" or op.flag("isVolatile")


def has_atomics(call: KernelCall) -> bool:
    return any(map(_is_atomic, kernel_of(call).ops))


@dataclass
class _Signals:
    """The atomics by which programs may wait for each other, such as a lock or a counter."""

    acquiring: set[Op]
    """The atomics whose result is used."""
    clock: int = 0
    released: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """By program and address, the time of the last atomic write."""
    acquired: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    first: dict[tuple[Op, int], int] = field(default_factory=dict)
    """By op and program, the time at which it first ran."""
    last: dict[tuple[Op, int], int] = field(default_factory=dict)

    def add(self, access: Access) -> None:
        self.clock += 1
        for position in access.programs.ravel().tolist():
            self.first.setdefault((access.op, position), self.clock)
            self.last[access.op, position] = self.clock
        if not _is_atomic(access.op):
            return
        offsets, programs, _ = access.lanes()
        addresses = offsets + access.place.extent.start
        for position, address in zip(programs.tolist(), addresses.tolist(), strict=True):
            if access.writes:
                self.released[position][address] = self.clock
            if access.op in self.acquiring:
                self.acquired[position].setdefault(address, self.clock)

    def orders(self, before: Touch, after: Touch) -> bool:
        """True if one program signalled after its access, and the other looked before its own."""
        acquired = self.acquired[after.position]
        return any(
            time >= self.first[before.op, before.position]
            and acquired.get(address, math.inf) <= self.last[after.op, after.position]
            for address, time in self.released[before.position].items()
        )


def conflicts(call: KernelCall, earlier: KernelCall) -> list[Conflict]:
    """Run a launch, and return one conflict for each pair of ops that has any.

    `earlier` is the same launch in another run. It tells which tensors are written, and so matter.
    """
    kernel, shadows = kernel_of(call), dict[int, _Shadow]()
    names = call.tensors if earlier.written_elsewhere else earlier.written & call.tensors.keys()
    written = {Span.of(name, call.tensors[name]).start for name in names}
    signals = _Signals({op for op in kernel.ops if _is_atomic(op) and kernel.is_used(op)})

    def observe(access: Access) -> None:
        storage = access.place.extent.storage
        if storage and (storage.start in written or storage.name in earlier.written_elsewhere):
            if storage.start not in shadows:
                shadows[storage.start] = _Shadow(storage, access.place.cells.itemsize)
            shadows[storage.start].add(access)
            if signals.acquiring:
                signals.add(access)

    interpret(call, observer=observe)
    found = [conflict for shadow in shadows.values() for conflict in _conflicts(shadow, signals)]
    return sorted(found, key=lambda conflict: not conflict.other.writes)


def _conflicts(shadow: _Shadow, signals: _Signals) -> Iterator[Conflict]:
    shared = shadow.programs.varied()
    unequal = np.not_equal(*shadow.stored.ends(shared))
    sites = sorted(shadow.sites.values(), key=lambda site: not site.writes) if shared.size else []
    for a, b in itertools.combinations_with_replacement(sites, 2):
        if not a.writes or (_is_atomic(a.op) and _is_atomic(b.op)):
            continue
        both_store = b.writes and not (_is_atomic(a.op) or _is_atomic(b.op))
        for conflict in _between(a, b, shared[unequal] if both_store else shared, shadow.width):
            pair = conflict.writer, conflict.other
            if not (signals.orders(*pair) or signals.orders(*reversed(pair))):
                yield conflict
                break


def _between(a: _Site, b: _Site, cells: Array, width: int) -> Iterator[Conflict]:
    """One conflict for each pair of programs that are the first or last at one of the cells."""
    (a_low, a_high), (b_low, b_high) = a.programs.ends(cells), b.programs.ends(cells)
    both = (a_low <= a_high) & (b_low <= b_high)
    for ours, theirs in ((a_low, b_high), (a_high, b_low)):
        where = np.flatnonzero(both & (ours != theirs))
        pairs = ours[where].astype(np.uint64) << 32 | theirs[where]
        for i in where[np.unique(pairs, return_index=True)[1]]:
            byte = int(cells[i]) * width
            yield Conflict(a.touch(byte, int(ours[i])), b.touch(byte, int(theirs[i])))


def schedules(conflict: Conflict) -> dict[str, Callable[[KernelCall], None]]:
    """Ways to run the launch that differ only in how the two programs take turns."""
    pair = [conflict.writer.position, conflict.other.position]
    return {
        "the first ends before the second starts": partial(_pair_last, pair),
        "the second ends before the first starts": partial(_pair_last, pair[::-1]),
        "the second runs just before the first writes": partial(_interrupted, conflict),
    }


def backwards(call: KernelCall) -> None:
    interpret(call, range(math.prod(call.grid))[::-1], in_turn=True)


def _all_but(pair: list[int], call: KernelCall) -> None:
    interpret(call, [position for position in range(math.prod(call.grid)) if position not in pair])


def _pair_last(pair: list[int], call: KernelCall) -> None:
    _all_but(pair, call)
    interpret(call, pair, in_turn=True)


def _interrupted(conflict: Conflict, call: KernelCall) -> None:
    writer, waiting = conflict.writer, [conflict.other.position]

    def interrupt(access: Access) -> None:
        if waiting and access.op is writer.op and writer.offset in access.lanes()[0]:
            interpret(call, [waiting.pop()])

    _all_but([writer.position, *waiting], call)
    interpret(call, [writer.position], observer=interrupt)
    interpret(call, waiting)

"""Finds two programs of a launch that touch one element, where at least one of them writes.

Such a conflict is only a suspicion: a lock may order the two, or the value may never be used.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from vkpass.compat.triton_launches import KernelCall
from vkpass.kernels.addresses import Span
from vkpass.kernels.batch import Access
from vkpass.kernels.formats import Array
from vkpass.kernels.ir import Op

_MOST_PAIRS = 3
"""Of programs, for each way of pairing them at two lines."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_PROGRAM = np.uint64(2**32 - 1)


def is_atomic(op: Op) -> bool:
    return "atomic" in op.name or op.name == "tt.descriptor_reduce" or op.flag("isVolatile")


@dataclass(frozen=True)
class Touch:
    """One program's access to one element."""

    op: Op
    source: str | None
    writes: bool
    tensor: str
    offset: int
    """In bytes, from the start of `tensor`."""
    width: int
    position: int
    """Of the program, in the grid."""

    def is_made_by(self, access: Access) -> bool:
        if access.op is not self.op or access.place.extent.title != self.tensor:
            return False
        ahead = access.lanes()[0] - self.offset
        return bool(((-access.place.cells.itemsize < ahead) & (ahead < self.width)).any())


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
    stored: _Range | None
    """For a store: a hash of the value in the high half, and its program in the low half."""

    def touch(self, cell: int, width: int, position: int) -> Touch:
        offset = cell * width - self.start
        return Touch(self.op, self.source, self.writes, self.tensor, offset, width, position)


class _Shadow:
    """What a launch did to one storage, whose cells are as wide as the first access."""

    def __init__(self, storage: Span, width: int) -> None:
        self._start, self.width = storage.start, width
        self._cells = -((storage.start - storage.end) // width) + 1
        self.programs = _Range(self._cells, "u4")
        self.sites: dict[tuple[Op, str], _Site] = {}

    def add(self, access: Access) -> None:
        name, start = access.place.extent.title, access.place.extent.start - self._start
        offsets, programs, bits = access.lanes()
        if (key := (access.op, name)) not in self.sites:
            ranges = _Range(self._cells, "u4"), None if bits is None else _Range(self._cells, "u8")
            self.sites[key] = _Site(access.op, access.source, access.writes, name, start, *ranges)
        site = self.sites[key]
        for part in range(0, access.place.cells.itemsize, self.width):
            cells = (offsets + (start + part)) // self.width
            self.programs.add(cells, programs)
            site.programs.add(cells, programs)
            if site.stored and bits is not None:
                value = (bits >> 8 * part).astype(f"u{self.width}").astype(np.uint64)
                site.stored.add(cells, value * _MIXER & ~_PROGRAM | programs.astype(np.uint64))


class Conflicts:
    """Observes a launch. Only the storages that start at one of `written` matter."""

    def __init__(self, written: Collection[int]) -> None:
        self._written, self._shadows = written, dict[int, _Shadow]()

    def see(self, access: Access) -> None:
        if (storage := access.place.extent.storage) and storage.start in self._written:
            if storage.start not in self._shadows:
                self._shadows[storage.start] = _Shadow(storage, access.place.cells.itemsize)
            self._shadows[storage.start].add(access)

    def found(self) -> list[Conflict]:
        """A few conflicts for each pair of ops that has any. Those with a read come first."""
        found = (each for shadow in self._shadows.values() for each in _conflicts(shadow))
        return sorted(found, key=lambda conflict: conflict.other.writes)


def _conflicts(shadow: _Shadow) -> Iterator[Conflict]:
    shared = shadow.programs.varied()
    sites = sorted(shadow.sites.values(), key=lambda site: not site.writes) if shared.size else []
    for a, b in itertools.combinations_with_replacement(sites, 2):
        if a.writes and not (is_atomic(a.op) and is_atomic(b.op)):
            pairs = {(x, y): cell for cell, x, y in _pairs(a, b, shared)}
            yield from [
                Conflict(a.touch(cell, shadow.width, x), b.touch(cell, shadow.width, y))
                for (x, y), cell in pairs.items()
                if a is not b or x < y or (y, x) not in pairs
            ]


def _pairs(a: _Site, b: _Site, cells: Array) -> Iterator[tuple[int, int, int]]:
    """A cell and two programs: the first and last to touch it, or two that store unlike values."""
    (a_low, a_high), (b_low, b_high) = a.programs.ends(cells), b.programs.ends(cells)
    both, pairings = (a_low <= a_high) & (b_low <= b_high), [(a_low, b_high), (a_high, b_low)]
    if a.stored and b.stored:
        by_value = list(zip(a.stored.ends(cells), reversed(b.stored.ends(cells)), strict=True))
        both &= np.logical_or(*(x ^ y > _PROGRAM for x, y in by_value))
        pairings += [(x & _PROGRAM, y & _PROGRAM) for x, y in by_value]
    for ours, theirs in pairings:
        where = np.flatnonzero(both & (ours != theirs))
        keys = ours[where].astype(np.uint64) << np.uint64(32) | theirs[where]
        distinct = where[np.unique(keys, return_index=True)[1]]
        picks = np.linspace(0, len(distinct) - 1, min(len(distinct), _MOST_PAIRS), dtype=int)
        for i in distinct[picks]:
            yield int(cells[i]), int(ours[i]), int(theirs[i])

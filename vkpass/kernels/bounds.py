"""Exact bounds checks for an interpreted launch.

The top bits of a pointer number the tensor that it was derived from. An access is checked against
that tensor alone, which also catches a jump into another argument or into a gap in a view.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from vkpass.compat.triton_launches import KernelCall
from vkpass.kernels.addresses import Span, address_candidates, live_spans, reachable_spans
from vkpass.kernels.formats import Array, unsigned
from vkpass.results import OutOfBounds, Undecidable

_ADDRESS_BITS = 51
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1
_HALF = 1 << (_ADDRESS_BITS - 1)
_MOST_EXTENTS = 1 << (63 - _ADDRESS_BITS)


class LaneError(Exception):
    """Some lanes of a batch did what `error` says. The first of them names the program."""

    def __init__(self, error: Exception, lanes: Array) -> None:
        self.error = error
        self.row = int(np.unravel_index(lanes.argmax(), lanes.shape)[0])


class Place(NamedTuple):
    """The part of an access that falls in one tensor."""

    cells: Array
    """The tensor's memory, as unsigned integers of the access's width."""
    indices: Array
    """The cell of each lane. It is 0 outside `lanes`."""
    lanes: Array | None
    """None stands for all."""
    extent: "Extent"


@dataclass
class Extent:
    name: str
    start: int
    size: int
    storage: Span | None = None
    steps: tuple[tuple[int, int], ...] = ()
    """For a view with gaps: the stride in bytes and the length of each dimension, outermost first.
    The last is a run of bytes."""
    is_argument: bool = True
    writable: bool = True
    _cells: dict[int, Array] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"argument {self.name}" if self.is_argument else self.name

    def cells(self, width: int) -> Array:
        """The aligned cells of this width that lie wholly inside."""
        if width not in self._cells:
            skipped = -self.start % width
            count = max(self.size - skipped, 0) // width
            layout = {"shape": (count,), "typestr": f"<u{width}", "version": 3}
            view = SimpleNamespace(
                __array_interface__={**layout, "data": (self.start + skipped, False)}
            )
            self._cells[width] = np.asarray(view) if count else np.empty(0, f"u{width}")
        return self._cells[width]

    def in_gap(self, offsets: Array, width: int) -> Array:
        wrong = np.zeros(offsets.shape, bool)
        for stride, length in self.steps[:-1]:
            index = offsets // stride
            offsets = offsets - index * stride
            wrong |= index >= length
        return wrong | (offsets > self.steps[-1][1] - width) if self.steps else wrong


def _extent_of(name: str, tensor: torch.Tensor) -> Extent:
    if tensor.numel() == 0:
        return Extent(name, tensor.data_ptr(), 0)
    width = tensor.element_size()
    layout = zip(tensor.stride(), tensor.shape, strict=True)
    steps, size, nested = [(1, width)], width, True
    for stride, length in sorted((s * width, n) for s, n in layout if s and n > 1):
        nested &= stride >= size
        if stride == steps[-1][0] * steps[-1][1]:
            steps[-1] = (steps[-1][0], steps[-1][1] * length)
        else:
            steps.append((stride, length))
        size += stride * (length - 1)
    gaps = tuple(reversed(steps)) if nested and len(steps) > 1 else ()
    return Extent(name, tensor.data_ptr(), size, Span.of(name, tensor), gaps)


class LaunchMemory:
    """The memory that one launch may access. It records the launch's writes on the call."""

    def __init__(self, call: KernelCall, *, casts_pointers: bool) -> None:
        self._call = call
        self._may_misalign = casts_pointers
        self._extents = [Extent("nothing", 0, 0)]  # number 0 is for pointers of unknown origin
        self._numbers: dict[str | int, int] = {}
        self._spans: list[Span] | None = None
        self._searched = False

    def _number(self, key: str | int, extent: Extent) -> int:
        if key not in self._numbers:
            if len(self._extents) == _MOST_EXTENTS:
                raise Undecidable(f"it reaches more than {_MOST_EXTENTS - 1} tensors")
            self._numbers[key] = len(self._extents)
            self._extents.append(extent)
        return self._numbers[key]

    def pointer_to(self, argument: str) -> int:
        extent = _extent_of(argument, self._call.tensors[argument])
        return self._number(argument, extent) << _ADDRESS_BITS | extent.start

    def cells(self, extent: Extent, width: int) -> Array:
        return extent.cells(width)

    def addresses_of(self, pointers: Array) -> Array:
        return pointers & _ADDRESS_MASK

    def pointers_from(self, addresses: Array) -> Array:
        """Tag each address with the number of the storage that it lies in, if that is known."""
        if self._spans is None:
            arguments = (Span.of(name, tensor) for name, tensor in self._call.tensors.items())
            self._spans = [*reachable_spans(), *arguments]
        # An impossibly large address becomes null, so that its top bits are not read as a tag.
        pointers = np.where(unsigned(addresses) < _HALF, addresses, 0)
        low, high = int(pointers.min()), int(pointers.max())
        for span in (span for span in self._spans if span.start <= high and low < span.end):
            inside = (pointers >= span.start) & (pointers < span.end)
            if inside.any():
                size = span.end - span.start
                extent = Extent(span.name, span.start, size, span, (), False, span.writable)
                pointers[inside] |= self._number(span.start, extent) << _ADDRESS_BITS
        return pointers

    def locate(
        self, pointers: Array, lanes: Array | None, width: int, *, writing: bool
    ) -> list[Place]:
        """Check the pointers of `lanes`, of which there is at least one, and find their cells."""
        number = (pointers.item(0) + _HALF) >> _ADDRESS_BITS
        if place := self._within(number, pointers, lanes, width, writing):
            return [place]
        pointers, lanes = np.broadcast_arrays(pointers, True if lanes is None else lanes)
        return list(self._by_tensor(pointers, lanes, width, writing))

    def _within(
        self, number: int, pointers: Array, lanes: Array | None, width: int, writing: bool
    ) -> Place | None:
        """The place of an access that lies wholly in the tensor with this number."""
        if not 0 < number < len(self._extents):
            return None
        extent = self._extents[number]
        cells, skipped = self.cells(extent, width), -extent.start % width
        index = pointers - (number << _ADDRESS_BITS | extent.start + skipped)
        if lanes is not None:
            index = index * lanes
        if self._may_misalign and np.bitwise_or.reduce(index, None) % width:
            return None
        if extent.steps and extent.in_gap(index + skipped, width).any(where=_or_all(lanes)):
            return None
        index >>= width.bit_length() - 1
        if int(unsigned(index).max()) >= len(cells):
            return None
        if writing:
            call = self._call
            (call.written if extent.is_argument else call.written_elsewhere).add(extent.name)
        if writing and not extent.writable:
            raise Undecidable(
                f"it writes through an address to {extent.name}, which is not among the "
                "arguments; pass that tensor too, so that it can be copied and compared"
            )
        return Place(cells, index, lanes, extent)

    def _by_tensor(
        self, pointers: Array, lanes: Array, width: int, writing: bool
    ) -> Iterator[Place]:
        numbers = (pointers + _HALF) >> _ADDRESS_BITS
        for number in np.unique(numbers[lanes]).tolist():
            group = lanes & (numbers == number)
            if not 0 < number < len(self._extents):
                found = self._found(pointers, group, width, writing)
                yield from self._by_tensor(found, group, width, writing)
            elif place := self._within(number, pointers, group, width, writing):
                yield place
            else:
                extent = self._extents[number]
                offsets = pointers - (number << _ADDRESS_BITS | extent.start)
                raise _stray_access(extent, offsets, group, width, writing)

    def _found(self, pointers: Array, lanes: Array, width: int, writing: bool) -> Array:
        """Tag pointers of unknown origin."""
        if not self._searched:  # A table may point to a tensor that was not declared.
            self._searched = True
            self.pointers_from(pointers)
            assert self._spans is not None
            self._spans += live_spans(address_candidates(self._call.arguments.values()))
        placed = self.pointers_from(np.where(lanes, pointers, 0))
        lost = lanes & (placed <= _ADDRESS_MASK)
        if lost.any():
            address = int(unsigned(pointers[lost])[0])
            message = f"{_access(width, writing)} at {self._place(address)}"
            raise LaneError(OutOfBounds(message), lost)
        return placed

    def _place(self, address: int) -> str:
        def distance(span: Span) -> int:
            return max(span.start - address, address - span.end)

        nearest = min(self._spans or (), key=distance, default=None)
        if nearest is None or distance(nearest) > max(nearest.end - nearest.start, 4096):
            return f"address {address:#x}, which lies in no tensor"
        size = nearest.end - nearest.start
        return f"byte offset {address - nearest.start} of {nearest.name}, which has {size} bytes"


def _or_all(lanes: Array | None) -> Array | bool:
    return True if lanes is None else lanes


def _access(width: int, writing: bool) -> str:
    return f"{'writes' if writing else 'reads'} {width} byte{'s' * (width > 1)}"


def _stray_access(
    extent: Extent, offsets: Array, lanes: Array, width: int, writing: bool
) -> LaneError:
    reasons = {
        f"which has {extent.size} bytes": (offsets < 0) | (offsets > extent.size - width),
        "in a gap between the elements of that view": extent.in_gap(offsets, width),
        f"at an address that is not a multiple of {width}": (offsets + extent.start) % width != 0,
    }
    why, wrong = next((why, bad & lanes) for why, bad in reasons.items() if (bad & lanes).any())
    place = f"byte offset {offsets[wrong][0]} of {extent.title}"
    return LaneError(OutOfBounds(f"{_access(width, writing)} at {place}, {why}"), wrong)

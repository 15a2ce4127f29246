"""Exact bounds checks for an interpreted launch.

The top bits of a pointer number the tensor that it was derived from. An access is checked against
that tensor alone, which also catches a jump into another argument or into a gap in a view.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from vkpass.compat.triton_launches import KernelCall
from vkpass.kernels.addresses import Span, address_candidates, live_spans, reachable_spans
from vkpass.results import OutOfBounds, Undecidable

_ADDRESS_BITS = 52
_SHIFT = np.uint64(_ADDRESS_BITS)
_ADDRESS_MASK = np.uint64((1 << _ADDRESS_BITS) - 1)
_HALF = np.uint64(1 << (_ADDRESS_BITS - 1))
_MOST_EXTENTS = 1 << (64 - _ADDRESS_BITS)


@dataclass
class _Extent:
    name: str
    start: int
    size: int
    steps: tuple[tuple[int, int], ...] = ()
    """For a view with gaps: the stride in bytes and the length of each dimension, outermost first.
    The last is a run of bytes."""
    is_argument: bool = True
    writable: bool = True

    def outside(self, offsets: np.ndarray, width: int) -> np.ndarray:
        wrong = (offsets < 0) | (offsets > self.size - width)
        if self.steps:
            for stride, length in self.steps[:-1]:
                index, offsets = np.divmod(offsets, stride)
                wrong |= index >= length
            wrong |= offsets > self.steps[-1][1] - width
        return wrong


def _extent_of(name: str, tensor: torch.Tensor) -> _Extent:
    if tensor.numel() == 0:
        return _Extent(name, tensor.data_ptr(), 0)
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
    return _Extent(name, tensor.data_ptr(), size, gaps)


class LaunchMemory:
    """The memory that one launch may access. It records the launch's writes on the call."""

    def __init__(self, call: KernelCall) -> None:
        self._call = call
        self._extents = [_Extent("nothing", 0, 0)]  # number 0 is for pointers of unknown origin
        self._numbers: dict[str | int, int] = {}
        self._spans: list[Span] | None = None
        self._searched = False

    def _number(self, key: str | int, extent: _Extent) -> int:
        if key not in self._numbers:
            if len(self._extents) == _MOST_EXTENTS:
                raise Undecidable(f"it reaches more than {_MOST_EXTENTS - 1} tensors")
            self._numbers[key] = len(self._extents)
            self._extents.append(extent)
        return self._numbers[key]

    def pointer_to(self, argument: str) -> int:
        extent = _extent_of(argument, self._call.tensors[argument])
        return self._number(argument, extent) << _ADDRESS_BITS | extent.start

    def addresses_of(self, pointers: np.ndarray) -> np.ndarray:
        return pointers & _ADDRESS_MASK

    def pointers_from(self, addresses: np.ndarray) -> np.ndarray:
        """Tag each address with the number of the storage that it lies in, if that is known."""
        if self._spans is None:
            arguments = (Span.of(name, tensor) for name, tensor in self._call.tensors.items())
            self._spans = [*reachable_spans(), *arguments]
        # An impossibly large address becomes null, so that its top bits are not read as a tag.
        pointers = np.where(addresses < _HALF, addresses, np.uint64(0))
        for span in self._spans:
            inside = (pointers >= span.start) & (pointers < span.end)
            if inside.any():
                size = span.end - span.start
                extent = _Extent(span.name, span.start, size, (), False, span.writable)
                pointers[inside] |= np.uint64(self._number(span.start, extent)) << _SHIFT
        return pointers

    def check(self, pointers: np.ndarray, width: int, *, writing: bool) -> None:
        for number, group in _by_extent(pointers):
            if not 0 < number < len(self._extents):
                self._check_unknown(group, width, writing)
                continue
            extent = self._extents[number]
            offsets = (group - np.uint64(number << _ADDRESS_BITS | extent.start)).view(np.int64)
            wrong = extent.outside(offsets, width)
            if wrong.any():
                raise OutOfBounds(_describe(extent, int(offsets[wrong][0]), width, writing))
            if writing:
                call = self._call
                (call.written if extent.is_argument else call.written_elsewhere).add(extent.name)
            if writing and not extent.writable:
                raise Undecidable(
                    f"it writes through an address to {extent.name}, which is not among the "
                    "arguments; pass that tensor too, so that it can be copied and compared"
                )

    def _check_unknown(self, pointers: np.ndarray, width: int, writing: bool) -> None:
        if not self._searched:  # A table may point to a tensor that was not declared.
            self._searched = True
            self.pointers_from(pointers)
            assert self._spans is not None
            self._spans += live_spans(address_candidates(self._call.arguments.values()))
        placed = self.pointers_from(pointers)
        lost = placed <= _ADDRESS_MASK
        if lost.any():
            access, address = _access(width, writing), int(pointers[lost][0])
            raise OutOfBounds(f"{access} at {self._place(address)}")
        self.check(placed, width, writing=writing)

    def _place(self, address: int) -> str:
        def distance(span: Span) -> int:
            return max(span.start - address, address - span.end)

        nearest = min(self._spans or (), key=distance, default=None)
        if nearest is None or distance(nearest) > max(nearest.end - nearest.start, 4096):
            return f"address {address:#x}, which lies in no tensor"
        size = nearest.end - nearest.start
        return f"byte offset {address - nearest.start} of {nearest.name}, which has {size} bytes"


def _by_extent(pointers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    if pointers.size == 0:
        return
    numbers = (pointers + _HALF) >> _SHIFT
    if (numbers == numbers[0]).all():
        yield int(numbers[0]), pointers
    else:
        yield from ((int(number), pointers[numbers == number]) for number in np.unique(numbers))


def _access(width: int, writing: bool) -> str:
    return f"{'writes' if writing else 'reads'} {width} byte{'s' * (width > 1)}"


def _describe(extent: _Extent, offset: int, width: int, writing: bool) -> str:
    name = f"argument {extent.name}" if extent.is_argument else extent.name
    in_gap = 0 <= offset <= extent.size - width
    why = (
        "in a gap between the elements of that view" if in_gap else f"which has {extent.size} bytes"
    )
    return f"{_access(width, writing)} at byte offset {offset} of {name}, {why}"

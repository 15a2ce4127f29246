"""Tables of addresses: int64 or uint64 tensors whose elements point into other tensors."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from vkpass.compat.core import no_dispatch_modes
from vkpass.values.example import describe

_ADDRESS_DTYPES = (torch.int64, torch.uint64)
_LOWEST_ADDRESS = 1 << 20


@dataclass(frozen=True)
class Span:
    """The address range of a storage. It keeps the storage alive."""

    name: str
    start: int
    end: int
    storage: torch.UntypedStorage = field(repr=False, compare=False)
    writable: bool = True

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, *, writable: bool = True) -> "Span":
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        return cls(name, start, start + storage.nbytes(), storage, writable)


def _has_memory(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.layout == torch.strided and not value.is_meta and value.numel() > 0


def _may_hold_addresses(value: Any) -> bool:
    return _has_memory(value) and value.dtype in _ADDRESS_DTYPES


_reachable: list[dict[str, torch.Tensor]] = []


@contextmanager
def reachable(tensors: Mapping[str, Any] | Iterable[Any]) -> Iterator[dict[str, torch.Tensor]]:
    """Name the tensors that kernels may write through addresses. Yields a dict to add more to.

    Outside such a block a table may point to any live tensor. Inside, a write to another tensor
    raises `Undecidable`, because nothing would compare it.
    """
    named = tensors if isinstance(tensors, Mapping) else _numbered(tensors)
    group = {name: tensor for name, tensor in named.items() if _has_memory(tensor)}
    _reachable.append(group)
    try:
        yield group
    finally:
        _reachable[:] = [other for other in _reachable if other is not group]


def _numbered(values: Iterable[Any]) -> dict[str, Any]:
    return {f"input {position}": value for position, value in enumerate(values)}


def reachable_spans() -> list[Span]:
    groups = reversed(_reachable)
    return [Span.of(name, tensor) for group in groups for name, tensor in group.items()]


def address_candidates(values: Iterable[Any]) -> np.ndarray:
    """The sorted numbers among these tensors and integers that are large enough to be addresses."""
    found = [np.empty(0, np.int64)]
    with no_dispatch_modes():
        for value in values:
            if _may_hold_addresses(value):
                numbers = value.detach().view(torch.int64)
                found.append(numbers[numbers >= _LOWEST_ADDRESS].cpu().numpy())
            elif isinstance(value, int) and _LOWEST_ADDRESS <= value < 2**63:
                found.append(np.array([value]))
    return np.unique(np.concatenate(found))


def _points_into(candidates: np.ndarray, span: Span) -> bool:
    first, last = np.searchsorted(candidates, (span.start, span.end))
    return bool(first < last)


def live_spans(candidates: np.ndarray) -> list[Span]:
    """The storages of all the CPU tensors in the process that these addresses point into. Slow."""
    spans: dict[int, Span] = {}
    for value in gc.get_objects() if candidates.size else ():
        if _has_memory(value) and value.is_cpu:
            name = f"a {str(value.dtype).removeprefix('torch.')} tensor {tuple(value.shape)}"
            try:
                span = Span.of(name, value, writable=not _reachable)
            except RuntimeError:  # a wrapper, such as functorch's, has no storage
                continue
            if _points_into(candidates, span):
                spans.setdefault(span.start, span)
    return list(spans.values())


def address_tables(values: Sequence[Any]) -> list[int]:
    """The positions of the tensors that hold an address inside one of `values`."""
    tables = {i: address_candidates([v]) for i, v in enumerate(values) if _may_hold_addresses(v)}
    tables = {position: found for position, found in tables.items() if found.size}
    spans = [Span.of("", value) for value in values if tables and _has_memory(value)]
    return [i for i, found in tables.items() if any(_points_into(found, span) for span in spans)]


class Relocation:
    """Maps addresses in some tensors to the same places in their copies, and back.

    A copy must have the layout of its original, and copies must share storage as the originals do.
    Values that are not tensors are passed over.
    """

    def __init__(self, originals: Sequence[Any], copies: Sequence[Any]) -> None:
        self._copies = list(copies)
        self._moves: dict[Span, int] = {}
        for original, copy in zip(originals, copies, strict=True):
            if _has_memory(original) and _has_memory(copy):
                source, target = Span.of("", original), Span.of("", copy)
                distance = copy.data_ptr() - original.data_ptr()
                start = max(source.start, target.start - distance)
                end = min(source.end, target.end - distance)
                self._moves[Span("", start, end, source.storage)] = distance

    def apply(self) -> "Relocation":
        """Make the tables among the copies point into the copies. They change in place."""
        for copy in self._copies:
            moved = self._moved(copy, back=False)
            if moved is not copy:
                # An expanded tensor cannot be written, so index one element of each repeat.
                once = tuple(slice(None) if stride else slice(1) for stride in copy.stride())
                with no_dispatch_modes():
                    copy.data[once] = moved[once]
        return self

    def restored(self, value: Any) -> Any:
        """`value` with its addresses mapped back to the originals, or itself if it holds none."""
        return self._moved(value, back=True)

    def _moved(self, value: Any, *, back: bool) -> Any:
        candidates = address_candidates([value]) if _may_hold_addresses(value) else np.empty(0)
        moves = [
            (Span("", s.start + d, s.end + d, s.storage), -d) if back else (s, d)
            for s, d in (self._moves.items() if candidates.size else ())
        ]
        moves = [(span, d) for span, d in moves if d and _points_into(candidates, span)]
        if not moves:
            return value
        with no_dispatch_modes():
            moved = numbers = value.detach().view(torch.int64)
            for span, distance in moves:
                inside = (numbers >= span.start) & (numbers < span.end)
                moved = torch.where(inside, numbers + distance, moved)
            return moved.view(value.dtype)


def escaping_table(tensors: Mapping[str, torch.Tensor]) -> str | None:
    """An error message if one of `tensors` holds the address of a tensor that is not among them.

    A run on copies would write to that tensor of the user's, and nothing would compare it.
    """
    for name, table in tensors.items():
        outside = address_candidates([table])
        outside = _claim(outside, tensors.values())[0]
        if outside.size:
            unclaimed, pool = _claim(outside, gc.get_objects())
            if not unclaimed.size:  # otherwise these are just large numbers
                return (
                    f"{name} holds the address of a tensor {describe(pool)} that is not among the "
                    "arguments; pass that tensor too, so that it can be copied and compared"
                )
    return None


def _claim(addresses: np.ndarray, values: Iterable[object]) -> tuple[np.ndarray, object]:
    """The addresses that lie in none of `values`, and one value that some do lie in."""
    claimant = None
    for value in values:
        if not addresses.size:
            break
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            continue
        try:
            span = Span.of("", value)  # type: ignore[arg-type]
        except (RuntimeError, NotImplementedError):  # it has no storage
            continue
        first, last = np.searchsorted(addresses, (span.start, span.end))
        if span.start and first < last:
            addresses, claimant = np.delete(addresses, slice(first, last)), value
    return addresses, claimant

"""Predicates on sizes and strides. Each is true only when certain, and none adds a guard."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as surely

from vkpass.compat.shapes import size_hint

Size = Any
"""An int or a `SymInt`."""


def equal(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(x is y or surely(x == y) for x, y in zip(a, b, strict=True))


def same_type(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and equal(a.shape, b.shape)


def same_strides(a: Tensor, b: Tensor) -> bool:
    return same_type(a, b) and equal(a.stride(), b.stride())


def same_offset(a: Tensor, b: Tensor) -> bool:
    return surely(a.storage_offset() == b.storage_offset())


def same_layout(a: Tensor, b: Tensor) -> bool:
    return same_strides(a, b) and same_offset(a, b)


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Like `same_layout`, but the stride of a dimension of size 1 does not count."""
    strides = zip(a.shape, a.stride(), b.stride(), strict=False)
    return (
        same_type(a, b)
        and same_offset(a, b)
        and all(surely(x == y) or surely(size == 1) for size, x, y in strides)
    )


def as_slice(view: Tensor, tensor: Tensor) -> tuple[int, int, int] | None:
    """The dimension, start and end, if `view` is a slice of `tensor` with fixed bounds."""
    if view.dtype != tensor.dtype or not equal(view.stride(), tensor.stride()):
        return None
    differing = [i for i in range(view.dim()) if not surely(view.shape[i] == tensor.shape[i])]
    if len(differing) != 1:
        return None
    (dim,) = differing
    gap, stride = view.storage_offset() - tensor.storage_offset(), view.stride(dim)
    start, size = (size_hint(gap) or 0) // (size_hint(stride) or 1), size_hint(view.shape[dim]) or 0
    fits = start >= 0 and surely(start + size <= tensor.shape[dim])
    is_fixed = surely(gap == start * stride) and surely(view.shape[dim] == size)
    return (dim, start, start + size) if fits and is_fixed else None


def _dimensions(tensor: Tensor) -> list[tuple[Size, Size]]:
    """(size, stride) pairs, innermost first. The order is a guess that callers must check."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return sorted((p for p in pairs if not surely(p[0] == 1)), key=lambda p: size_hint(p[1]) or 0)


def _span(dimensions: Iterable[tuple[Size, Size]]) -> Size:
    return 1 + sum((size - 1) * stride for size, stride in dimensions)


def end_of(tensor: Tensor) -> Size:
    """One past the last element of its storage that a tensor reaches."""
    if surely(tensor.numel() == 0):
        return 0
    return tensor.storage_offset() + _span(_dimensions(tensor))


def has_distinct_elements(tensor: Tensor) -> bool:
    reach = 1
    for size, stride in _dimensions(tensor):
        if not surely(stride >= reach):
            return False
        reach = size * stride
    return True


def is_whole(tensor: Tensor) -> bool:
    """True if the elements fill the start of the storage, in some order, with no gap."""
    reach = 1
    for size, stride in _dimensions(tensor):
        if not surely(stride == reach):
            return False
        reach = size * stride
    return surely(tensor.storage_offset() == 0)


def stays_inside(view: Tensor, tensor: Tensor) -> bool:
    """True if an `as_strided` view, which addresses the storage, reaches only `tensor`."""
    same_size = view.element_size() == tensor.element_size()
    return same_size and is_whole(tensor) and surely(end_of(view) <= tensor.numel())


def disjoint(a: Tensor, b: Tensor) -> bool:
    """True if two views of one storage share no element."""
    return a.element_size() == b.element_size() and (_precedes(a, b) or _precedes(b, a))


def _precedes(a: Tensor, b: Tensor) -> bool:
    """True if `a` ends before `b` starts, in the storage or in each of its rows."""
    if surely(end_of(a) <= b.storage_offset()):
        return True
    gap = b.storage_offset() - a.storage_offset()
    for _, row in _dimensions(a):
        if surely(row > 1):
            start = gap % row if isinstance(gap, int) and isinstance(row, int) else gap
            if surely(_span_in_row(a, row) <= start) and surely(
                start + _span_in_row(b, row) <= row
            ):
                return True
    return False


def _span_in_row(tensor: Tensor, row: Size) -> Size:
    return _span(pair for pair in _dimensions(tensor) if not surely(pair[1] % row == 0))

"""Strides that matter, and which tensors share memory."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, TypeVar

from torch import Tensor

from vkpass.compat.core import storage_id
from vkpass.values.tensors import covered_bytes, extent, is_strided

Key = TypeVar("Key")


def significant_strides(tensor: Tensor) -> tuple[int | None, ...]:
    """The strides, with None for dimensions of size 1. An empty tensor has none that matter."""
    if not is_strided(tensor) or tensor.numel() == 0:
        return ()
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(step if size > 1 else None for size, step in pairs)


def view_key(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tensors that view the same part of one storage in the same way."""
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _span(tensor: Tensor) -> tuple[int, int]:
    start, width = int(tensor.storage_offset()), tensor.element_size()
    return start * width, extent(tensor.shape, tensor.stride(), start) * width


def overlap(left: Tensor, right: Tensor) -> bool:
    """For two tensors of one storage: true if some byte belongs to both."""
    (left_start, left_end), (right_start, right_end) = _span(left), _span(right)
    if left_end <= right_start or right_end <= left_start:
        return False
    if left_start == right_start or (left.is_contiguous() and right.is_contiguous()):
        return True
    return bool((covered_bytes([left]) & covered_bytes([right])).any())


def sharing_pairs(named: Mapping[Key, Any]) -> set[tuple[Key, Key]]:
    """The keys of each two tensors that overlap in memory."""
    groups: dict[int, list[Key]] = {}
    for name, value in named.items():
        if is_strided(value) and value.numel():
            groups.setdefault(storage_id(value), []).append(name)
    pairs = (pair for names in groups.values() for pair in combinations(names, 2))
    return {(first, second) for first, second in pairs if overlap(named[first], named[second])}

"""Inputs at other sizes. Their values are cropped or repeated, so they stay valid."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vkpass.compat.core import storage_id
from vkpass.values.example import Example
from vkpass.values.sizes import Assignment, SymbolicLayout, evaluate
from vkpass.values.tensors import by_storage, copy_autograd_flags, extent, is_strided

MOST_ELEMENTS = 1 << 22
MOST_GROWTH = 4
"""A resized tensor may have `MOST_ELEMENTS`, or this many times as many as the user's."""


class TooLarge(ValueError):
    """A change would make a tensor far larger than the user's."""


def check_growth(tensor: Tensor, shape: Sequence[int]) -> None:
    if math.prod(shape) > max(MOST_ELEMENTS, MOST_GROWTH * tensor.numel()):
        raise TooLarge(f"a tensor of shape {list(shape)} is too large to try")


def packed(tensor: Tensor) -> Tensor:
    """A contiguous copy."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def without_repeats(tensor: Tensor) -> Tensor:
    """A view with each expanded dimension cut to size 1, so that it can be written."""
    if all(tensor.stride()):
        return tensor.detach()
    return tensor.detach()[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def refitted(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The same values, cropped or repeated to fill `shape`, which may have another rank."""
    check_growth(tensor, shape)
    data = tensor.detach()
    if not data.numel():
        return data.new_zeros(tuple(shape))
    while data.dim() > len(shape):
        data = data[0]
    return packed(_tiled(data.reshape((1,) * (len(shape) - data.dim()) + data.shape), shape))


def in_layout_of(original: Tensor, data: Tensor) -> Tensor:
    """A copy of `data` with the dimension order, gaps, expansions and offset of `original`."""
    strides, old_reach, reach = [0] * data.dim(), 1, 1
    for dim in sorted(range(data.dim()), key=lambda dim: (original.stride(dim), -dim)):
        if step := original.stride(dim):
            strides[dim] = reach + (step > old_reach)
            old_reach, reach = step * original.shape[dim], strides[dim] * data.shape[dim]
    offset = min(int(original.storage_offset()), 1)
    result = refitted(data.flatten(), [offset + reach]).as_strided(data.shape, strides, offset)
    target = without_repeats(result)
    target.copy_(data[tuple(map(slice, target.shape))])
    return result


def resized(example: Example, assignment: Assignment) -> list[Any] | None:
    """The example's values at other dynamic sizes. None if they would be too large or overlap."""
    assert example.sizes is not None
    described = list(zip(example.values, example.sizes.inputs, strict=True))
    layouts = {
        id(value): symbolic.at(assignment)
        if isinstance(symbolic, SymbolicLayout)
        else (list(value.shape), list(value.stride()), value.storage_offset())
        for value, symbolic in described
        if is_strided(value)
    }
    groups = by_storage(example.values)
    needed = {
        key: max(extent(*layouts[id(tensor)]) * tensor.element_size() for tensor in group)
        for key, group in groups.items()
    }
    had = sum(group[0].untyped_storage().nbytes() for group in groups.values())
    if sum(needed.values()) > max(MOST_GROWTH * had, MOST_ELEMENTS):
        return None
    storages = {
        key: torch.zeros(needed[key], dtype=torch.uint8, device=group[0].device).untyped_storage()
        for key, group in groups.items()
    }
    values = []
    for value, symbolic in described:
        if not is_strided(value):
            values.append(value if symbolic is None else evaluate(symbolic, assignment))
            continue
        sizes, strides, offset = layouts[id(value)]
        made = value.new_empty(0).detach().set_(storages[storage_id(value)], offset, sizes, strides)
        if _may_overlap(made) and not _may_overlap(value):
            return None
        if made.numel() and value.numel():
            target = without_repeats(made)
            target.copy_(_tiled(value.detach(), target.shape))
        values.append(copy_autograd_flags(made, value))
    return values


def _tiled(data: Tensor, shape: Sequence[int]) -> Tensor:
    for dim, size in enumerate(shape):
        picks = torch.arange(size, device=data.device) % data.shape[dim]
        data = data[(slice(None),) * dim + (picks,)]
    return data


def _may_overlap(tensor: Tensor) -> bool:
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step:
            if step < reach:
                return True
            reach += step * (size - 1)
    return False

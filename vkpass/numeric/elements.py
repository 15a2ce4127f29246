"""Reading the elements of a tensor of any dtype, for comparison."""

from typing import Any

import torch
from torch import Tensor

from vkpass.values.tensors import as_words, is_packed


def tensor_or_none(value: Any) -> Tensor | None:
    return as_tensor(value) if isinstance(value, Tensor | float) else None


def as_tensor(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def as_real(tensor: Tensor) -> Tensor:
    """Float64 for floats, with complex numbers as pairs. Integers stay exact."""
    tensor = as_pairs(tensor)
    return tensor.double() if tensor.is_floating_point() else tensor


def as_pairs(tensor: Tensor) -> Tensor:
    """A view with complex numbers as pairs, and packed floats as bytes."""
    if is_packed(tensor.dtype):
        return tensor.view(torch.uint8)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def comparable(tensor: Tensor) -> Tensor:
    """Like `as_real`, but with no copy where torch can compute in the tensor's own dtype."""
    tensor = as_pairs(tensor)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def unequal_bits(reference: Tensor, candidate: Tensor) -> Tensor:
    """The elements whose bits differ, in the shape of `as_pairs`. All NaNs are equal."""
    differs = as_words(reference) != as_words(candidate)
    if reference.is_floating_point() or reference.is_complex():
        differs &= ~(comparable(reference).isnan() & comparable(candidate).isnan())
    return differs

"""Inputs for changed programs. They stay close to the user's values, which are valid."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MOST_ELEMENTS = 1 << 22
MOST_GROWTH = 4
"""A changed tensor may have `MOST_ELEMENTS`, or this many times those of the user's."""


class TooLarge(ValueError):
    """A change would make a tensor far larger than the user's."""


def _check_growth(tensor: Tensor, shape: Sequence[int]) -> None:
    if math.prod(shape) > max(MOST_ELEMENTS, MOST_GROWTH * tensor.numel()):
        raise TooLarge(f"a tensor of shape {list(shape)} is too large to try")


def dressed(data: Tensor, like: Tensor) -> Tensor:
    """`data` as a leaf that is a parameter, and needs a gradient, if `like` does."""
    needs_gradient = like.requires_grad and data.is_floating_point()
    if isinstance(like, torch.nn.Parameter):
        return torch.nn.Parameter(data.detach(), requires_grad=needs_gradient)
    return data.detach().requires_grad_(needs_gradient)


def packed(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def refitted(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The same values, cropped or repeated to fill `shape`."""
    _check_growth(tensor, shape)
    data = tensor.detach()
    if not data.numel():
        return data.new_zeros(tuple(shape))
    while data.dim() > len(shape):
        data = data[0]
    data = data.reshape((1,) * (len(shape) - data.dim()) + data.shape)
    for dim, size in enumerate(shape):
        picks = torch.arange(size, device=data.device) % data.shape[dim]
        data = data[(slice(None),) * dim + (picks,)]
    return packed(data)


def in_layout_of(original: Tensor, data: Tensor) -> Tensor:
    """`data`, of other sizes, with the order, gaps, repeats and offset that `original` has."""
    strides, old_reach, reach = [0] * data.dim(), 1, 1
    for dim in sorted(range(data.dim()), key=lambda dim: (original.stride(dim), -dim)):
        if step := original.stride(dim):
            strides[dim] = reach + (step > old_reach)
            old_reach, reach = step * original.shape[dim], strides[dim] * data.shape[dim]
    offset = min(int(original.storage_offset()), 1)
    result = refitted(data.flatten(), [offset + reach]).as_strided(data.shape, strides, offset)
    distinct(result).copy_(data[tuple(slice(None) if step else slice(1) for step in strides)])
    return result


def distinct(tensor: Tensor) -> Tensor:
    """An expanded tensor without its repeats, so that it can be written."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    data = tensor.detach()
    if data.is_floating_point() and not (dtype.is_floating_point or dtype.is_complex):
        data = (data.float().nan_to_num(0, 0, 0) * 3).round()
    return data.to(dtype)


def similar(tensor: Tensor, shape: Sequence[int] | None = None, seed: int = 0) -> Tensor:
    """Other floats, which are positive if all of `tensor` is. Integers may be indices, and stay."""
    shape = tensor.shape if shape is None else shape
    _check_growth(tensor, shape)
    if not tensor.is_floating_point():
        return refitted(tensor, shape)
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(tuple(shape), generator=generator, device="cpu")
    positive = not tensor.is_meta and bool((tensor.detach().float() > 0).all())
    device = "cpu" if tensor.is_meta else tensor.device
    return ((noise * 0.4).exp() if positive else noise).to(device, tensor.dtype)


def _transposed(tensor: Tensor) -> Tensor:
    return packed(tensor.transpose(0, -1)).transpose(0, -1)


def _channels_last(tensor: Tensor) -> Tensor:
    return packed(tensor.movedim(1, -1)).movedim(-1, 1)


def _sliced(tensor: Tensor) -> Tensor:
    return refitted(tensor, (*tensor.shape[:-1], tensor.shape[-1] + 3))[..., : tensor.shape[-1]]


def _stepped(tensor: Tensor) -> Tensor:
    return packed(tensor.unsqueeze(-1).expand(*tensor.shape, 2))[..., 0]


def _offset(tensor: Tensor) -> Tensor:
    return packed(tensor.expand(2, *tensor.shape))[1]


def _expanded(tensor: Tensor) -> Tensor:
    return packed(tensor[:1]).expand(tensor.shape)


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": _transposed,
    "channels last": _channels_last,
    "expanded": _expanded,
    "sliced": _sliced,
    "offset": _offset,
    "stepped": _stepped,
}
"""All but "expanded" keep the values."""

LEAST_RANKS = dict.fromkeys(LAYOUTS, 1) | {"transposed": 2, "channels last": 3}

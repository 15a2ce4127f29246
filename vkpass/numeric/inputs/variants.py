"""Variants of one tensor for a mutated program: other values, another dtype or another layout."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vkpass.numeric.inputs.resizing import check_growth, packed, refitted


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    data = tensor.detach()
    if data.is_floating_point() and not (dtype.is_floating_point or dtype.is_complex):
        data = (data.float().nan_to_num(0, 0, 0) * 3).round()
    return data.to(dtype)


def similar(tensor: Tensor, shape: Sequence[int] | None = None, seed: int = 0) -> Tensor:
    """New floats, positive if all of `tensor` is. Integers are kept, as they may be indices."""
    shape = tensor.shape if shape is None else shape
    check_growth(tensor, shape)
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
"""Each gives a tensor another layout. All but "expanded" keep its values."""

LEAST_RANKS = dict.fromkeys(LAYOUTS, 1) | {"transposed": 2, "channels last": 3}

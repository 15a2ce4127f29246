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


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": lambda t: packed(t.transpose(0, -1)).transpose(0, -1),
    "channels last": lambda t: packed(t.movedim(1, -1)).movedim(-1, 1),
    "expanded": lambda t: packed(t[:1]).expand(t.shape),
    "sliced": lambda t: refitted(t, (*t.shape[:-1], t.shape[-1] + 3))[..., : t.shape[-1]],
    "offset": lambda t: packed(t.expand(2, *t.shape))[1],
    "stepped": lambda t: packed(t.unsqueeze(-1).expand(*t.shape, 2))[..., 0],
}
"""Each gives a tensor another layout. All but "expanded" keep its values."""

LEAST_RANKS = dict.fromkeys(LAYOUTS, 1) | {"transposed": 2, "channels last": 3}

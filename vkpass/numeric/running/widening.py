"""Convert a call to float64, and back to narrower dtypes for an op that cannot take that."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from vkpass.compat.core import pytree, storage_id
from vkpass.ops.effects import is_custom
from vkpass.values.tensors import (
    by_storage,
    is_packed,
    is_strided,
    tensors_in,
    view_like,
    whole_storage,
)

_KEEP_FP8 = ContextVar("keep_fp8", default=False)


class NotPromotable(Exception):
    """The bits of a float are read as something else, so a wider float cannot replace it."""


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1 and not is_packed(dtype)


@contextmanager
def fp8_kept() -> Iterator[None]:
    """Within this block, a float64 run widens every float but fp8."""
    token = _KEEP_FP8.set(True)
    try:
        yield
    finally:
        _KEEP_FP8.reset(token)


def widest(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    stays = not dtype.is_floating_point or is_packed(dtype) or (is_fp8(dtype) and _KEEP_FP8.get())
    return dtype if stays else torch.float64


def single(dtype: torch.dtype) -> torch.dtype:
    return {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(dtype, dtype)


def converted_storage(group: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A copy of the group's storage, element for element in another dtype."""
    if all(tensor.dtype == dtype for tensor in group):
        return whole_storage(group[0]).clone()
    if len({tensor.dtype for tensor in group}) > 1:
        raise NotPromotable("one storage is viewed as two dtypes")
    return whole_storage(group[0], group[0].dtype).to(dtype, copy=True)


def widened_storage(group: list[Tensor]) -> Tensor:
    if all(widest(tensor.dtype) == tensor.dtype for tensor in group):
        return whole_storage(group[0]).clone()
    return converted_storage(group, widest(max(group, key=Tensor.is_floating_point).dtype))


def widen(value: Any, keep: Collection[int] = ()) -> Any:
    """Widen each float dtype and tensor in `value`, except the tensors whose `id` is in `keep`."""
    if isinstance(value, Tensor):
        dtype = widest(value.dtype)
        return value if dtype == value.dtype or id(value) in keep else value.to(dtype)
    if isinstance(value, torch.dtype):
        return widest(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [widen(item, keep) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: widen(item, keep) for key, item in value.items()}
    return value


@contextmanager
def integers_promoted_widely(op: Any, arguments: Any) -> Iterator[None]:
    """Make float64 the default dtype, which an integer tensor times a Python float gets."""
    default = torch.get_default_dtype()
    if not is_custom(op) and not all(map(Tensor.is_floating_point, tensors_in(arguments))):
        torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def call_narrowed(
    call: Callable[[Any], Any], arguments: Any, dtypes: Iterator[torch.dtype], writes: Any
) -> Any:
    """Make the call on copies in `dtypes`, copy back what it wrote, and widen its results."""
    tensors = list(tensors_in(arguments))
    wanted = {id(tensor): dtype for tensor, dtype in zip(tensors, dtypes, strict=False)}
    flats: dict[int, Tensor] = {}
    for key, group in by_storage(tensors).items():
        dtype = wanted.get(id(group[0]), group[0].dtype)
        if dtype != group[0].dtype:
            flats[key] = converted_storage(group, dtype)

    def narrowed(tensor: Tensor) -> Tensor:
        changes = is_strided(tensor) and storage_id(tensor) in flats
        return view_like(flats[storage_id(tensor)], tensor) if changes else tensor

    result = call(pytree.tree_map_only(Tensor, narrowed, arguments))
    written: Mapping[int, list[Tensor]] = by_storage(tensors_in(writes))
    homes = {}
    for key in written.keys() & flats.keys():
        home = whole_storage(written[key][0], written[key][0].dtype)
        # Only what the call changed, so that the rest of the storage is not rounded.
        after = flats[key].to(home.dtype)
        home.copy_(torch.where(after == home.to(flats[key].dtype).to(home.dtype), home, after))
        homes[storage_id(flats[key])] = home

    def widened(tensor: Tensor) -> Tensor:
        home = homes.get(storage_id(tensor)) if is_strided(tensor) else None
        return widen(tensor) if home is None else view_like(home, tensor)

    return pytree.tree_map_only(Tensor, widened, result)

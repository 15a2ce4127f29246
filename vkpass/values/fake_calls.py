"""Remember the fake results of calls, as layers and ranks repeat them and fake kernels are slow.

torch's own cache loses aliasing. Here a result shares memory with its operands, and with the other
results, as it did the first time.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vkpass.compat.core import FakeTensor, pytree, storage_id
from vkpass.compat.fakes import fake_over


class _Layout(NamedTuple):
    storage: int
    """Storages are numbered in order of appearance, those of the operands first."""
    nbytes: int
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


_Leaf = _Layout | int | None
"""A new tensor, the position of an operand that is returned itself, or None."""


class FakeCalls:
    def __init__(self, mode: Any) -> None:
        self._mode = mode
        self._known: dict[Hashable, tuple[list[_Leaf], Any]] = {}

    def result(self, call: Hashable, operands: Sequence[Any], compute: Callable[[], Any]) -> Any:
        """`call` identifies everything about the call except the values of its `operands`."""
        storages: dict[int, int] = {}
        layouts = [_layout(operand, storages) for operand in operands]
        if None in layouts:
            return compute()
        if known := self._known.get(key := (call, *layouts)):
            return self._made(*known, operands)
        leaves, structure = pytree.tree_flatten(value := compute())
        positions = {id(operand): position for position, operand in enumerate(operands)}
        recipe = [positions.get(id(leaf), _layout(leaf, storages)) for leaf in leaves]
        is_whole = all((a is None) == (b is None) for a, b in zip(leaves, recipe, strict=True))
        if is_whole and layouts == [_layout(operand, storages) for operand in operands]:
            self._known[key] = recipe, structure
        return value

    def _made(self, recipe: list[_Leaf], structure: Any, operands: Sequence[Tensor]) -> Any:
        distinct = {storage_id(operand): operand.untyped_storage() for operand in operands}
        storages, leaves = dict(enumerate(distinct.values())), list[Tensor | None]()
        for leaf in recipe:
            if not isinstance(leaf, _Layout):
                leaves.append(None if leaf is None else operands[leaf])
                continue
            if leaf.storage not in storages:
                storages[leaf.storage] = torch.UntypedStorage(leaf.nbytes, device="meta")
            leaves.append(fake_over(self._mode, storages[leaf.storage], *leaf[2:]))
        return pytree.tree_unflatten(leaves, structure)


def _layout(value: Any, storages: dict[int, int]) -> _Layout | None:
    """None unless the value is a fake tensor that its fixed layout describes in full."""
    if type(value) is not FakeTensor or value.layout != torch.strided or value.is_quantized:
        return None
    if value.constant is not None or value.is_conj() or value.is_neg() or value.is_nested:
        return None
    nbytes, offset = value.untyped_storage().nbytes(), value.storage_offset()
    sizes, strides = tuple(value.shape), value.stride()
    if any(type(number) is not int for number in (nbytes, offset, *sizes, *strides)):
        return None
    storage = storages.setdefault(storage_id(value), len(storages))
    return _Layout(storage, nbytes, int(offset), sizes, strides, value.dtype, value.device)

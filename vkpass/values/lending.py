"""Putting stand-ins in place of the user's tensors for one call."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from vkpass.values.holders import Holder
from vkpass.values.reachable import Reach
from vkpass.values.saving import MUTABLE, SavedContents, saved, undoing


@contextmanager
def lending(
    reach: Reach, surroundings: Iterable[Holder], stand_ins: Mapping[int, Tensor]
) -> Iterator[None]:
    """Replace tensors with `stand_ins`, which are keyed by `id`. On exit, restore all of `reach`.

    In the `surroundings`, only the replacement is undone.
    """
    with undoing() as stack:
        stack.callback(SavedContents(reach.holders).restore)
        for value in reach.values.values():
            if isinstance(value, MUTABLE):
                stack.callback(saved(value))
        for holder in reach.holders:
            _swap(holder, stand_ins)
        swapped = [holder for holder in surroundings if _swap(holder, stand_ins)]
        originals = {id(stand_ins[id(t)]): t for t in reach.tensors.values() if id(t) in stand_ins}
        for holder in swapped:
            stack.callback(_swap, holder, originals)
        yield


def _swap(holder: Holder, stand_ins: Mapping[int, Tensor]) -> bool:
    get = stand_ins.get
    return holder.fill([(substitute(k, get), substitute(v, get)) for k, v in holder.items()])


def substitute(value: Any, stand_in: Callable[[int], Tensor | None]) -> Any:
    """A tensor's stand-in, or a tuple with stand-ins for its tensors. Anything else as it is."""
    if isinstance(value, Tensor):
        swapped = stand_in(id(value))
        return value if swapped is None else swapped
    if isinstance(value, tuple):
        items = [substitute(item, stand_in) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value

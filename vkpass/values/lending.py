"""Putting other tensors into the user's containers for one call, and putting everything back."""

import copy
import gc
import inspect
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

from vkpass.compat.core import FakeTensor, no_dispatch_modes
from vkpass.values.reachable import Holder, Reach
from vkpass.values.tensors import tensors_in

# The values that change in place and are not tensors: how to read each, and how to write it back.
_MUTABLE: dict[Any, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    numpy.random.RandomState: (lambda rng: rng.get_state(), lambda rng, old: rng.set_state(old)),
    numpy.random.Generator: (
        lambda rng: rng.bit_generator.state,
        lambda rng, old: setattr(rng.bit_generator, "state", old),
    ),
    numpy.ndarray: (
        copy.copy,
        lambda now, old: numpy.copyto(now, old) if now.flags.writeable else None,
    ),
    bytearray: (bytes, lambda now, old: now.__setitem__(slice(None), old)),
    set: (set, lambda now, old: (now.clear(), now.update(old))),
}
GENERATORS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
MUTABLE = tuple(_MUTABLE)

_scopes: list[ExitStack] = []


@contextmanager
def undoing() -> Iterator[ExitStack]:
    """A block whose end runs what `undo_later` is given inside it."""
    with ExitStack() as stack:
        _scopes.append(stack)
        stack.callback(_scopes.remove, stack)
        yield stack


def undo_later(callback: Callable[[], Any]) -> None:
    """What was saved while tensors were lent has to be put back before those are taken back."""
    _scopes[-1].callback(callback)


def saved(value: Any) -> Callable[[], Any]:
    """For one of `MUTABLE`, a function that gives it its present contents again."""
    read, write = next(pair for kind, pair in _MUTABLE.items() if isinstance(value, kind))
    with no_dispatch_modes():
        old = read(value)
    return lambda: write(value, old)


class Contents:
    """What some containers hold now."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self._held = [(holder, holder.items()) for holder in holders]

    def restore(self) -> None:
        for holder, held in self._held:
            _fill(holder, held)

    def with_other_tensors(self) -> Iterator[tuple[Holder, list[tuple[Any, Any]]]]:
        """Each container that has gained or lost a tensor, with what it held."""
        for holder, held in self._held:
            now = holder.items()
            if _same(now, held):
                continue
            # A list that an enclosing function made, and that only grew, is that function's log.
            if holder.enclosed and isinstance(holder.table, list) and _same(now[: len(held)], held):
                continue
            old, new = ([id(t) for t in tensors_in([v for _, v in side])] for side in (held, now))
            if old != new or _objects_with_tensors(held, now) or _objects_with_tensors(now, held):
                yield holder, held

    def restore_tensors(self) -> bool:
        """True if there was something to put back.

        Other changes stay. A library may keep a registry or a flag that must not be reset.
        """
        changed = list(self.with_other_tensors())
        for holder, held in changed:
            _fill(holder, held)
        return bool(changed)

    def restore_plain(self, kinds: tuple[type, ...]) -> None:
        """Put back the entries whose old and new values are both of exactly these types."""
        for holder, held in self._held:
            before = {key: value for key, value in held if not isinstance(key, Tensor)}
            for key, value in holder.items():
                if type(value) not in kinds or isinstance(key, Tensor):
                    continue
                if key not in before:
                    if not isinstance(holder.table, list | deque):
                        del holder.table[key]
                elif type(before[key]) in kinds and before[key] is not value:
                    holder.table[key] = before[key]


def _objects_with_tensors(items: list[tuple[Any, Any]], others: list[tuple[Any, Any]]) -> bool:
    """True if an object that only `items` has, such as a layer built on first use, has tensors."""
    shared = {id(value) for _, value in others}
    objects = [v for _, v in items if id(v) not in shared and not inspect.isroutine(v)]
    return bool(Reach.of({"": objects}).tensors)


def forget_fake_results(function: Any) -> None:
    """Clear an `lru_cache` that a trace has filled, or real calls would get fake tensors."""
    # The cache has no public way to list its results.
    results = [part for part in gc.get_referents(function) if not inspect.isroutine(part)]
    if any(isinstance(t, FakeTensor) for t in Reach.of({"": results}).tensors.values()):
        function.cache_clear()


@contextmanager
def lending(
    reach: Reach, surroundings: Iterable[Holder], stand_ins: Mapping[int, Tensor]
) -> Iterator[None]:
    """Swap tensors, by `id`, for stand-ins. On exit undo that and what the block did to `reach`.

    In the `surroundings`, only the swap is undone.
    """
    with undoing() as stack:
        stack.callback(Contents(reach.holders).restore)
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
    held, get = holder.items(), stand_ins.get
    lent = [(substitute(key, get), substitute(value, get)) for key, value in held]
    if changed := not _same(lent, held):
        _fill(holder, lent)
    return changed


def substitute(value: Any, stand_in: Callable[[int], Tensor | None]) -> Any:
    """`value`, or a copy of it with stand-ins if it is a tensor or a tuple that holds some."""
    if isinstance(value, Tensor):
        swapped = stand_in(id(value))
        return value if swapped is None else swapped
    if isinstance(value, tuple):
        items = [substitute(item, stand_in) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _same(left: list[tuple[Any, Any]], right: list[tuple[Any, Any]]) -> bool:
    return len(left) == len(right) and all(
        a is b and (j is k or (not isinstance(j, Tensor | tuple) and j == k))
        for (j, a), (k, b) in zip(left, right, strict=True)
    )


def _fill(holder: Holder, items: list[tuple[Any, Any]]) -> None:
    table = holder.table
    if _same(holder.items(), items):
        return
    if isinstance(table, list | deque):
        table.clear()
        table.extend(value for _, value in items)
        return
    wanted = dict(items)
    for key in [key for key in table if key not in wanted]:
        del table[key]
    for key, value in items:
        if key not in table or table[key] is not value:
            table[key] = value

"""Saving the user's containers, memory, arrays and generators, and restoring them."""

import copy
import gc
import inspect
import random
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

from vkpass.compat.core import FakeTensor, no_dispatch_modes, storage_id
from vkpass.compat.tracing import place_of, tensor_untouched
from vkpass.values.holders import Holder, Items, same_items
from vkpass.values.reachable import Reach
from vkpass.values.tensors import is_real, tensors_in, view_like, whole_storage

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
    """A block that ends by calling whatever `undo_later` was given inside it."""
    with ExitStack() as stack:
        _scopes.append(stack)
        stack.callback(_scopes.remove, stack)
        yield stack


def undo_later(callback: Callable[[], Any]) -> None:
    """Call this at the end of the innermost block.

    A container that was saved while it held stand-ins must be restored before they are taken out.
    """
    _scopes[-1].callback(callback)


def saved(value: Any) -> Callable[[], Any]:
    """A function that restores the present contents of `value`, which is one of `MUTABLE`."""
    read, write = next(pair for kind, pair in _MUTABLE.items() if isinstance(value, kind))
    with no_dispatch_modes():
        old = read(value)
    return lambda: write(value, old)


class SavedContents:
    """What some containers held at one moment."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self._held = [(holder, holder.items()) for holder in holders]

    def restore(self) -> None:
        for holder, held in self._held:
            holder.fill(held)

    def restore_tensors(self) -> bool:
        """Restore the containers that have gained or lost a tensor. True if there were any.

        The others are left, since a library may keep a registry or a flag that must not be reset.
        """
        changed = list(self.with_other_tensors())
        for holder, held in changed:
            holder.fill(held)
        return bool(changed)

    def restore_scalars(self, kinds: tuple[type, ...]) -> None:
        """Restore the entries whose old and new values both have exactly one of these types."""
        for holder, held in self._held:
            before = {key: value for key, value in held if not isinstance(key, Tensor)}
            for key, value in holder.items():
                if type(value) not in kinds or isinstance(key, Tensor):
                    continue
                if key not in before:
                    if not holder.is_sequence:
                        del holder.table[key]
                elif type(before[key]) in kinds and before[key] is not value:
                    holder.table[key] = before[key]

    def with_other_tensors(self) -> Iterator[tuple[Holder, Items]]:
        """Each container that has gained or lost a tensor, with what it held."""
        for holder, held in self._held:
            now = holder.items()
            # A list that an enclosing function made, and that only grew, is that function's log.
            is_log = holder.enclosed and isinstance(holder.table, list)
            if same_items(now[: len(held)] if is_log else now, held):
                continue
            old, new = ([id(t) for t in tensors_in([v for _, v in side])] for side in (held, now))
            if old != new or _objects_with_tensors(held, now) or _objects_with_tensors(now, held):
                yield holder, held

    def assigned(self) -> Iterator[tuple[str, Any, Any]]:
        """The path, old value and new value of each changed entry of those containers."""
        for holder, held in self.with_other_tensors():
            before = dict(held)
            for path, key, value in holder.paths():
                if before.get(key) is not value:
                    yield path, before.get(key), value


class SavedMemory:
    """The bytes of some storages, and the layouts of some tensors in them."""

    def __init__(self) -> None:
        self.storages: dict[int, tuple[Tensor, Tensor]] = {}
        """By `storage_id`, each storage as a flat tensor, and a copy of it."""
        self._layouts: dict[int, tuple[Tensor, str, Any]] = {}

    def save(self, tensor: Tensor, name: str, cleanup: ExitStack) -> None:
        """`cleanup` restores the layout, and `restore` the bytes."""
        with no_dispatch_modes():
            if id(tensor) not in self._layouts:
                self._layouts[id(tensor)] = tensor, name, place_of(tensor)
                cleanup.enter_context(tensor_untouched(tensor))
            if storage_id(tensor) not in self.storages:
                flat = whole_storage(tensor)
                self.storages[storage_id(tensor)] = flat, flat.clone()

    def written(self) -> list[Tensor]:
        return [flat for flat, old in self.storages.values() if not same_bytes(flat, old)]

    def moved(self) -> list[str]:
        """The names of the tensors that have another layout or storage now."""
        return [name for tensor, name, place in self._layouts.values() if place_of(tensor) != place]

    def restore(self) -> list[Tensor]:
        """Returns the storages that had changed. The oldest copy goes last, as two may overlap."""
        changed = []
        for flat, old in reversed(self.storages.values()):
            if not same_bytes(flat, old):
                changed.append(flat)
                with no_dispatch_modes():
                    flat.copy_(old)
        return changed

    def detached(self, values: Iterable[Any]) -> list[Any]:
        """`values`, with copies of the tensors that `restore` would overwrite."""
        copies: dict[int, Tensor] = {}

        def copied(value: Any) -> Any:
            if not is_real(value) or (key := storage_id(value)) not in self.storages:
                return value
            if key not in copies:
                copies[key] = whole_storage(value).clone()
            return view_like(copies[key], value)

        with no_dispatch_modes():
            return [copied(value) for value in values]


class SavedValues:
    """What code can change with no op: NumPy arrays, generators, `.data` and `.requires_grad`."""

    def __init__(self) -> None:
        self._arrays: dict[int, tuple[str, numpy.ndarray, numpy.ndarray]] = {}
        self._leaves: dict[int, tuple[str, Tensor, Tensor, bool]] = {}

    def save(self, reach: Reach, own: Container[int], memory: SavedMemory) -> None:
        """Save the values in `reach`, except tensors in `own` storages and arrays in `memory`."""
        for path, value in reach.values.items():
            if isinstance(value, GENERATORS):
                undo_later(saved(value))
            elif is_real(value) and value.is_leaf and storage_id(value) not in own:
                with no_dispatch_modes():
                    leaf = path, value, value.data, value.requires_grad
                self._leaves.setdefault(id(value), leaf)
            elif _is_plain_array(value) and id(value) not in self._arrays:
                storages = [flat for flat, _ in memory.storages.values()]
                if not _lies_in(value, storages):
                    self._arrays[id(value)] = path, value, value.copy()

    def changed(self, own: Container[int], memory: SavedMemory) -> dict[str, Tensor]:
        """By path, the tensors with new `.data`, and the changed arrays outside `own` storages."""
        leaves = self._leaves.values()
        found = {path: t for path, t, data, _ in leaves if storage_id(t) != storage_id(data)}
        compared = [flat for key, (flat, _) in memory.storages.items() if key in own]
        for path, array, old in self._arrays.values():
            if _has_changed(array, old) and not _lies_in(array, compared):
                with no_dispatch_modes():
                    found[path] = torch.from_numpy(array.copy())
        return found

    def restore(self) -> None:
        for _, tensor, data, required in self._leaves.values():
            if storage_id(tensor) != storage_id(data):
                tensor.data = data
            if tensor.is_leaf and tensor.requires_grad != required:
                tensor.requires_grad = required
        for _, array, old in reversed(self._arrays.values()):
            if _has_changed(array, old):
                numpy.copyto(array, old)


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


def forget_fake_results(function: Any) -> None:
    """Clear an `lru_cache` that a trace has filled, or real calls would get fake tensors."""
    # The cache has no public way to list its results.
    results = [part for part in gc.get_referents(function) if not inspect.isroutine(part)]
    if any(isinstance(t, FakeTensor) for t in Reach.of({"": results}).tensors.values()):
        function.cache_clear()


def same_bytes(left: Tensor, right: Tensor) -> bool:
    with no_dispatch_modes():
        return left.is_meta or torch.equal(left, right)


def _objects_with_tensors(items: Items, others: Items) -> bool:
    """True if an object that only `items` has, such as a layer built on first use, has tensors."""
    shared = {id(value) for _, value in others}
    objects = [v for _, v in items if id(v) not in shared and not inspect.isroutine(v)]
    return bool(Reach.of({"": objects}).tensors)


def _is_plain_array(value: Any) -> bool:
    """A NumPy array of numbers that can be written, and is no view of a tensor or of a file."""
    if type(value) is not numpy.ndarray or isinstance(value.base, Tensor):
        return False
    return value.flags.writeable and value.dtype.kind in "biufc"


def _has_changed(array: numpy.ndarray, old: numpy.ndarray) -> bool:
    return array.shape == old.shape and array.tobytes() != old.tobytes()


def _lies_in(array: numpy.ndarray, storages: Iterable[Tensor]) -> bool:
    start = array.ctypes.data
    spans = ((flat.data_ptr(), flat.data_ptr() + len(flat)) for flat in storages if flat.is_cpu)
    return any(low < start + array.nbytes and start < high for low, high in spans)

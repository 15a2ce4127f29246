"""Check a custom op against its schema and fake, and for out-of-bounds writes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.compat.core import FakeTensorMode, pytree, storage_id
from vkpass.numeric.running.poison import Guard, poisoned_with
from vkpass.results import Kind
from vkpass.values.example import describe
from vkpass.values.layouts import significant_strides
from vkpass.values.tensors import (
    by_storage,
    covered_bytes,
    is_strided,
    tensors_in,
    view_like,
    whole_storage,
)

Complaint = tuple[Kind, str]
"""A fault, and the words that follow the op's name in its message."""

_faked: dict[Any, list[Any] | None] = {}
_REMEMBERED_FAKES = 4096


def call_between_bands(
    call: Callable[[dict[str, Any]], Any],
    arguments: Mapping[str, Any],
    writable: Collection[str],
    poison: int,
) -> tuple[Any, list[Complaint]]:
    """Make the call on guarded copies of the arguments, then copy its writes back."""
    named = [(name, t) for name, value in arguments.items() for t in tensors_in(value)]
    if kernels.address_tables([tensor for _, tensor in named]):  # copies would have other addresses
        return call(dict(arguments)), []
    groups = by_storage(tensor for _, tensor in named)
    names = {id(tensor): name for name, tensor in reversed(named)}
    guards = {
        key: Guard.around(names[id(group[0])], group, poisoned_with(poison), number, strict=False)
        for number, (key, group) in enumerate(groups.items())
    }
    insides = {key: guard.inside() for key, guard in guards.items()}

    def moved(tensor: Tensor) -> Tensor:
        return view_like(insides[storage_id(tensor)], tensor) if is_strided(tensor) else tensor

    result = call(pytree.tree_map_only(Tensor, moved, dict(arguments)))
    complaints: list[Complaint] = []
    for key, group in groups.items():
        guard, original = guards[key], whole_storage(group[0])
        if (position := guard.first_stray_write()) is not None:
            complaints.append(_out_of_bounds(guard.name, position - guard.band, len(original)))
        if not torch.equal(original, insides[key]):
            here = [(name, t) for name, t in named if is_strided(t) and storage_id(t) == key]
            complaints += _undeclared_writes(original != insides[key], here, writable)
            original.copy_(insides[key])
    originals = {storage_id(insides[key]): group[0] for key, group in groups.items()}

    def moved_back(tensor: Tensor) -> Tensor:
        real = originals.get(storage_id(tensor)) if is_strided(tensor) else None
        return tensor if real is None else view_like(whole_storage(real), tensor)

    return pytree.tree_map_only(Tensor, moved_back, result), complaints


def _undeclared_writes(
    changed: Tensor, arguments: list[tuple[str, Tensor]], writable: Collection[str]
) -> Iterator[Complaint]:
    if allowed := [tensor for name, tensor in arguments if name in writable]:
        changed = changed & ~covered_bytes(allowed)
    if not changed.any():
        return
    for name, tensor in arguments:
        if (changed & covered_bytes([tensor])).any():
            yield Kind.SCHEMA, f"writes to {name}, which its schema does not declare"
            return
    yield _out_of_bounds(arguments[0][0], int(changed.nonzero()[0]), len(changed))


def _out_of_bounds(name: str, byte: int, size: int) -> Complaint:
    message = f"writes outside {name}, at byte {byte} of its storage of {size} bytes"
    return Kind.OUT_OF_BOUNDS, message


def undeclared_aliases(arguments: Mapping[str, Any], result: Any) -> Iterator[Complaint]:
    """Call this only for an op whose schema says that no result aliases an argument."""
    returned = by_storage(tensor for tensor in tensors_in(result) if tensor.numel())
    for name, value in arguments.items():
        if returned.keys() & by_storage(tensors_in(value)).keys():
            yield Kind.SCHEMA, f"returns an alias of {name}, which its schema does not declare"


def reused_memory(earlier: Any, result: Any) -> Iterator[Complaint]:
    """`earlier` is the result of an earlier call. It is still alive, so its memory is not free."""
    stores = [by_storage(t for t in tensors_in(value) if t.numel()) for value in (earlier, result)]
    if stores[0].keys() & stores[1].keys():
        message = "returns the same memory each time, so a call overwrites the last result"
        yield Kind.ALIASING, message


def contradicted_fake(op: Any, arguments: Mapping[str, Any], result: Any) -> Iterator[Complaint]:
    real = list(tensors_in(result))
    promised = _fake_layouts(op, arguments) if real else None
    if promised is None:
        return
    if len(promised) != len(real):
        yield Kind.FAKE, f"returns {len(real)} tensors, but its fake returns {len(promised)}"
    for fake, tensor in zip(promised, real, strict=False):
        if layout_of(fake) != layout_of(tensor):
            yield Kind.FAKE, f"returns {describe(tensor)}, but its fake promises {describe(fake)}"


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, significant_strides(tensor)


def _fake_layouts(op: Any, arguments: Mapping[str, Any]) -> list[Any] | None:
    """Meta tensors like the fake's results, or None if the fake cannot run."""

    def signature(value: Any) -> Any:
        strided = is_strided(value)
        return (value.dtype, value.shape, value.stride(), value.device) if strided else repr(value)

    key = (op, *map(signature, pytree.tree_leaves(dict(arguments))))
    if key not in _faked:
        if len(_faked) >= _REMEMBERED_FAKES:
            _faked.clear()
        _faked[key] = _run_fake(op, arguments)
    return _faked[key]


def _run_fake(op: Any, arguments: Mapping[str, Any]) -> list[Any] | None:
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    try:
        with mode:
            fakes = tensors_in(
                op(**pytree.tree_map_only(Tensor, mode.from_tensor, dict(arguments)))
            )
            layouts = [(fake.shape, fake.stride(), fake.dtype) for fake in fakes]
    except Exception:  # there is no fake, or its sizes depend on data
        return None
    return [torch.empty_strided(*layout, dtype=dtype, device="meta") for *layout, dtype in layouts]

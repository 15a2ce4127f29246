"""Holding a custom op to its word: what it writes, what it returns, and where it reaches."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.compat.core import FakeTensorMode, pytree, storage_id
from vkpass.numeric.running.bands import Banded, varied_poison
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

_faked: dict[Any, list[Any] | None] = {}
_REMEMBERED_FAKES = 4096


def call_between_bands(
    call: Callable[[dict[str, Any]], Any],
    arguments: Mapping[str, Any],
    writable: Collection[str],
    poison: int,
) -> tuple[Any, list[Complaint]]:
    """Make the call once, on banded copies, then give the real arguments what it wrote."""
    named = [(name, t) for name, value in arguments.items() for t in tensors_in(value)]
    if kernels.address_tables([tensor for _, tensor in named]):  # moving would leave them stale
        return call(dict(arguments)), []
    groups = by_storage(tensor for _, tensor in named)
    bands = {
        key: Banded.around(group[0], varied_poison(poison, position))
        for position, (key, group) in enumerate(groups.items())
    }
    insides = {key: banded.inside for key, banded in bands.items()}

    def moved(tensor: Tensor) -> Tensor:
        return view_like(insides[storage_id(tensor)], tensor) if is_strided(tensor) else tensor

    result = call(pytree.tree_map_only(Tensor, moved, dict(arguments)))
    complaints: list[Complaint] = []
    for key, group in groups.items():
        here = [(name, t) for name, t in named if is_strided(t) and storage_id(t) == key]
        if (offset := bands[key].first_breach()) is not None:
            message = f"writes outside {here[0][0]}, at byte {offset} of its storage"
            complaints.append((Kind.OUT_OF_BOUNDS, f"{message} of {len(insides[key])} bytes"))
        original = whole_storage(group[0])
        if not torch.equal(original, insides[key]):
            complaints += _stray_writes(original != insides[key], here, writable)
            original.copy_(insides[key])
    homes = {storage_id(insides[key]): group[0] for key, group in groups.items()}

    def moved_back(tensor: Tensor) -> Tensor:
        home = homes.get(storage_id(tensor)) if is_strided(tensor) else None
        return tensor if home is None else view_like(whole_storage(home), tensor)

    return pytree.tree_map_only(Tensor, moved_back, result), complaints


def _stray_writes(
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
    offset = int(changed.nonzero()[0])
    yield Kind.OUT_OF_BOUNDS, f"writes outside {arguments[0][0]}, at byte {offset} of its storage"


def undeclared_aliases(arguments: Mapping[str, Any], result: Any) -> Iterator[Complaint]:
    """For an op whose schema says that every result is fresh."""
    returned = by_storage(tensor for tensor in tensors_in(result) if tensor.numel())
    for name, value in arguments.items():
        if returned.keys() & by_storage(tensors_in(value)).keys():
            yield Kind.SCHEMA, f"returns an alias of {name}, which its schema does not declare"


def reused_memory(earlier: Any, result: Any) -> Iterator[Complaint]:
    """`earlier` is what an earlier call returned, and is still alive."""
    stores = [by_storage(t for t in tensors_in(value) if t.numel()) for value in (earlier, result)]
    if stores[0].keys() & stores[1].keys():
        yield (
            Kind.ALIASING,
            "returns the same memory each time, so a call overwrites the last result",
        )


def contradicted_fake(op: Any, arguments: Mapping[str, Any], result: Any) -> Iterator[Complaint]:
    real = list(tensors_in(result))
    promised = _fake_layouts(op, arguments) if real else None
    if promised is None:
        return
    if len(promised) != len(real):
        yield Kind.FAKE, f"returns {len(real)} tensors, but its fake returns {len(promised)}"
    for fake, tensor in zip(promised, real, strict=False):
        if fake is not None and _layout(fake) != _layout(tensor):
            yield Kind.FAKE, f"returns {describe(tensor)}, but its fake promises {describe(fake)}"


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, significant_strides(tensor)


def _fake_layouts(op: Any, arguments: Mapping[str, Any]) -> list[Any] | None:
    """Meta tensors for the fake's results; None for one whose size depends on data."""

    def signature(value: Any) -> Any:
        plain = is_strided(value)
        return (value.dtype, value.shape, value.stride(), value.device) if plain else repr(value)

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
    except Exception:  # no fake, or one that needs sizes that depend on data
        return None
    return [torch.empty_strided(*layout, dtype=dtype, device="meta") for *layout, dtype in layouts]

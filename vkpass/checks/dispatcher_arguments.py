"""Deep copies of a call's arguments, and the values inside them.

A pytree stops at a dataclass or any other object, and a cache inside one would be written twice.
`copy.deepcopy` alone fails on a lock, a stream or a tensor with a gradient function.
"""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

_MUTABLE_LEAVES = (np.ndarray, bytearray, set, torch.Generator)


def leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """Each tensor or other indivisible value with its path, such as "state.conv[2]"."""
    entered: set[int] = set()

    def walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        parts = _parts(value)
        if parts is None:
            yield name.lstrip("."), value
        elif id(value) not in entered:
            entered.add(id(value))
            for step, part in parts:
                yield from walk(name + step, part)
            entered.remove(id(value))

    return walk("", value)


def tensors_in(value: Any) -> dict[str, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor)}


def rebuilt(value: Any, old: Iterable[torch.Tensor], new: Iterable[torch.Tensor]) -> Any:
    """A copy of `value` that holds the `new` tensors in place of the `old` ones."""
    memo = {id(leaf): leaf for _, leaf in leaves(value) if not isinstance(leaf, _MUTABLE_LEAVES)}
    memo.update(zip(map(id, old), new, strict=True))
    return copy.deepcopy(value, memo)


def _parts(value: Any) -> Iterable[tuple[str, Any]] | None:
    if isinstance(value, (torch.Tensor, str, *_MUTABLE_LEAVES)):
        return None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip((f".{field}" for field in value._fields), value, strict=True)
    if isinstance(value, list | tuple | deque):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, dict):
        return ((f"[{key!r}]", item) for key, item in value.items())
    if isinstance(value, partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    attributes = _attributes(value)
    if not attributes or not _can_copy(value):
        return None
    return ((f".{key}", item) for key, item in attributes.items())


def _attributes(value: Any) -> Mapping[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        slots = vars(cls).get("__slots__", ())
        for slot in [slots] if isinstance(slots, str) else slots:
            if not slot.startswith("__") and hasattr(value, slot):
                found[slot] = getattr(value, slot)
    if isinstance(value, torch.nn.Module):  # name a weight as its user would
        for table in ("_parameters", "_buffers", "_modules"):
            found |= found.pop(table)
    return found


def _can_copy(value: Any) -> bool:
    """False for a singleton, such as a class or a logger, and for the holder of a resource."""
    if hasattr(type(value), "__del__"):
        return False
    try:
        return copy.copy(value) is not value
    except Exception:
        return False

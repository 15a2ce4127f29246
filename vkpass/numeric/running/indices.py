"""Find out which integer inputs are data, which are indices, and which must keep their values."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from vkpass.numeric.running.decisions import StorageTags
from vkpass.ops.effects import bind, is_operator
from vkpass.values.tensors import is_strided, tensors_in

# Built-in ops take any value in arguments with these names.
_DATA_ARGUMENTS = frozenset(
    {"a", "b", "condition", "input", "mask", "mat2", "other", "self", "src", "tensors", "values"}
    | {"batch1", "batch2", "elements", "mat1", "tensor1", "tensor2", "test_elements"}
)

CASTS = ("_to_copy", "convert_element_type", "copy", "to")

# On a CPU these raise for an index that is out of range.
_INDEXING = re.compile(
    "embedding|gather|nll_loss(2d)?_(forward|backward)"
    "|(index|scatter)(_add|_copy|_fill|_put|_reduce|_select)?_?"
)
_INDEX_ARGUMENTS = ("index", "indices", "target")
# Which of two writes to one index wins is undefined.
_OVERWRITING = re.compile("(index_copy|index_put|scatter)_?")


@dataclass
class IntegerRoles:
    """Positions of inputs. One that is in none of these sets is plain data."""

    fixed: set[int] = field(default_factory=set)
    """These must keep their values, because an op may use them unchecked."""
    indices: set[int] = field(default_factory=set)
    distinct: set[int] = field(default_factory=set)
    """Indices that must not repeat."""
    bounded: set[int] = field(default_factory=set)
    """Passed to a custom op, which may rely on their range and order."""
    unseen: set[int] = field(default_factory=set)
    """Passed to a custom op in which no op used them, as when it calls `tolist`."""
    trusts_floats: bool = False
    """A kernel gets integers that were cast from floats."""


def is_integer(value: Any) -> bool:
    return is_strided(value) and not (value.is_floating_point() or value.is_complex())


def _may_be_addresses(value: Any) -> list[Tensor]:
    """A byte is a mask or a quantised value. A wider integer may be an offset or a length."""
    return [t for t in tensors_in(value) if is_integer(t) and t.element_size() > 1]


class IndexTracker:
    """Follows integer inputs through a run, and records where each ends up."""

    def __init__(self, inputs: Sequence[Any], roles: IntegerRoles) -> None:
        self._roles = roles
        self._sources: StorageTags[int] = StorageTags()
        self._cast_from_float: StorageTags[bool] = StorageTags()
        self._used: set[int] = set()
        self._follows_floats = any(not tensor.is_cpu for tensor in tensors_in(list(inputs)))
        self._has_integers = any(map(is_integer, inputs))
        for position, value in enumerate(inputs):
            self._sources.add(value, {position} if is_integer(value) else ())

    def _sources_of(self, value: Any) -> frozenset[int]:
        return self._sources.of(list(filter(is_integer, tensors_in(value))))

    def derive(self, result: Any, operands: Any) -> None:
        """Record that the integers in `result` were computed from those in `operands`."""
        self._sources.add(list(filter(is_integer, tensors_in(result))), self._sources_of(operands))

    def see(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Record a call of a built-in op, or of an op whose body cannot be observed."""
        if self._follows_floats:
            self._see_truncation(op, (args, kwargs), result)
        sources = self._sources_of((args, kwargs)) if self._has_integers else None
        if not sources:
            return
        # A value that leaves as a Python number may become a size.
        if is_operator(op) and op.namespace in ("aten", "prims") and list(tensors_in(result)):
            name, bound = op.overloadpacket.__name__, bind(op, args, kwargs)
            overwrites = _OVERWRITING.fullmatch(name) and not bound.get("accumulate")
            for argument, value in bound.items():
                if argument in _INDEX_ARGUMENTS and _INDEXING.fullmatch(name):
                    self._roles.indices |= self._sources_of(value)
                    self._roles.distinct |= self._sources_of(value) if overwrites else set()
                elif argument not in _DATA_ARGUMENTS:
                    self._roles.fixed |= self._sources_of(value)
            if not op.is_view or "dtype" in bound:  # `to` counts as a view
                self._used |= sources
        else:
            self._roles.fixed |= sources
        self.derive(result, (args, kwargs))

    def _see_truncation(self, op: Any, arguments: Any, result: Any) -> None:
        if not is_operator(op) or op.namespace not in ("aten", "prims"):
            self._roles.trusts_floats |= self._was_float(arguments)
            return
        is_cast = op.overloadpacket.__name__.rstrip("_") in CASTS
        from_floats = is_cast and any(t.is_floating_point() for t in tensors_in(arguments))
        if from_floats or self._was_float(arguments):
            self._cast_from_float.add(_may_be_addresses(result), {True})

    def _was_float(self, value: Any) -> bool:
        return bool(self._cast_from_float.of(_may_be_addresses(value)))

    def see_kernel(self, arguments: Any) -> None:
        self._roles.trusts_floats |= self._was_float(arguments)
        self._roles.fixed |= self._sources_of(_may_be_addresses(arguments))

    @contextmanager
    def inside(self, arguments: Any) -> Iterator[None]:
        """Enter this around a custom op whose inner calls are all passed to `see`."""
        given, self._used = self._sources_of(_may_be_addresses(arguments)), set()
        self._roles.bounded |= given
        yield
        self._roles.unseen |= given - self._used

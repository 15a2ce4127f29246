"""Which integer inputs are data, which are indices, and which must keep their values."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vkpass.capture.tensors import is_plain, tensors_in
from vkpass.compat.core import storage_id
from vkpass.numeric.conditions import Outcome
from vkpass.ops.effects import bind, is_operator

# Built-in ops take any value in arguments with these names.
_DATA_ARGUMENTS = frozenset(
    {"a", "b", "condition", "input", "mask", "mat2", "other", "self", "src", "tensors", "values"}
)

# On a CPU these raise for an index that is out of range.
_INDEXING = re.compile("embedding|gather|(index|scatter)(_add|_copy|_put|_reduce|_select)?_?")
_INDEX_ARGUMENTS = ("index", "indices")


def is_integer(value: Any) -> bool:
    return is_plain(value) and not (value.is_floating_point() or value.is_complex())


class IndexTracker:
    """Follows integer inputs through a run, and records where each ends up."""

    def __init__(self, inputs: Sequence[Any], outcome: Outcome) -> None:
        self._outcome = outcome
        self._sources: dict[int, set[int]] = {}
        self._alive: list[Tensor] = []  # so that no storage id is used twice
        for position, value in enumerate(inputs):
            if is_integer(value):
                self._sources.setdefault(storage_id(value), set()).add(position)

    def _behind(self, value: Any) -> set[int]:
        tensors = (tensor for tensor in tensors_in(value) if is_integer(tensor))
        return {i for tensor in tensors for i in self._sources.get(storage_id(tensor), ())}

    def see(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        sources = self._behind((args, kwargs)) if self._sources else None
        if not sources:
            return
        # A value that leaves as a Python number may become a size.
        if is_operator(op) and op.namespace in ("aten", "prims") and list(tensors_in(result)):
            checks_indices = _INDEXING.fullmatch(op.overloadpacket.__name__)
            for name, value in bind(op, args, kwargs).items():
                if checks_indices and name in _INDEX_ARGUMENTS:
                    self._outcome.index_inputs |= self._behind(value)
                elif name not in _DATA_ARGUMENTS:
                    self._outcome.fixed_inputs |= self._behind(value)
        else:
            self._outcome.fixed_inputs |= sources
        for tensor in filter(is_integer, tensors_in(result)):
            self._sources.setdefault(storage_id(tensor), set()).update(sources)
            self._alive.append(tensor)

    def fix_all(self) -> None:
        """Something ran whose use of its arguments could not be seen."""
        self._outcome.fixed_inputs.update(*self._sources.values())

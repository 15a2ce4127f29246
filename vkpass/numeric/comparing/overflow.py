"""Detect when the original nearly overflows, and scale the inputs down until it does not."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.comparing.paired_run import Pair, scaled
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.observers import OpObserver
from vkpass.numeric.running.subjects import fresh_copies
from vkpass.ops.effects import ALLOCATORS
from vkpass.values.tensors import is_strided, tensors_in

HEADROOM = 4
"""A sound reordering may make an intermediate value this many times larger."""

_MOST_HALVINGS, _BISECTIONS = 16, 6


class _NearOverflow(OpObserver):
    """Counts the ops whose results come close to the largest value of their dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def see(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        if op not in ALLOCATORS:
            self.count += any(map(_is_near_overflow, tensors_in(result)))


def _is_near_overflow(tensor: Tensor) -> bool:
    # The largest fp8 values are ordinary, because quantisation scales up to them.
    if not (is_strided(tensor) and tensor.is_floating_point() and tensor.element_size() > 1):
        return False
    limit = torch.finfo(tensor.dtype).max / HEADROOM
    return not tensor.is_meta and bool((tensor.detach().abs() >= limit).any())


class Headroom:
    def __init__(self, pair: Pair, seed: int) -> None:
        self._pair, self._seed = pair, seed

    def _count(self, values: Sequence[Any]) -> int:
        with _NearOverflow() as observer:
            outcome = self._pair.reference.run(values, Conditions(self._seed))
        ends = tensors_in([outcome.inputs, outcome.outputs])
        return observer.count + sum(map(_is_near_overflow, ends))

    @cached_property
    def _usual(self) -> int:
        """The count on the given inputs. Mask values are near overflow on any input."""
        return self._count(self._pair.example.values)

    def is_lacking(self, values: Sequence[Any]) -> bool:
        """True if these inputs take the original nearer to overflow than the given ones do."""
        return self._count(values) > self._usual

    def restored(self, values: Sequence[Any]) -> Sequence[Any] | None:
        """The inputs, with the activations scaled down just enough. None if that does not help."""
        if not self.is_lacking(values):
            return values
        too_few, enough, best = 0.0, float(_MOST_HALVINGS), None
        for _ in range(_BISECTIONS):
            halvings = (too_few + enough) / 2
            smaller = scaled(self._pair.example, fresh_copies(values), 2**-halvings)
            if self.is_lacking(smaller):
                too_few = halvings
            else:
                enough, best = halvings, smaller
        return best

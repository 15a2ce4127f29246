"""Lines through the space of inputs: ways to change one input by a single number."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from vkpass.numeric.running.indices import is_integer
from vkpass.ops.declarations import Domain

_LARGEST = 2.0**44
_ANYWHERE = -math.inf, math.inf

_LineKind = Literal["first", "last", "all", "count"]
"""The elements that take the number. With "count", that many are true or positive."""


def powers_of_two(values: Tensor) -> Tensor:
    return values if is_integer(values) else values.sign() * values.abs().log2().round().exp2()


BASES: tuple[Callable[[Tensor], Tensor], ...] = (powers_of_two, torch.zeros_like, torch.ones_like)
"""Ways to make drawn values so simple that sums and products of them are exact."""


@dataclass(frozen=True)
class Line:
    kind: _LineKind
    base: Tensor
    domain: Domain

    @property
    def takes_whole_numbers(self) -> bool:
        return self.kind == "count" or is_integer(self.base)

    def at(self, number: float) -> Tensor:
        base = self.base
        if self.kind == "all":
            return torch.full_like(base, number)
        if self.kind == "count":
            chosen = torch.arange(base.numel(), device=base.device).view(base.shape) < number
            return chosen if base.dtype == torch.bool else (chosen * 2 - 1).to(base.dtype)
        flat = base.flatten().clone()
        flat[0 if self.kind == "first" else -1] = number
        return flat.view(base.shape)

    def nearest(self, number: float) -> float:
        """The nearest number that the input can take."""
        if math.isnan(number):
            return number
        if self.kind == "count":
            low, high = 0.0, float(self.base.numel())
        elif is_integer(self.base):
            low, high = torch.iinfo(self.base.dtype).min, torch.iinfo(self.base.dtype).max
        else:
            high = torch.finfo(self.base.dtype).max / 8  # overflow has trials of its own
            low = -high
        if self.kind != "count":
            low, high = max(low, self.domain[0], -_LARGEST), min(high, self.domain[1], _LARGEST)
        number = min(max(number, low), high)
        if self.takes_whole_numbers:
            return round(number)
        return float(torch.tensor(number, dtype=self.base.dtype, device="cpu"))

    def starts(self) -> tuple[float, float]:
        """Two numbers for the first runs."""
        if self.kind != "count" and self.nearest(1) != self.nearest(2):
            return self.nearest(1), self.nearest(2)
        return self.nearest(-math.inf), self.nearest(math.inf)


def lines_through(base: Tensor, domain: Domain | None, *, is_index: bool) -> list[Line]:
    kinds: tuple[_LineKind, ...] = (
        ("first", "last") if is_index else ("first", "last", "all", "count")
    )
    if base.dtype == torch.bool:
        kinds = ("count",)
    elif base.is_complex() or (base.is_floating_point() and base.element_size() == 1):
        kinds = ()
    elif base.numel() == 1:
        kinds = ("first",)
    return [Line(kind, base, domain or _ANYWHERE) for kind in kinds]

"""A tensor of real numbers: its residues, and the facts that keep the algebra on them sound."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vkpass.reals.field import Residues

if TYPE_CHECKING:
    from vkpass.reals.algebra import Algebra


class Sign(IntEnum):
    UNKNOWN = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


class Range(IntEnum):
    """What a value may hold when the graph's inputs are finite."""

    FINITE = 0
    PARTIAL = 1
    """It is finite where its conditions hold. Elsewhere a `where` may be guarding it."""
    INFINITE = 2
    """It holds infinities on purpose, as a mask does."""


@dataclass(frozen=True, eq=False)
class Condition:
    """Each element of `subject` must be "nonzero", "not negative" or "defined"."""

    kind: str
    subject: Residues


@dataclass(frozen=True, eq=False)
class Real:
    algebra: "Algebra"
    residues: Residues
    sign: Sign = Sign.UNKNOWN
    range: Range = Range.FINITE
    conditions: frozenset[Condition] = frozenset()
    factors: tuple[Residues, ...] | None = None
    """It is zero only where one of these is. None stands for the value itself."""
    core: Residues | None = None
    """The value divided by something positive. None stands for the value itself."""
    shift: Residues | None = None
    """A number that `log` takes out of the value as `exp(shift)`. Any choice is sound."""
    expm1: Residues | None = None
    """`exp(value) - 1`, for a value whose only infinities are the `-inf` of a mask."""

    @property
    def shape(self) -> torch.Size:
        return self.residues.shape

    @property
    def zeros(self) -> tuple[Residues, ...]:
        if self.sign == Sign.POSITIVE:
            return ()
        return (self.residues,) if self.factors is None else self.factors

    @property
    def kinds_of_condition(self) -> list[str]:
        return sorted({condition.kind for condition in self.conditions})

    def subjects(self, kind: str) -> Tensor:
        """The distinct residues that a condition of this kind is about, in order."""
        parts = [each.subject.p.reshape(-1) for each in self.conditions if each.kind == kind]
        return torch.cat([torch.zeros(0, dtype=torch.long), *parts]).unique()

    def requiring(self, kind: str, *subjects: Residues) -> "Real":
        if not subjects:
            return self
        conditions = self.conditions.union(Condition(kind, subject) for subject in subjects)
        return replace(self, conditions=conditions, range=max(self.range, Range.PARTIAL))

    def moved(self, rearrange: Callable[[Tensor], Tensor]) -> "Real":
        return self.algebra.move(rearrange, self)

    def __add__(self, other: Any) -> "Real":
        return self.algebra.add(self, self.algebra.lift(other))

    def __mul__(self, other: Any) -> "Real":
        return self.algebra.multiply(self, self.algebra.lift(other))

    def __neg__(self) -> "Real":
        return self * -1

    def __sub__(self, other: Any) -> "Real":
        return self + -other

    def __rsub__(self, other: Any) -> "Real":
        return -self + other

    def __truediv__(self, other: Any) -> "Real":
        return self * self.algebra.invert(self.algebra.lift(other))

    __radd__, __rmul__ = __add__, __mul__

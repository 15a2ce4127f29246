"""Tensors of real numbers: their residues, and the facts that keep the algebra on them sound.

A field knows nothing of order, of division by zero or of infinity. So a comparison never looks at a
residue, each value carries the conditions under which it is defined, and a value that may be
infinite obeys no law of arithmetic.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from vkpass.reals.constants import Constants
from vkpass.reals.field import Field, Residues
from vkpass.results import Undecidable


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

    @property
    def shape(self) -> torch.Size:
        return self.residues.shape

    @property
    def zeros(self) -> tuple[Residues, ...]:
        if self.sign == Sign.POSITIVE:
            return ()
        return (self.residues,) if self.factors is None else self.factors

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


class Algebra:
    def __init__(self, field: Field, *, maximum_by_step: bool = False) -> None:
        """There are two ways to write a maximum, and a proof with either one stands.

        By default it is `(a + b + |a - b|) / 2`, which commutes. With `maximum_by_step` it is
        `b + (a - b) * [a > b]`, which agrees with `where`.
        """
        self.field, self._constants, self._by_step = field, Constants(), maximum_by_step
        self.wrote_maximum = False

    def lift(self, value: Any) -> Real:
        """A number or a constant tensor as a `Real`."""
        if isinstance(value, Real):
            return value
        if isinstance(value, Tensor):
            return self._table(value)
        if isinstance(value, float) and not math.isfinite(value):
            return self._table(torch.tensor(value))
        exact = value if isinstance(value, Fraction) else self._constants.meaning(value)
        sign = Sign((exact > 0) + (exact >= 0))
        return Real(self, self.field.number(exact), sign, factors=() if exact else None)

    def _table(self, values: Tensor) -> Real:
        if values.is_complex() or values.dtype == torch.uint64:
            raise Undecidable(f"a constant has the dtype {values.dtype}")
        values = values.double() if values.is_floating_point() else values.long()
        if values.isnan().any():
            raise Undecidable("a constant is NaN")
        if values.isinf().any():
            finite, signs = values.nan_to_num(0, 0, 0), values.isinf() * values.sign()
            marked = self.field.call("infinite", self.field.table(finite), self.field.table(signs))
            return Real(self, marked, range=Range.INFINITE)
        if values.numel() and (first := values.reshape(-1)[0]).eq(values).all():
            number = self.lift(first.item())
            spread = number.moved(lambda x: x.expand(values.shape))
            return replace(spread, factors=number.factors)
        sign = Sign(bool((values > 0).all()) + bool((values >= 0).all()))
        return Real(self, self.field.table(values), sign, factors=() if values.all() else None)

    def _result(self, residues: Residues, operands: Sequence[Real], **facts: Any) -> Real:
        facts.setdefault("range", max((x.range for x in operands), default=Range.FINITE))
        conditions = frozenset[Condition]().union(*(x.conditions for x in operands))
        return Real(self, residues, conditions=conditions, **facts)

    def call(self, name: Hashable, *operands: Real, **facts: Any) -> Real:
        residues = self.field.call(name, *(x.residues for x in operands))
        return self._result(residues, operands, **facts)

    def partial_call(self, name: Hashable, *operands: Real, **facts: Any) -> Real:
        """Like `call`, for a function such as `log`. Both graphs must then make this very call."""
        result = self.call(name, *operands, **facts)
        return result.requiring("defined", result.residues)

    def opaque(self, name: Hashable, shape: Sequence[int], *operands: Real) -> Real:
        residues = self.field.opaque(name, shape, *(x.residues for x in operands))
        return self._result(residues, operands).requiring("defined", residues)

    def _commuting_call(self, name: str, a: Real, b: Real) -> Real:
        return self._result(self.field.commuting_call(name, a.residues, b.residues), (a, b))

    def move(self, rearrange: Callable[..., Tensor], *operands: Real) -> Real:
        residues = self.field.move(rearrange, *(x.residues for x in operands))
        return self._result(residues, operands, sign=min(x.sign for x in operands))

    def add(self, a: Real, b: Real) -> Real:
        if Range.INFINITE in (a.range, b.range):
            return self._commuting_call("add", a, b)
        sign = max(a.sign, b.sign) if a.sign and b.sign else Sign.UNKNOWN
        return self._result(self.field.add(a.residues, b.residues), (a, b), sign=sign)

    def multiply(self, a: Real, b: Real) -> Real:
        if Range.INFINITE in (a.range, b.range):
            return self._commuting_call("mul", a, b)
        sign = max(min(a.sign, b.sign), Sign(a is b))
        factors = tuple(dict.fromkeys(a.zeros + b.zeros))
        product = self.field.multiply(a.residues, b.residues)
        return self._result(product, (a, b), sign=sign, factors=factors)

    def invert(self, a: Real) -> Real:
        if a.range == Range.INFINITE:
            return self.partial_call("reciprocal", a)
        inverse = self._result(self.field.invert(a.residues), [a], sign=a.sign, factors=())
        return inverse.requiring("nonzero", *a.zeros)

    def exp(self, a: Real) -> Real:
        if a.range == Range.INFINITE:  # `exp(-inf)` is 0, so a masked softmax is finite again
            return self.partial_call("exp", a, sign=Sign.NOT_NEGATIVE, range=Range.PARTIAL)
        return self._result(self.field.exp(a.residues), [a], sign=Sign.POSITIVE)

    def sqrt(self, a: Real) -> Real:
        root = self.call("sqrt", a, sign=max(a.sign, Sign.NOT_NEGATIVE), factors=a.zeros)
        return root if a.sign else root.requiring("not negative", a.residues)

    def abs(self, a: Real) -> Real:
        if a.range == Range.INFINITE:
            return self.call("abs", a)
        self.wrote_maximum = True
        size = a * (2 * self._step(a) - 1) if self._by_step else self.sqrt(a * a)
        return replace(size, sign=max(a.sign, Sign.NOT_NEGATIVE), factors=a.zeros)

    def _step(self, a: Real) -> Real:
        """1 where `a` is positive, and 0 elsewhere."""
        return self.call("step", a, sign=Sign.NOT_NEGATIVE)

    def maximum(self, a: Real, b: Real) -> Real:
        if a.range or b.range:
            larger = self._commuting_call("maximum", a, b)
        elif self._by_step:
            larger = b + (a - b) * self._step(a - b)
        else:
            larger = (a + b + self.abs(a - b)) * Fraction(1, 2)
        return replace(larger, sign=max(a.sign, b.sign))

    def minimum(self, a: Real, b: Real) -> Real:
        return replace(-self.maximum(-a, -b), sign=min(a.sign, b.sign))

    def where(self, mask: Real, a: Real, b: Real) -> Real:
        # As a sum of products, the branch that is not taken would turn an infinity into NaN.
        chosen = self.call("where", mask, a, b) if a.range or b.range else b + mask * (a - b)
        return replace(chosen, sign=min(a.sign, b.sign))

    def compare(self, relation: str, a: Real, b: Real) -> Real:
        """`relation` is the name of an op, such as "le"."""
        if a.range or b.range:  # with NaN, `a <= b` is not the opposite of `a > b`
            return self.call(relation, a, b, sign=Sign.NOT_NEGATIVE, range=Range.PARTIAL)
        above, below = self._step(a - b), self._step(b - a)
        strict = {"gt": above, "le": above, "lt": below, "ge": below}.get(relation, above + below)
        holds = strict if relation in ("gt", "lt", "ne") else 1 - strict
        return replace(holds, sign=Sign.NOT_NEGATIVE)

    def reduce(self, name: str, a: Real) -> Real:
        """The "sum", "amax" or "amin" of the last dimension."""
        if not a.shape[-1]:
            raise Undecidable("a reduction has no elements")
        adds = name == "sum" and a.range != Range.INFINITE
        residues = self.field.sum(a.residues) if adds else self.field.reduce(name, a.residues)
        return self._result(residues, [a], sign=a.sign)

    def matmul(self, a: Real, b: Real) -> Real:
        if Range.INFINITE in (a.range, b.range):
            raise Undecidable("an operand of a matrix product may be infinite")
        return self._result(self.field.matmul(a.residues, b.residues), (a, b))

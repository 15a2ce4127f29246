"""The operations on tensors of real numbers.

A field knows nothing of order, of division by zero or of infinity. So a comparison never looks at a
residue, each value carries the conditions under which it is defined, and a value that may be
infinite obeys no law of arithmetic, except that `exp(-inf)` is 0.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from enum import Enum, auto
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from vkpass.reals.constants import Constants
from vkpass.reals.field import Field, Residues
from vkpass.reals.numbers import Condition, Range, Real, Sign
from vkpass.results import Undecidable


class Style(Enum):
    """How `maximum` and `log` are written. Each way shows other laws, and any proof stands."""

    PLAIN = auto()
    """A maximum is `(a + b + |a - b|) / 2`, which commutes."""
    STEP = auto()
    """A maximum is `b + (a - b) * [a > b]`, which agrees with `where`."""
    SCALED = auto()
    """Like `STEP`, and `[a > 0]` ignores the positive factors of `a`."""
    POOLED = auto()
    """A maximum is an `amax` of two elements, so it is associative."""
    SHIFTED = auto()
    """`log(exp(a) * b)` is `a + log(b)`."""


class Algebra:
    def __init__(self, field: Field, style: Style = Style.PLAIN) -> None:
        self.field, self._constants, self._style = field, Constants(), style
        self.other_styles: set[Style] = set()
        """The styles that would have written some value differently."""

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
        core = self.field.number(Fraction(-1)) if exact < 0 and self._is(Style.SCALED) else None
        return Real(self, self.field.number(exact), sign, factors=() if exact else None, core=core)

    def _is(self, *styles: Style) -> bool:
        return self._style in styles

    def _table(self, values: Tensor) -> Real:
        if values.is_complex() or values.dtype == torch.uint64:
            raise Undecidable(f"a constant has the dtype {values.dtype}")
        values = values.double() if values.is_floating_point() else values.long()
        if values.isnan().any():
            raise Undecidable("a constant is NaN")
        if values.isinf().any():
            finite, signs = values.nan_to_num(0, 0, 0), values.isinf() * values.sign()
            if not values.isposinf().any():
                return self._masked(self.exp(self._table(finite)) * self._table(signs == 0))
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

    def _masked(self, power: Real) -> Real:
        """The logarithm of `power`, which is 0 where the mask hides an element."""
        return self.call("log", power, range=Range.INFINITE, expm1=(power - 1).residues)

    def _spread(self, residues: Residues, like: Residues) -> Residues:
        return self.field.move(lambda t: t.expand(like.shape), residues)

    def _core(self, a: Real) -> Residues:
        if a.sign == Sign.POSITIVE:
            return self._spread(self.field.number(Fraction(1)), a.residues)
        return a.core or a.residues

    def _shift(self, a: Real) -> Residues:
        return a.shift or self._spread(self.field.number(Fraction(0)), a.residues)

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
        facts: dict[str, Any] = {"sign": min(x.sign for x in operands)}
        if any(x.core for x in operands):
            facts["core"] = self.field.move(rearrange, *map(self._core, operands))
        if any(x.shift for x in operands):
            facts["shift"] = self.field.move(rearrange, *map(self._shift, operands))
        if len(masks := [x.expm1 for x in operands if x.expm1]) == len(operands):
            facts["expm1"] = self.field.move(rearrange, *masks)
        residues = self.field.move(rearrange, *(x.residues for x in operands))
        return self._result(residues, operands, **facts)

    def add(self, a: Real, b: Real) -> Real:
        if _are_masked(a, b):
            return self._masked(self.exp(a) * self.exp(b))
        if Range.INFINITE in (a.range, b.range):
            return self._commuting_call("add", a, b)
        total = self.field.add(a.residues, b.residues)
        facts: dict[str, Any] = {"sign": max(a.sign, b.sign) if a.sign and b.sign else Sign.UNKNOWN}
        if shift := a.shift or b.shift:
            facts["shift"] = self._spread(shift, total)
        for term, other in ((a, b), (b, a)):
            if term.core and not other.residues.p.any():
                facts["core"] = self._spread(term.core, total)
        return self._result(total, (a, b), **facts)

    def multiply(self, a: Real, b: Real) -> Real:
        if Range.INFINITE in (a.range, b.range):
            return self._commuting_call("mul", a, b)
        facts: dict[str, Any] = {"sign": max(min(a.sign, b.sign), Sign(a is b))}
        facts["factors"] = tuple(dict.fromkeys(a.zeros + b.zeros))
        if self._is(Style.SCALED):
            facts["core"] = self.field.multiply(self._core(a), self._core(b))
        if a.shift or b.shift:
            facts["shift"] = self.field.add(self._shift(a), self._shift(b))
        return self._result(self.field.multiply(a.residues, b.residues), (a, b), **facts)

    def invert(self, a: Real) -> Real:
        if a.range == Range.INFINITE:
            return self.partial_call("reciprocal", a)
        shift = a.shift and (-Real(self, a.shift)).residues
        residues = self.field.invert(a.residues)
        inverse = self._result(residues, [a], sign=a.sign, factors=(), shift=shift)
        return inverse.requiring("nonzero", *a.zeros)

    def exp(self, a: Real) -> Real:
        if a.expm1:
            power = self._result(a.expm1, [a], range=Range.PARTIAL) + 1
            return replace(power, sign=Sign.NOT_NEGATIVE)
        if a.range == Range.INFINITE:
            return self.partial_call("exp", a, sign=Sign.NOT_NEGATIVE, range=Range.PARTIAL)
        shift = a.residues if self._is(Style.SHIFTED) else None
        return self._result(self.field.exp(a.residues), [a], sign=Sign.POSITIVE, shift=shift)

    def log(self, a: Real) -> Real:
        if a.sign != Sign.POSITIVE or a.range == Range.INFINITE:
            return self.partial_call("log", a)
        self.other_styles.add(Style.SHIFTED)
        if not self._is(Style.SHIFTED):
            return self.call("log", a)
        shift = Real(self, self._shift(a))
        rest = a * self.exp(-shift)
        return shift + self.call("half log", rest) - self.call("half log", self.invert(rest))

    def sqrt(self, a: Real) -> Real:
        root = self.call("sqrt", a, sign=max(a.sign, Sign.NOT_NEGATIVE), factors=a.zeros)
        return root if a.sign else root.requiring("not negative", a.residues)

    def abs(self, a: Real) -> Real:
        if a.range == Range.INFINITE:
            return self.call("abs", a)
        self.other_styles |= {Style.STEP, Style.SCALED}
        by_step = self._is(Style.STEP, Style.SCALED)
        size = a * (2 * self._step(a) - 1) if by_step else self.sqrt(a * a)
        return replace(size, sign=max(a.sign, Sign.NOT_NEGATIVE), factors=a.zeros)

    def _step(self, a: Real) -> Real:
        """1 where `a` is positive, and 0 elsewhere."""
        self.other_styles.add(Style.SCALED)
        return self._result(
            self.field.call("step", a.core or a.residues), [a], sign=Sign.NOT_NEGATIVE
        )

    def maximum(self, a: Real, b: Real) -> Real:
        self.other_styles.add(Style.POOLED)
        if a.range or b.range or self._is(Style.POOLED):
            both = self.move(lambda *pair: torch.stack(torch.broadcast_tensors(*pair), -1), a, b)
            larger = self._result(self.field.largest(both.residues), (a, b))
        elif self._is(Style.STEP, Style.SCALED):
            larger = b + (a - b) * self._step(a - b)
        else:
            larger = (a + b + self.abs(a - b)) * Fraction(1, 2)
        return replace(larger, sign=max(a.sign, b.sign))

    def minimum(self, a: Real, b: Real) -> Real:
        return replace(-self.maximum(-a, -b), sign=min(a.sign, b.sign))

    def where(self, mask: Real, a: Real, b: Real) -> Real:
        # As a sum of products, the branch that is not taken would turn an infinity into NaN.
        if not (a.range or b.range):
            return replace(b + mask * (a - b), sign=min(a.sign, b.sign))
        if _are_masked(a, b) and all(x.range != Range.PARTIAL and not x.conditions for x in (a, b)):
            return self._masked(self.exp(b) + mask * (self.exp(a) - self.exp(b)))
        # A `where` may be guarding one branch, so it matters which branch has which conditions.
        needs = [[(kind, self._digest(x, kind)) for kind in x.kinds_of_condition] for x in (a, b)]
        return self.call(f"where {needs}", mask, a, b, sign=min(a.sign, b.sign))

    def _digest(self, a: Real, kind: str) -> int:
        return int(self.field.reduce("conditions", Residues(a.subjects(kind), None)).p)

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
        if name == "amin":
            return replace(-self.reduce("amax", -a), sign=a.sign)
        if name == "amax":
            largest = self._result(self.field.largest(a.residues), [a], sign=a.sign)
            if a.expm1:  # it is finite unless the mask hides the whole row
                return replace(largest, range=Range.PARTIAL).requiring("defined", largest.residues)
            return largest
        if a.range == Range.INFINITE:
            return self._result(self.field.reduce(name, a.residues), [a], sign=a.sign)
        shift = a.shift and self.field.move(lambda t: t[..., 0], a.shift)
        return self._result(self.field.sum(a.residues), [a], sign=a.sign, shift=shift)

    def matmul(self, a: Real, b: Real) -> Real:
        if Range.INFINITE in (a.range, b.range):
            raise Undecidable("an operand of a matrix product may be infinite")
        return self._result(self.field.matmul(a.residues, b.residues), (a, b))


def _are_masked(*operands: Real) -> bool:
    """True if some hold infinities, and all of those are the `-inf` of a mask."""
    infinite = [x for x in operands if x.range == Range.INFINITE]
    return bool(infinite) and all(x.expm1 for x in infinite)

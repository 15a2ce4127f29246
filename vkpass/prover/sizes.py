"""Arithmetic on sizes, which are ints or expanded sympy polynomials."""

from functools import cached_property, lru_cache
from typing import Any

import sympy
import torch

from vkpass.compat.shapes import FloorDiv, PrivateShapes, expression_of

Size = Any
"""An int, or a sympy expression that went through `tidy`, so that `==` is a sound test."""

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_UNBACKED_HINT = 1009  # hints only guide a search, whose result is then checked


def tidy(size: Any) -> Size:
    if type(size) is int:
        return size
    return _expanded(expression_of(size) if isinstance(size, torch.SymInt) else size)


@lru_cache(maxsize=16384)
def _expanded(expression: Any) -> Size:
    expanded = sympy.expand(expression)
    return int(expanded) if expanded.is_Integer else expanded


def divide(size: Size, unit: Size) -> tuple[Size, Size]:
    """Some q and r with size = q * unit + r. For symbols, r may lie outside [0, unit)."""
    if type(size) is int and type(unit) is int:
        return divmod(size, unit)
    return _divide_terms(sympy.sympify(size), sympy.sympify(unit))


@lru_cache(maxsize=16384)
def _divide_terms(size: Any, unit: Any) -> tuple[Size, Size]:
    if unit.is_Add:
        ratios = [sympy.cancel(size / unit)]
    else:
        ratios = [term / unit for term in sympy.Add.make_args(size)]
    quotient = 0
    for ratio in ratios:
        factor, rest = ratio.as_coeff_Mul()
        if sympy.denom(sympy.together(rest)) == 1:
            quotient += sympy.floor(factor) * rest
    return tidy(quotient), tidy(size - quotient * unit)


class Sizes:
    """What is known about the symbols of one proof."""

    def __init__(self, example: Any, hints: Any = None) -> None:
        """With `hints`, the symbols have those values in place of the traced ones."""
        self._example, self._given_hints = example, hints
        self._order: dict[tuple[Size, Size], bool] = {}
        self._hints: dict[Size, int] = {}

    @cached_property
    def shapes(self) -> PrivateShapes:
        return PrivateShapes(self._example, self._given_hints)

    @property
    def are_static(self) -> bool:
        """True while there is no symbol: none in the inputs, and none that depends on data."""
        return self._example is None and not ("shapes" in vars(self) and self.shapes.has_symbols())

    def conditions(self) -> list[Any]:
        return [] if self.are_static else self.shapes.conditions()

    def at_most(self, low: Size, high: Size) -> bool:
        """True if low <= high at every size that the graph allows."""
        if type(low) is int and type(high) is int:
            return low <= high
        if (low, high) not in self._order:
            self._order[low, high] = self._not_negative(tidy(high - low))
        return self._order[low, high]

    def _not_negative(self, gap: Size) -> bool:
        if type(gap) is int:
            return gap >= 0
        if gap.free_symbols <= self.shapes.hints.keys() and self.hint(gap) < 0:
            return False
        if self.shapes.surely(gap >= 0):
            return True
        # s = d * (s // d) + r for some r in [0, d): this settles the halves of a symbolic width.
        for floor in gap.atoms(FloorDiv):
            whole, parts = floor.args
            if whole.is_Symbol and parts.is_Integer and 0 < parts <= 4:
                part = sympy.Dummy(integer=True, nonnegative=True)
                rewritten = gap.xreplace({floor: part})
                cases = (rewritten.xreplace({whole: parts * part + r}) for r in range(parts))
                return self.at_most(0, whole) and all(
                    sympy.expand(case).is_nonnegative for case in cases
                )
        return False

    def equal(self, left: Size, right: Size) -> bool:
        return left == right or (self.at_most(left, right) and self.at_most(right, left))

    def hint(self, size: Size) -> int:
        """The value that a size was traced with."""
        if type(size) is int:
            return size
        if size not in self._hints:
            known = self.shapes.hints
            values = {s: known.get(s, sympy.Integer(_UNBACKED_HINT)) for s in size.free_symbols}
            self._hints[size] = int(size.xreplace(values))
        return self._hints[size]

    def traced_hint(self, size: Size) -> int:
        """The value that a size was traced with, even if this proof was given other hints."""
        return (self if self._given_hints is None else self._as_traced).hint(size)

    @cached_property
    def _as_traced(self) -> "Sizes":
        return Sizes(self._example)

    def scalar(self, size: Size) -> int | torch.SymInt:
        """Convert a size to an int or a `SymInt`."""
        return size if type(size) is int else self.shapes.scalar(size)

    def settled(self, size: Size) -> Size:
        """A traced size, after substituting the symbols that the guards fix at the given hints."""
        if type(size) is int or self._given_hints is None:
            return size
        return tidy(size.xreplace(self.shapes.pinned))

    def adopt(self, scalar: Any) -> Any:
        """Move a symbolic scalar into this proof's `ShapeEnv`, where it is safe to guard on."""
        if isinstance(scalar, torch.SymInt):
            return self.scalar(self.settled(tidy(scalar)))
        kind = float if isinstance(scalar, torch.SymFloat) else bool
        return self.shapes.scalar(expression_of(scalar), kind)

    def assume(self, condition: torch.SymBool) -> None:
        self.shapes.assume(condition)
        self._order = {pair: known for pair, known in self._order.items() if known}

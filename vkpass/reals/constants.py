"""The rational number that each float constant stands for."""

import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

TOLERANCE = Fraction(1, 2**50)
"""How far a constant may move, relative to its size."""

_MOST_REMEMBERED = 24
_EXACT_DENOMINATOR, _SIMPLE_DENOMINATOR = 1024, 4096
_FORMS: tuple[Callable[[Any, Any], Any], ...] = (
    operator.truediv,
    operator.mul,
    lambda a, b: 1 / a / b,
)


class Constants:
    """The float `1 / 3` is not a third, yet a pass that folds constants means it as one.

    So a float is taken as a simple fraction, or as `a / b`, `a * b` or `1 / (a * b)` of two earlier
    constants, if it is within `TOLERANCE` of that. Both graphs must share one instance.
    """

    def __init__(self) -> None:
        self._meanings: dict[float, Fraction] = {1: Fraction(1), 2: Fraction(2)}

    def meaning(self, number: float) -> Fraction:
        if number <= 0:
            return -self.meaning(-number) if number else Fraction(0)
        if number not in self._meanings:
            exact = Fraction(number)
            candidates = self._candidates(number) if exact.denominator > _EXACT_DENOMINATOR else ()
            near = (each for each in candidates if abs(each / exact - 1) < TOLERANCE)
            self._meanings[number] = next(near, exact)
        return self._meanings[number]

    def _candidates(self, number: float) -> Iterator[Fraction]:
        yield Fraction(number).limit_denominator(_SIMPLE_DENOMINATOR)
        earlier = list(self._meanings.items())[:_MOST_REMEMBERED]
        for a, exact_a in earlier:
            for b, exact_b in earlier:
                for form in _FORMS:
                    if abs(form(a, b) / number - 1) < 2**-48:
                        yield form(exact_a, exact_b)
        yield Fraction(repr(number))

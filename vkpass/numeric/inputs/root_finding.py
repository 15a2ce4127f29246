"""Find where a function of one number crosses zero, in few evaluations."""

import math
from collections.abc import Callable
from itertools import pairwise

_FAR = (2.0**-12, -(2.0**-12), 2.0**6, -(2.0**6), 2.0**24, -(2.0**24), 0.0)
_MOST_STEPS = 30


def crossing(
    function: Callable[[float], float],
    known: dict[float, float],
    nearest: Callable[[float], float],
    tolerance: float = 0.0,
) -> list[float]:
    """One root, or the two closest arguments around a root, or nothing if none was found.

    `known` holds at least two values of the function, and is updated. `nearest` rounds an
    argument to one that may be tried. The function returns NaN where it has no value.
    """
    far = map(nearest, _FAR)
    for step in range(_MOST_STEPS):
        points = sorted((x, y) for x, y in known.items() if not math.isnan(y))
        if roots := [x for x, y in points if abs(y) <= tolerance]:
            return roots[:1]
        brackets = [(a, b) for a, b in pairwise(points) if (a[1] < 0) != (b[1] < 0)]
        best = sorted(points, key=lambda point: abs(point[1]))[:2]
        guess = nearest(_secant(*best)) if len(best) == 2 else math.nan
        if brackets:
            (low, _), (high, _) = brackets[0]
            guesses = [guess] if step % 3 != 2 else []  # bisection guarantees progress
            guesses += [nearest(_middle(low, high)), nearest((low + high) / 2)]
            guess = next((x for x in guesses if low < x < high and x not in known), math.nan)
            if math.isnan(guess):
                return [low, high]
        elif step > 1 or math.isnan(guess) or guess in known:
            guess = next((x for x in far if x not in known), math.nan)
            if math.isnan(guess):
                return []
        known[guess] = function(guess)
    return [point[0] for point in brackets[0]] if brackets else []


def _secant(first: tuple[float, float], second: tuple[float, float]) -> float:
    (x0, y0), (x1, y1) = first, second
    return x0 - y0 * (x1 - x0) / (y1 - y0) if y0 != y1 else math.nan


def _middle(low: float, high: float) -> float:
    """Halfway in magnitude if the two are far apart, since a root may have any exponent."""
    if low < 0 < high:
        return 0.0
    small, large = sorted((abs(low), abs(high)))
    if large <= 8 * small:
        return (low + high) / 2
    return math.copysign(math.sqrt(small * large) or large / 256, low + high)

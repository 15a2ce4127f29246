"""Check that two programs quantise to fp8 in the same way.

The float64 method removes every rounding, so it cannot see that one to fp8 was dropped, moved or
changed. This check runs both programs in float64 with only the fp8 roundings left in.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from vkpass.numeric.comparing.blocks import Runs, l2
from vkpass.numeric.comparing.comparison import HALF_ROUNDING
from vkpass.numeric.comparing.metrics import Cause, Fault
from vkpass.numeric.running.conditions import FLOAT32, FLOAT64, NATIVE
from vkpass.results import Kind

_NOISE = {FLOAT64: 1e-5, FLOAT32: 1e-4, NATIVE: HALF_ROUNDING}
"""By the least precise op, a bound on how far the values may differ before they are rounded."""
_TOTAL_FACTOR, _MEDIAN_FACTOR = 2, 4


def changed_quantisation(
    expected: Tensor,
    actual: Tensor,
    defined: Tensor | None,
    precision: int,
    nearby: Callable[[float], Iterable[Tensor]],
    least: float,
) -> Fault | None:
    """`nearby` gives `expected` again, on inputs moved by a relative amount.

    A relative change of `least` or less does not count.
    """
    runs, noise = Runs(expected, actual, expected, defined=defined), _NOISE[precision]
    rows = runs.norms(l2)
    total, size = float(rows.error.norm()), float(rows.size.norm())
    if total <= max(noise, least) * size:
        return None

    def median(other: Tensor) -> float:
        return float(runs.distance(_median, other, expected).median())

    # Noise moves a few values to the next fp8 code, which is a large step. So the total error is
    # compared with that on nearby inputs, and the median detects a change to most values.
    totals, medians = [0.0], [noise * float(runs.each_row(lambda b: _median(b.size)).median())]
    for moved in nearby(noise):
        totals.append(float(runs.distance(l2, moved, expected).norm()))
        medians.append(median(moved))
    if total <= _TOTAL_FACTOR * max(totals) and median(actual) <= _MEDIAN_FACTOR * max(medians):
        return None
    amount = f"by {total / size:.1%}" if total < size else "entirely"
    message = f"changes {amount}, as a rounding to fp8 was added, removed or changed"
    return Fault(
        Kind.PRECISION, message, runs.each_element(lambda b: b.error), False, Cause.ROUNDING
    )


def _median(rows: Tensor) -> Tensor:
    return torch.median(rows, dim=1).values

"""Criteria: the rules that say whether two values of one result are close enough.

`float64.py` holds the default criterion. To add one, subclass `Criterion` or `Elementwise`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vkpass.numeric.comparing.metrics import Fault, distance, share
from vkpass.numeric.comparing.paired_run import PairedRun
from vkpass.numeric.elements import as_pairs, as_real, tensor_or_none, unequal_bits
from vkpass.numeric.inputs.trials import Trial
from vkpass.results import Kind, Label, Results


@dataclass(frozen=True)
class ResultPair:
    """One result of a paired run, as the reference and the candidate computed it."""

    expected: Tensor
    actual: Tensor
    defined: Tensor | None
    """The elements to compare. None means all."""
    label: Label
    run: PairedRun
    trial: Trial
    from_candidate: bool = True
    """If false, `actual` comes from a second run of the reference."""
    finite_only: bool = False
    """Leave out the elements that are NaN or infinite on either side."""


class Criterion(ABC):
    exact = False
    """No rounding is allowed, and neither is another order of ties."""

    @abstractmethod
    def fault(
        self, expected: Tensor, actual: Tensor, defined: Tensor | None = None
    ) -> Fault | None:
        """Judge two tensors of one shape, in the elements that `defined` selects."""

    def fault_in(self, result: ResultPair) -> Fault | None:
        """Like `fault`, but the two programs are at hand, so a criterion may run them again."""
        return self.fault(result.expected, result.actual, result.defined)

    def for_sums(self, dtype: torch.dtype, noisy: Callable[[], Iterable[Tensor]]) -> "Criterion":
        """The criterion for a result that screening has reduced to weighted sums.

        The result had this `dtype`. `noisy` gives the reference's sums under other roundings.
        """
        return self

    def faults(self, expected: Results, actual: Results) -> Iterator[tuple[Label, Fault]]:
        """Judge each tensor and float. One whose shape or dtype differs is left to `structure`."""
        for label, value in expected.items():
            old, new = tensor_or_none(value), tensor_or_none(actual.get(label))
            if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
                continue
            if fault := self.fault(old, new):
                yield label, fault


class Elementwise(Criterion):
    """A criterion that judges each element by a mask."""

    kind = Kind.VALUE
    complaint = "differs"

    @abstractmethod
    def unequal(self, expected: Tensor, actual: Tensor) -> Tensor:
        """The elements that fail. The mask has the shape of `as_pairs(expected)`."""

    def fault(
        self, expected: Tensor, actual: Tensor, defined: Tensor | None = None
    ) -> Fault | None:
        actual = actual.to(expected.dtype)
        wrong = self.unequal(expected, actual)
        wrong = wrong if defined is None else wrong & defined
        if not wrong.any():
            return None
        gap = distance(as_pairs(expected), as_pairs(actual)).nan_to_num_(1, 1, 1).clamp_(min=1e-300)
        message = f"{self.complaint} in {share(wrong)}"
        return Fault(self.kind, message, gap.masked_fill_(~wrong, 0), certain=True)


class Bits(Elementwise):
    """The same bits, except that all NaNs are equal."""

    exact = True
    kind = Kind.BITS
    complaint = "is not bit for bit the same"

    def unequal(self, expected: Tensor, actual: Tensor) -> Tensor:
        return unequal_bits(expected, actual)


@dataclass(frozen=True)
class Tolerance(Elementwise):
    """Floats must be as close as `torch.isclose` asks, and integers must be equal."""

    rtol: float = 0.0
    atol: float = 0.0

    def unequal(self, expected: Tensor, actual: Tensor) -> Tensor:
        old, new = as_real(expected), as_real(actual)
        if not old.is_floating_point():
            return old != new
        return ~torch.isclose(new, old, self.rtol, self.atol, equal_nan=True)


BITS = Bits()

"""Apply a criterion to a paired run, leaving out what the reference itself leaves unspecified.

That is memory which nobody wrote, and the order of ties in ops such as `topk`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.comparing.criteria import Criterion, ResultPair
from vkpass.numeric.comparing.metrics import Fault, relative_gap, share
from vkpass.numeric.comparing.paired_run import CANDIDATE, REFERENCE, Pair, PairedRun, Rerun
from vkpass.numeric.elements import as_pairs, as_tensor, comparable, tensor_or_none, unequal_bits
from vkpass.numeric.inputs.trials import Trial
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.ties import (
    ORDERINGS,
    UNSPECIFIED,
    WHEN_SATURATED,
    changed_elements,
    other_answers,
)
from vkpass.results import Kind, Label, Results
from vkpass.values.tensors import same_bits

_DRIFT = 0.02


class JudgedRun(PairedRun):
    def __init__(
        self, pair: Pair, values: Sequence[Any], conditions: Conditions, criterion: Criterion
    ) -> None:
        super().__init__(pair, values, conditions)
        self.criterion = criterion
        self.mostly_tied: set[Label] = set()
        """The results that differ, and in which the order of ties decides most elements."""

    def fault(self, label: Label, trial: Trial, *, finite_only: bool = False) -> Fault | None:
        """Judge one result. None means that it passes."""
        find = partial(self._fault, label, self.seen[1], trial, finite_only=finite_only)
        fault, defined = find(None), None
        nans = (comparable(as_tensor(side[label])).isnan() for side in self.seen)
        if (fault or not torch.equal(*nans)) and (defined := self.defined(label)) is not None:
            fault = find(defined)
        if fault and self._reads_poison(label):
            message = "depends on memory that nobody wrote, or that lies out of bounds"
            return Fault(Kind.UNINITIALISED, message, fault.error, True)
        if fault is None or self.criterion.exact or trial.native:
            return fault
        expected, actual = (as_tensor(side[label]) for side in self.seen)
        ops = WHEN_SATURATED if trial.large else UNSPECIFIED
        others = self._other_answers(REFERENCE, label, ops)
        if any(same_bits(other, actual) for other in others):
            return None
        for tied in _tie_masks(changed_elements(expected, others), trial):
            if not (fault := find(~tied if defined is None else defined & ~tied)):
                self.mostly_tied |= {label} if _is_most(tied) else set()
                break
        return fault

    def _other_answers(self, side: int, label: Label, *ops: Any) -> list[Tensor]:
        return list(other_answers(partial(self.under, side, label), *ops))

    def unpromised_orders(self) -> Iterator[tuple[Label, Fault]]:
        """Find results where a stable sort became an op whose order of ties is unspecified."""
        if torch.ops.aten.sort.stable not in self.expected.dtypes or self.expected.drew_random:
            return
        for label in self.expected.outputs:
            expected, actual = (tensor_or_none(side.get(label)) for side in self.seen)
            if expected is None or actual is None or not same_bits(expected, actual):
                continue
            tied = changed_elements(actual, self._other_answers(CANDIDATE, label, ORDERINGS))
            if tied is None:
                continue
            if changed_elements(expected, self._other_answers(REFERENCE, label)) is None:
                message = (
                    f"depends in {share(tied)} on the order of ties, which the original's stable "
                    "sort promises and the new op does not"
                )
                yield label, Fault(Kind.VALUE, message, tied.float(), True)

    def reference_is_erratic(self, label: Label, trial: Trial) -> bool:
        """True if a second run of the reference fails the comparison with its first."""
        again = self.reference_again[0].seen
        if label not in again:
            return True
        first, second = (as_tensor(side[label]) for side in (self.seen[0], again))
        if same_bits(first, second):
            return False
        # Hidden state moves the oracle too, and then the tolerance would excuse anything.
        drifts = first.shape != second.shape or relative_gap(first, second) > _DRIFT
        return drifts or self._fault(label, again, trial, None, from_candidate=False) is not None

    def _fault(
        self,
        label: Label,
        side: Results,
        trial: Trial,
        defined: Tensor | None,
        **flags: bool,
    ) -> Fault | None:
        expected, actual = as_tensor(self.seen[0][label]), as_tensor(side[label])
        if expected.shape != actual.shape:
            return Fault(Kind.SHAPE, "changes shape", torch.ones_like(expected), True)
        return self.criterion.fault_in(
            ResultPair(expected, actual, defined, label, self, trial, **flags)
        )

    def defined(self, label: Label) -> Tensor | None:
        """The elements that do not depend on unwritten memory in the reference. None means all."""
        poisoned = _poisoned(self.seen[0], self.reference_again, label)
        return None if poisoned is None or not poisoned.any() else ~poisoned

    def leaves_undefined(self, label: Label) -> bool:
        """True if the reference has been seen to leave part of this value undefined."""
        return "reference_again" in vars(self) and self.defined(label) is not None

    def _reads_poison(self, label: Label) -> bool:
        poisoned = _poisoned(self.seen[1], self.candidate_again, label)
        defined = self.defined(label)
        if poisoned is None:
            return False
        return bool((poisoned if defined is None else poisoned & defined).any())


def _poisoned(first: Results, again: list[Rerun], label: Label) -> Tensor | None:
    """The elements that change when unwritten memory holds other bytes, and only then."""
    runs = [tensor_or_none(side.get(label)) for side in (first, *(run.seen for run in again))]
    original, same, other = runs
    if original is None or same is None or other is None:
        return None
    if len({(run.shape, run.dtype) for run in (original, same, other)}) > 1:
        return None
    varies = unequal_bits(original, same)
    moved = unequal_bits(same, other) & ~varies
    if varies.any():  # The result varies anyway, so only a large change counts.
        a, b = as_pairs(same).double(), as_pairs(other).double()
        moved &= ~torch.isclose(a, b, rtol=0.5, atol=1.0)
    return moved


def _tie_masks(tied: Tensor | None, trial: Trial) -> Iterator[Tensor]:
    """Masks to leave out: first the elements that depend on ties, and then their whole rows."""
    if tied is not None:
        yield tied
        # A few other orders do not show every answer to a tie among many values.
        rows = tied.any(-1, keepdim=True).expand_as(tied)
        if not (trial.audit and _is_most(rows)):
            yield rows


def _is_most(mask: Tensor) -> bool:
    return 2 * int(mask.count_nonzero()) > mask.numel()

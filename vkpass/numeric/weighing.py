"""Whether a fault in one value refutes, earns a warning, or was an accident of the inputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property

import torch

from vkpass.capture.tensors import tensors_in, whole_storage
from vkpass.numeric.conditions import Conditions
from vkpass.numeric.drawing import is_float
from vkpass.numeric.duel import Duel
from vkpass.numeric.metrics import Fault
from vkpass.numeric.observers import NearOverflow, is_near_overflow
from vkpass.numeric.recipes import GIVEN, LARGE_INTEGERS
from vkpass.numeric.subjects import fresh_copies
from vkpass.numeric.trials import Trial
from vkpass.results import Kind

_CONFIRMING_DRAWS = 3


class Weigher:
    def __init__(self, duel: Duel, trial: Trial, redraw: Callable[[int], Duel]) -> None:
        self._duel, self._trial, self._redraw = duel, trial, cache(redraw)

    def weigh(self, label: str, fault: Fault) -> Fault | None:
        """The fault as it stands, or made harmless, or None if it is not worth a word."""
        trial = self._trial
        if fault.harmless:
            return fault
        if self._holds_indices(label) and not trial.finite:
            return _warning(fault, "where indices are chosen among NaN or infinity")
        if self._holds_indices(label) and trial.extreme and trial.name != LARGE_INTEGERS:
            return None  # an argmax over values that all underflowed is arbitrary
        if fault.kind == Kind.LOST_NAN and not self._nan_is_owed(label):
            return _warning(fault, "which the original makes of an infinity or an empty mask")
        if fault.more_finite and trial.large and self._near_overflow:
            return _warning(replace(fault, kind=Kind.NEAR_OVERFLOW), "where the original overflows")
        if fault.certain:
            return fault
        if trial.extreme:
            return None
        if trial.large and self._near_overflow:
            overflowed = replace(fault, kind=Kind.NEAR_OVERFLOW, harmless=True)
            return overflowed if fault.kind == Kind.NEW_NAN else None
        if all(self._shows(self._redraw(draw + 1), label) for draw in range(_CONFIRMING_DRAWS)):
            return fault
        return _warning(fault, "but not on nearby inputs") if trial.name == GIVEN else None

    def _shows(self, duel: Duel, label: str) -> bool:
        if duel.expected.error or duel.actual.error:
            return duel.expected.error is None
        return label in duel.unequal() and duel.fault(label, self._trial) is not None

    def _holds_indices(self, label: str) -> bool:
        return getattr(self._duel.seen[0][label], "dtype", None) in (torch.int32, torch.int64)

    def _nan_is_owed(self, label: str) -> bool:
        """A safe softmax gives zeros for a row of -inf, which nobody calls a miscompile."""
        if self._trial.finite:
            return not self._trial.new_masks
        return self._shows(self._with_nan_for_infinity, label)

    @cached_property
    def _with_nan_for_infinity(self) -> Duel:
        values = fresh_copies(self._duel.values)
        for value, given in zip(values, self._duel.pair.example.values, strict=True):
            if is_float(value) and value.element_size() > 1 and not given.isinf().any():
                whole = whole_storage(value, value.dtype)
                whole[whole.isinf()] = torch.nan
        return Duel(self._duel.pair, values, self._duel.conditions)

    @cached_property
    def _near_overflow(self) -> bool:
        """True if the trial takes the reference nearer to overflow than the given inputs do."""
        pair, counts = self._duel.pair, []
        for values in (self._duel.values, pair.example.values):
            observer = NearOverflow()
            outcome = pair.reference.run(values, Conditions(self._duel.conditions.seed), observer)
            counts.append(observer.count + sum(map(is_near_overflow, tensors_in(outcome.outputs))))
        return counts[0] > counts[1]


def _warning(fault: Fault, clause: str) -> Fault:
    return replace(fault, message=f"{fault.message}, {clause}", harmless=True)

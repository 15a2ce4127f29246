"""The criterion for lossy passes, such as quantisation: a bound on each result's relative error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vkpass.numeric.comparing.blame import input_position
from vkpass.numeric.comparing.criteria import BITS, Criterion, ResultPair
from vkpass.numeric.comparing.metrics import Cause, Fault, share
from vkpass.numeric.elements import as_pairs, unequal_bits
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.inputs.trials import Trial
from vkpass.results import Kind, Role, Verdict
from vkpass.values.tensors import is_strided, whole_storage

_LARGEST_ERROR = 1e9  # The error of a result that should be zero is infinite, which JSON lacks.
_MASK = -1e4
_INDEX_DTYPES = (torch.int32, torch.int64, torch.bool)
_IN_RANGE = (TrialKind.GIVEN, TrialKind.REDRAWN, TrialKind.SIZES)


@dataclass(frozen=True)
class ErrorBound(Criterion):
    """Outside the range of the given inputs, only a new NaN or a new write is a fault."""

    limit: float

    def fault(
        self, expected: Tensor, actual: Tensor, defined: Tensor | None = None
    ) -> Fault | None:
        special = _new_nan(expected, actual, defined) or _lost_nan(expected, actual, defined)
        return special or self._beyond(*_error(expected, actual, defined, None))

    def fault_in(self, result: ResultPair) -> Fault | None:
        expected, actual, defined = result.expected, result.actual, result.defined
        given = _before_the_call(result)
        if given is not None and not unequal_bits(given, expected).any():
            return BITS.fault(expected, actual, defined)  # the original does not write it
        in_range = result.trial.kind in _IN_RANGE
        if not result.finite_only:
            if fault := _new_nan(expected, actual, defined):
                return _graded(fault, result.trial)
            if in_range and (fault := _lost_nan(expected, actual, defined)):
                return fault
        if not in_range:
            return None
        error, gap, measure = _error(expected, actual, defined, given)
        if result.from_candidate:
            result.run.errors[result.label] = error
        return self._beyond(error, gap, measure)

    def _beyond(self, error: float, gap: Tensor, measure: str) -> Fault | None:
        if error <= self.limit:
            return None
        message = f"has {measure} of {error:.3g}, and max_error is {self.limit:g}"
        return Fault(Kind.VALUE, message, gap, certain=True, cause=Cause.ERROR)


def _before_the_call(result: ResultPair) -> Tensor | None:
    """For an input or its storage, the value that the run started with."""
    position = input_position(result.label, result.run.pair.example.names)
    if position is None or not is_strided(given := result.run.values[position]):
        return None
    given = whole_storage(given, given.dtype) if result.label.role is Role.STORAGE else given
    fits = (given.shape, given.dtype) == (result.expected.shape, result.expected.dtype)
    return given.detach() if fits else None


def _error(
    expected: Tensor, actual: Tensor, defined: Tensor | None, given: Tensor | None
) -> tuple[float, Tensor, str]:
    """The error of a result, that of each element, and the name of the measure."""
    old, new = as_pairs(expected).double(), as_pairs(actual).double()
    counted = old.isfinite() & new.isfinite()
    counted = counted if defined is None else counted & defined
    # A small write to a large cache is measured against the write, or it could be dropped unseen.
    written = counted if given is None else counted & unequal_bits(given, expected)
    if expected.dtype in _INDEX_DTYPES:  # The next index is no closer to right than any other.
        wrong = (expected != actual) & counted
        error = int(wrong.sum()) / max(int(written.sum()), 1)
        return error, wrong.double(), "a share of wrong elements"
    gap = torch.where(counted, old - new, 0).abs_()
    size = _norm(old[written & ~_masked(old, new)])
    if given is not None:
        change = (old - as_pairs(given).double())[written]
        size = min(size, _norm(change.nan_to_num(torch.inf)))
    return min(_norm(gap) / max(size, 1e-300), _LARGEST_ERROR), gap, "a relative error"


def _masked(old: Tensor, new: Tensor) -> Tensor:
    """A mask's stand-in for minus infinity would swamp the norm, and so hide any error."""
    kept = (old == new) & (old <= _MASK) & old.isfinite()
    return kept & (old == old[kept].min()) if kept.any() else kept


def _norm(values: Tensor) -> float:
    """The squares of float64 values may overflow or vanish."""
    largest = float(values.abs().max()) if values.numel() else 0.0
    return largest * float((values / largest).norm()) if 0 < largest < torch.inf else largest


def _new_nan(expected: Tensor, actual: Tensor, defined: Tensor | None) -> Fault | None:
    old, new = as_pairs(expected).double(), as_pairs(actual).double()
    mask = (old.isfinite() & ~new.isfinite()) | (old.isinf() & new.isnan())
    return _special(Kind.NEW_NAN, "has new NaN or infinity", mask, defined)


def _lost_nan(expected: Tensor, actual: Tensor, defined: Tensor | None) -> Fault | None:
    old, new = as_pairs(expected).double(), as_pairs(actual).double()
    mask = (old.isnan() & ~new.isnan()) | (old.isinf() & (old != new))
    return _special(Kind.VALUE, "has lost a NaN or an infinity", mask, defined)


def _special(kind: Kind, message: str, mask: Tensor, defined: Tensor | None) -> Fault | None:
    mask = mask if defined is None else mask & defined
    if not mask.any():
        return None
    return Fault(kind, f"{message} in {share(mask)}", mask.float(), True, Cause.SPECIAL)


def _graded(fault: Fault, trial: Trial) -> Fault:
    """A narrower format has a smaller range on purpose, so the extreme scales only warn."""
    fault.verdict = None if trial.extreme else Verdict.REFUTED
    return fault

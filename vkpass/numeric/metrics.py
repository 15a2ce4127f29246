"""The float64 method, on one tensor. docs/verdicts.md explains it and its constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vkpass.capture.tensors import as_words, is_packed
from vkpass.numeric.conditions import FLOAT32, FLOAT64
from vkpass.results import Kind

POOLED_WIDTH = 64
ROW_FACTOR = 4
PEAK_FACTOR = 8
WIDE_TOLERANCE = {FLOAT64: 1e-6, FLOAT32: 1e-4}
"""Row-relative error allowed between the two float64 runs, by their least precise op."""

_ELEMENT_TOLERANCE = 1e-3
_PROBE_FACTOR = 10
# Sound library kernels for these differ by several ulps, and real losses are far beyond that.
_LEAST_ROUNDING = {torch.float32: 1e-6, torch.float64: 1e-12}
_GROSS = 0.1
_CANCELLED, _CANCELLED_SLACK = 16, 4


@dataclass
class Fault:
    kind: Kind
    message: str
    error: Tensor
    """For each element, how wrong it is."""
    certain: bool
    """False if rounding could have caused it by chance, so that it must repeat on fresh draws."""
    harmless: bool = False
    more_finite: bool = False
    """The candidate has a number where the reference has NaN or infinity."""


def unequal_bits(reference: Tensor, candidate: Tensor) -> Tensor:
    """The elements whose bits differ. All NaNs are equal."""
    differs = as_words(reference) != as_words(candidate)
    if reference.is_floating_point() or reference.is_complex():
        differs &= ~(as_real(reference).isnan() & as_real(candidate).isnan())
    return differs


def as_real(tensor: Tensor) -> Tensor:
    """Float64 for floats, with complex numbers as pairs. Integers stay exact."""
    if is_packed(tensor.dtype):
        return tensor.view(torch.uint8)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()).double()
    return tensor.double() if tensor.is_floating_point() else tensor


def comparable(tensor: Tensor) -> Tensor:
    """Like `as_real`, but with no copy where torch can compute in the tensor's own dtype."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return as_real(tensor) if tensor.element_size() == 1 else tensor


def distance(left: Tensor, right: Tensor) -> Tensor:
    gap = (left.double() - right.double()).abs()
    return gap if left.is_floating_point() else torch.where(left != right, gap.clamp(min=1), 0)


def pooled(tensor: Tensor) -> Tensor:
    """Rows of the last dimension, joined until each is wide enough for stable statistics."""
    last = tensor.shape[-1] if tensor.dim() else 1
    width = last * -(-POOLED_WIDTH // last)
    if missing := -tensor.numel() % width:
        tensor = torch.nn.functional.pad(tensor.flatten(), (0, missing))
    return tensor.contiguous().view(-1, width)


def _l2(errors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(pooled(errors), dim=1)


def _peak(errors: Tensor) -> Tensor:
    return pooled(errors).amax(1)


@dataclass
class Comparison:
    """One tensor from four runs, each through `as_real`."""

    dtype: torch.dtype
    reference: Tensor
    candidate: Tensor
    oracle: Tensor
    """The reference in float64, or the reference itself where there is no such run."""
    wide_candidate: Tensor | None
    precision: int
    """Of the least precise op that the float64 runs do not share."""
    pure: bool
    """No op of the float64 runs rounds."""
    probe: Callable[[float | None], Sequence[Tensor]]
    """The oracle again, on inputs moved by this relative amount, or else by one rounding."""
    defined: Tensor | None = None
    given: bool = False
    """The inputs are the user's, so a tie in them is no accident of drawing."""
    planted: bool = False
    """The inputs hold the program's own thresholds, so neither is a tie in these."""
    hard: bool = False
    """The inputs are not of the given kind, and may have been chosen to cancel."""
    saturated: bool = False
    """The inputs are so large that a row may cancel to nothing but the rounding of other rows."""

    def _masked(self, mask: Tensor) -> Tensor:
        return mask if self.defined is None else mask & self.defined

    @cached_property
    def _finite(self) -> Tensor:
        runs = (self.reference, self.candidate, self.oracle)
        return self._masked(torch.stack([run.isfinite() for run in runs]).all(0))

    @cached_property
    def _all_finite(self) -> bool:
        return bool(self._finite.all())

    def _where_finite(self, values: Tensor) -> Tensor:
        return values if self._all_finite else torch.where(self._finite, values, 0)

    def _gap(self, left: Tensor, right: Tensor) -> Tensor:
        return self._where_finite(distance(left, right)).nan_to_num(0, 0, 0)

    @cached_property
    def _reference_error(self) -> Tensor:
        return self._gap(self.reference, self.oracle)

    @cached_property
    def _candidate_error(self) -> Tensor:
        return self._gap(self.candidate, self.oracle)

    @cached_property
    def _native_gap(self) -> Tensor:
        return self._gap(self.candidate, self.reference)

    @cached_property
    def _wide_gap(self) -> Tensor:
        assert self.wide_candidate is not None
        return self._gap(self.wide_candidate, self.oracle)

    @cached_property
    def _size(self) -> Tensor:
        return self._where_finite(self.oracle.double().abs())

    @cached_property
    def _half_ulp(self) -> Tensor:
        if not self.reference.is_floating_point():
            return torch.zeros_like(self._size)
        info = torch.finfo(self.dtype)
        return self._size.clamp(min=info.smallest_normal) * _LEAST_ROUNDING.get(
            self.dtype.to_real(), info.eps / 2
        )

    @property
    def _has_float64_check(self) -> bool:
        return self.wide_candidate is not None and self.precision in WIDE_TOLERANCE

    def fault(self, *, finite_inputs: bool) -> Fault | None:
        fault = self._special(finite_inputs) or self._in_float64() or self._in_single_elements()
        if fault or (self.saturated and self._has_float64_check):
            return fault
        return self._natively() or self._skipped_rounding()

    def agrees_in_float64(self) -> bool:
        return (self._in_float64() or self._in_single_elements()) is None

    def _special(self, finite_inputs: bool) -> Fault | None:
        """New NaN or infinity, and lost ones, unless the reference's own rounding made them."""
        if self._all_finite or not self.reference.is_floating_point():
            return None
        reference, candidate, oracle = self.reference, self.candidate, self.oracle
        wide = candidate if self.wide_candidate is None else self.wide_candidate
        representable = oracle.abs() <= torch.finfo(self.dtype).max
        infinite = reference.isinf() & (reference == oracle)
        # With infinite inputs, a sound rewrite can turn one non-finite value into another.
        swapped = (candidate != reference) & (wide != oracle) & (wide.isfinite() | finite_inputs)
        lost = reference.isnan() & oracle.isnan()
        lost &= ~(candidate.isnan() | wide.isnan()) & (candidate.isfinite() | finite_inputs)
        cases = (
            (
                Kind.NEW_NAN,
                "has new NaN or infinity",
                reference.isfinite() & representable & ~candidate.isfinite(),
            ),
            (Kind.LOST_NAN, "has lost a NaN", lost),
            (Kind.VALUE, "has lost an infinity", infinite & swapped),
        )
        for kind, message, mask in cases:
            if (mask := self._masked(mask)).any():
                in_float64_too = kind != Kind.NEW_NAN or bool((mask & ~wide.isfinite()).any())
                certain = in_float64_too and self.wide_candidate is not None
                finite = bool(candidate[mask].isfinite().all())
                message = f"{message} in {_share(mask)}"
                return Fault(kind, message, mask.double(), certain, more_finite=finite)
        return None

    def _in_float64(self) -> Fault | None:
        """The two programs compute different functions."""
        if self.wide_candidate is None or self.precision not in WIDE_TOLERANCE:
            return None
        gap = self._wide_gap
        error, size, own = _l2(gap), _l2(self._size), _l2(self._reference_error)
        tolerance = WIDE_TOLERANCE[self.precision]
        # A row that is all cancellation is noise in float64 too, only much smaller.
        allowed = torch.maximum(size * tolerance * self.reference.is_floating_point(), own * 1e-5)
        if not (error > allowed).any():
            return None
        theirs = _l2(self._gap(self.candidate, self.wide_candidate))
        if self.saturated:
            allowed = torch.maximum(allowed, theirs * 1e-5).clamp(min=1e-9 * float(size.max()))
        # A true difference also shows natively, or lies within the native rounding.
        visible = _l2(self._native_gap) + own + _l2(self._half_ulp)
        suspect = (error > allowed) & (error <= 16 * visible)
        if not suspect.any():
            return None
        # At a discontinuity any probe moves the oracle. The difference is real all the same if
        # neither side's rounding plays a part in it.
        settled = suspect & (own + theirs <= (_GROSS if self.given or self.planted else 0) * error)
        for moved in self.probe(tolerance / _PROBE_FACTOR):
            suspect &= settled | (error > _PROBE_FACTOR * _l2(self._gap(moved, self.oracle)))
        if not suspect.any():
            return None
        relative = float((error / size.clamp(min=1e-300))[suspect].max())
        amount = f"by {relative:.2g} of a row's norm" if relative < 1e3 else f"in {_share(gap > 0)}"
        certain = self.pure or (self.given and bool(settled.any()))
        return Fault(Kind.VALUE, f"differs {amount}, in float64 too", gap, certain)

    def _in_single_elements(self) -> Fault | None:
        """A huge neighbour, such as a mask value, must not hide a wrong element in its row."""
        wide = self.wide_candidate
        if wide is None or self.precision != FLOAT64 or self.saturated or self.dtype.itemsize > 4:
            return None
        gap, native = self._wide_gap, self._native_gap
        wrong = (gap > self._size * _ELEMENT_TOLERANCE + 1e-12) & (native > 0) & (gap > native / 2)
        for moved in self.probe(WIDE_TOLERANCE[FLOAT64] / _PROBE_FACTOR) if wrong.any() else ():
            wrong &= gap * _ELEMENT_TOLERANCE > self._gap(moved, self.oracle)
        if not wrong.any():
            return None
        return Fault(Kind.VALUE, f"differs in {_share(wrong)}, in float64 too", gap * wrong, False)

    def _natively(self) -> Fault | None:
        """The candidate is much further from the truth than the reference is."""
        gap, own = self._candidate_error, self._reference_error
        for norm, factor, word in ((_l2, ROW_FACTOR, "row"), (_peak, PEAK_FACTOR, "largest")):
            error, floor = norm(gap), norm(self._half_ulp)
            if self.saturated:
                floor = floor.clamp(min=float(floor.max()))
            usual = torch.maximum(norm(own), floor)
            if not (error > factor * usual).any():
                continue
            if self.hard and self.reference.is_floating_point():
                # Where the reference cancels, sound kernels differ by more.
                rounding = norm(self._size) * torch.finfo(self.dtype).eps / 2
                cancels = norm(own) > torch.maximum(_CANCELLED * rounding, floor)
                usual = torch.where(cancels, _CANCELLED_SLACK * usual, usual)
                if not (error > factor * usual).any():
                    continue
            # An error that one rounding of the inputs could cause is not the candidate's fault.
            for moved in self.probe(None):
                floor = torch.maximum(floor, norm(self._gap(moved, self.oracle)))
            usual = torch.maximum(usual, floor)
            worse = error > factor * usual
            # Where rounding flips a decision, the reference loses about as many rows as it wins.
            better = norm(own) > factor * torch.maximum(error, floor)
            if worse.sum() > 3 * better.sum():
                gross = (_l2(gap) > _GROSS * _l2(self._size))[worse].any()
                ratio = float((error / usual)[worse].max())
                times = f"{ratio:.3g} times" if ratio < 1e9 else "far beyond"
                message = f"has a {word} error {times} what rounding explains"
                return Fault(Kind.VALUE if gross else Kind.PRECISION, message, gap, False)
        return None

    def _skipped_rounding(self) -> Fault | None:
        """More exact is allowed, but a quantisation that has vanished is worth a warning."""
        if not self.given:
            return None
        gap = self._native_gap
        moved, theirs = gap.norm(), self._candidate_error.norm()
        usual = max(ROW_FACTOR * max(theirs, self._half_ulp.norm()), 0.01 * self._size.norm())
        if moved <= usual:
            return None
        message = f"moves by {moved / self._size.norm():.1%}, as a coarse rounding is gone"
        return Fault(Kind.PRECISION, message, gap, certain=False, harmless=True)


def _share(mask: Tensor) -> str:
    return f"{int(mask.sum())} of {mask.numel()} elements"


def bit_fault(reference: Tensor, candidate: Tensor, defined: Tensor | None) -> Fault | None:
    differs = unequal_bits(reference, candidate)
    differs = differs if defined is None else differs & defined
    if not differs.any():
        return None
    gap = distance(as_real(reference), as_real(candidate)).nan_to_num(1, 1, 1).clamp(min=1e-300)
    message = f"is not bit for bit the same in {_share(differs)}"
    return Fault(Kind.BITS, message, torch.where(differs, gap, 0), True)

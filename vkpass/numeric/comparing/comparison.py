"""The measurements of the float64 method on one result. See docs/design/testing.md."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vkpass.numeric.comparing.blocks import Block, Norm, Norms, Runs, flat, l2, peak
from vkpass.numeric.comparing.metrics import Cause, Fault, share
from vkpass.numeric.inputs.trials import Trial
from vkpass.numeric.running.conditions import FLOAT32, FLOAT64, NATIVE
from vkpass.results import Kind

ROW_FACTOR = 4
PEAK_FACTOR = 8
WIDE_TOLERANCE = {FLOAT64: 1e-6, FLOAT32: 1e-4}
"""Row-relative error allowed between the two float64 runs, by their least precise op."""
HALF_ROUNDING = 2.0**-8
"""The relative error of one rounding to bfloat16, the coarser of the 16-bit formats."""

_ELEMENT_TOLERANCE = 1e-3
_STABILITY_FACTOR = 10
_GROSS = 0.1
_LEAST_GROSS = 1e-4  # On tiny inputs, a smaller error may be the rounding of a value near 1.
_CANCELLED, _CANCELLED_SLACK = 16, 4
_MOST_EXPLAINED = 0.25
_CHANCE = 3  # By chance, one side may have this many times as many bad rows as the other.


@dataclass(frozen=True)
class FurtherRuns:
    """More runs that compute the same result. Each is made only when a check asks for it."""

    oracle: Callable[[float | None], Iterable[Tensor]] = lambda amount: ()
    """The oracle on inputs moved by this relative amount. None moves them by one rounding."""
    candidate: Callable[[float], Iterable[Tensor]] = lambda amount: ()
    """The candidate in its own dtypes, on inputs moved by this relative amount."""
    rerounded: Callable[[], Iterable[Tensor]] = lambda: ()
    """The reference in its own dtypes, with each intermediate value moved by one rounding."""
    tipped: Callable[[], Iterable[tuple[Tensor, Tensor]]] = lambda: ()
    """Both float64 runs, with each inexact intermediate value moved very slightly."""
    rescaled: Callable[[], Sequence[Sequence[Tensor]]] = lambda: ()
    """Float64 runs on activations scaled by factors near 1, in four groups: the reference scaled
    up, the reference scaled down, and the same two for the candidate."""


@dataclass
class Comparison:
    runs: Runs
    trial: Trial
    further: FurtherRuns
    precision: int = NATIVE
    """The lowest precision among the ops that only one of the float64 runs calls."""
    pure: bool = False
    """Every op of the float64 runs really ran in float64."""
    given: bool = False
    """The inputs are the user's, so a tie in them is not an accident of random inputs."""
    half_roundings: int = 0
    """How many ops of the reference work on 16-bit floats."""

    @cached_property
    def _l2(self) -> Norms:
        return self.runs.norms(l2)

    @cached_property
    def _peak(self) -> Norms:
        return self.runs.norms(peak)

    @property
    def _floats(self) -> bool:
        return self.runs.reference.is_floating_point()

    @property
    def _has_float64_check(self) -> bool:
        return self.runs.wide is not None and self.precision in WIDE_TOLERANCE

    def _moved(self, norm: Norm, amount: float | None) -> Tensor:
        """For each row, the largest change in the oracle when the inputs move by `amount`."""
        return self._furthest(norm, self.further.oracle(amount), self.runs.oracle)

    def _furthest(self, norm: Norm, others: Iterable[Tensor], origin: Tensor) -> Tensor:
        furthest = torch.zeros_like(self._l2.size)
        for other in others:
            furthest = torch.maximum(furthest, self.runs.distance(norm, other, origin))
        return furthest

    def fault(self, *, finite_only: bool = False) -> Fault | None:
        """With `finite_only`, a NaN or an infinity on either side is no fault."""
        fault = (None if finite_only else self._special()) or self.in_float64()
        if not self.trial.large:
            return fault or self._natively() or self._lost_rounding()
        # On large values, a row may cancel until only the rounding of other rows is left.
        fault = fault or self._out_of_range()
        return fault if fault or self._has_float64_check else self._natively()

    def in_float64(self) -> Fault | None:
        """Find a difference between the float64 runs, which rounding cannot explain."""
        return self._in_rows() or self._in_single_elements()

    def _special(self) -> Fault | None:
        """Find a new or a lost NaN or infinity, unless the reference's rounding caused it."""
        runs, finite_inputs = self.runs, self.trial.finite
        if not self._floats or runs.each_row(lambda b: torch.tensor([b.all_finite])).all():
            return None

        def new(b: Block) -> Tensor:
            representable = b.oracle.abs() <= torch.finfo(runs.dtype).max
            return b.reference.isfinite() & representable & ~b.candidate.isfinite()

        def lost_nan(b: Block) -> Tensor:
            lost = b.reference.isnan() & b.oracle.isnan() & ~(b.candidate.isnan() | b.wide.isnan())
            return lost & (b.candidate.isfinite() | finite_inputs)

        def lost_infinity(b: Block) -> Tensor:
            lost = b.reference.isinf() & (b.reference == b.oracle) & (b.candidate != b.reference)
            # With infinite inputs, a sound rewrite can turn one non-finite value into another.
            return lost & (b.wide != b.oracle) & (b.wide.isfinite() | finite_inputs)

        def wide_is_finite(b: Block) -> Tensor:
            return b.wide.isfinite()

        def where(test: Callable[[Block], Tensor]) -> Tensor:
            return runs.each_element(lambda b: b.where_defined(test(b)))

        cases = (
            (Kind.NEW_NAN, "has new NaN or infinity", new),
            (Kind.LOST_NAN, "has lost a NaN", lost_nan),
            (Kind.VALUE, "has lost an infinity", lost_infinity),
        )
        for kind, message, test in cases:
            if (mask := where(test)).any():
                in_float64_too = test is not new or (mask & ~where(wide_is_finite)).any()
                certain = bool(in_float64_too) and runs.wide is not None
                finite = not (mask & ~where(lambda b: b.candidate.isfinite())).any()
                message = f"{message} in {share(mask)}"
                return Fault(
                    kind, message, mask.float(), certain, Cause.SPECIAL, more_finite=finite
                )
        return None

    def _in_rows(self) -> Fault | None:
        if not self._has_float64_check:
            return None
        rows, tolerance = self._l2, WIDE_TOLERANCE[self.precision]
        error, size = rows.wide_gap, rows.size
        old_rounding, new_rounding = rows.reference_rounding, rows.candidate_rounding
        # A row that cancels completely is noise in float64 too, though much smaller noise.
        allowed = torch.maximum(size * tolerance * self._floats, old_rounding * 1e-5)
        if self.trial.large:
            floor = 1e-9 * float(size.max())
            allowed = torch.maximum(allowed, new_rounding * 1e-5).clamp(min=floor)
        # A real difference also shows in the native dtypes, unless their rounding hides it.
        visible = error <= 16 * (rows.native_gap + old_rounding + rows.half_ulp)
        suspect = (error > allowed) & visible
        if not suspect.any():
            return None
        stable = error > _STABILITY_FACTOR * self._moved(l2, tolerance / _STABILITY_FACTOR)
        # At a discontinuity, any move of the inputs moves the oracle. The difference still counts
        # if neither side's rounding contributes to it.
        deliberate = self.given or self.trial.planted
        settled = suspect & (old_rounding + new_rounding <= (_GROSS if deliberate else 0) * error)
        if (settled & ~stable).any():
            settled &= error > _STABILITY_FACTOR * self._tipped()
        if not self.pure and (ties := settled & ~stable).any():
            # Values inside a kernel cannot be moved. One row may look like an exact tie by chance,
            # so the majority of the rows decides.
            exact = ties & self._has_exact_tie()
            settled &= bool(2 * exact.sum() > ties.sum())
        suspect &= settled | stable
        if not suspect.any():
            return None
        gap = self.runs.each_element(lambda b: b.wide_gap)
        relative = float((error / size.clamp(min=1e-300))[suspect].max())
        amount = f"by {relative:.2g} of a row's norm" if relative < 1e3 else f"in {share(gap)}"
        certain = self.pure or (self.given and bool(settled.any()))
        gross = bool((suspect & (error > (_GROSS * size).clamp(min=_LEAST_GROSS))).any())
        message = f"differs {amount}, in float64 too"
        return Fault(
            Kind.VALUE, message, gap, certain, Cause.FUNCTION, gross=gross, in_float64=True
        )

    def _tipped(self) -> Tensor:
        """For each row, how far it moves if each tie that rounding produced goes the other way."""
        runs, furthest = self.runs, torch.zeros_like(self._l2.size)
        assert runs.wide is not None
        for oracle, wide in self.further.tipped():
            moved = runs.distance(l2, oracle, runs.oracle) + runs.distance(l2, wide, runs.wide)
            furthest = torch.maximum(furthest, moved)
        return furthest

    def _has_exact_tie(self) -> Tensor:
        """The rows in which a rule breaks a tie, rather than the rounding inside a kernel.

        As the inputs are scaled, an exact tie falls one way on all larger ones and the other way
        on all smaller ones, or else the two sides go on differing. A tie under a dynamic scale
        stays a tie, and rounding decides it afresh each time.
        """
        error, groups = self._l2.wide_gap, self.further.rescaled()
        if not groups or not all(groups):
            return error > 0

        def differ(left: Tensor, right: Tensor) -> Tensor:
            return error <= _STABILITY_FACTOR * self.runs.distance(l2, left, right)

        larger, smaller, candidate, _ = (group[0] for group in groups)
        exact = differ(larger, smaller) | differ(larger, candidate)
        for first, *others in groups:
            for other in others:
                exact &= ~differ(first, other)
        return exact

    def _in_single_elements(self) -> Fault | None:
        """A huge neighbour, such as a mask value, must not hide a wrong element in its row."""
        runs = self.runs
        if runs.wide is None or self.precision != FLOAT64:
            return None
        if self.trial.large or runs.dtype.itemsize > 4:
            return None

        def is_off(b: Block) -> Tensor:
            shows = (b.native_gap > 0) & (b.wide_gap > b.native_gap / 2)
            return shows & (b.wide_gap > b.size * _ELEMENT_TOLERANCE + 1e-12)

        def is_stable(moved: Tensor) -> Tensor:
            return runs.each_element(
                lambda b: b.wide_gap * _ELEMENT_TOLERANCE > b.gap(b.cut(moved), b.oracle)
            )

        wrong = runs.each_element(is_off)
        if not wrong.any():
            return None
        for moved in self.further.oracle(WIDE_TOLERANCE[FLOAT64] / _STABILITY_FACTOR):
            wrong &= is_stable(flat(moved))
        if not wrong.any():
            return None
        gap = runs.each_element(lambda b: b.wide_gap) * wrong
        message = f"differs in {share(wrong)}, in float64 too"
        return Fault(Kind.VALUE, message, gap, False, Cause.FUNCTION, in_float64=True)

    def _natively(self) -> Fault | None:
        """Find rows in which the candidate is much further from the oracle than the reference."""
        checks = ((l2, self._l2, ROW_FACTOR, "row"), (peak, self._peak, PEAK_FACTOR, "largest"))
        for norm, rows, factor, word in checks:
            error, old_rounding, floor = rows.error, rows.reference_rounding, rows.half_ulp
            if self.trial.large:
                floor = floor.clamp(min=float(floor.max()))
            usual = torch.maximum(old_rounding, floor)
            if not self.trial.audit and self._floats:
                # These inputs may have been chosen to cancel, and then sound kernels differ more.
                rounding = rows.size * torch.finfo(self.runs.dtype).eps / 2
                cancels = old_rounding > torch.maximum(_CANCELLED * rounding, floor)
                usual = torch.where(cancels, _CANCELLED_SLACK * usual, usual)
            if not (error > factor * usual).any():
                continue
            # An error that one rounding of the inputs could cause is not the candidate's fault.
            floor = torch.maximum(floor, self._moved(norm, None))
            if self.trial.large:  # A saturated softmax's gradient is 0 only if two roundings agree.
                noise = self._furthest(norm, self.further.rerounded(), self.runs.reference)
                floor = torch.maximum(floor, noise)
            usual = torch.maximum(usual, floor)
            worse = error > factor * usual
            # Where rounding flips a decision, the reference loses about as many rows as it wins.
            better = old_rounding > factor * torch.maximum(error, floor)
            if worse.sum() > _CHANCE * better.sum():
                if _has_equals(rows, worse, factor) and not self._stay(norm, error, worse):
                    continue
                gross = bool((self._l2.error > _GROSS * self._l2.size)[worse].any())
                ratio = float((error / usual)[worse].max())
                times = f"{ratio:.3g} times" if ratio < 1e9 else "far beyond"
                message = f"has a {word} error {times} what rounding explains"
                gap = self.runs.each_element(lambda b: b.error)
                kind = Kind.VALUE if gross else Kind.PRECISION
                return Fault(kind, message, gap, False, Cause.ERROR, gross=gross)
        return None

    def _stay(self, norm: Norm, error: Tensor, worse: Tensor) -> bool:
        """True if most `worse` rows are about the same on nearby inputs, where flips would move."""
        moved = self._furthest(norm, self.further.candidate(HALF_ROUNDING), self.runs.candidate)
        return bool(2 * (moved < error / 2)[worse].sum() >= worse.sum())

    def _out_of_range(self) -> Fault | None:
        """Find a row that is grossly wrong on nearby inputs too, as after a hidden overflow.

        A decision that rounding has flipped gives a gross error too, but flips back nearby.
        """
        runs, rows = self.runs, self._peak
        noise = rows.reference_rounding.clamp(min=float(rows.half_ulp.max()))
        least = torch.maximum(_GROSS * rows.size, PEAK_FACTOR * noise).clamp(min=_LEAST_GROSS)
        if not self._floats:
            least = least.clamp(min=1)  # A tie can explain an error of 1.
        if not (wrong := rows.error > least).any():
            return None
        nearby = 2 * HALF_ROUNDING
        wrong &= rows.error > ROW_FACTOR * self._moved(peak, nearby)
        for moved in self.further.candidate(nearby) if wrong.any() else ():
            # Noise from a cancellation, as in a saturated softmax, differs on each nearby input.
            wrong &= runs.distance(peak, moved, runs.candidate) < rows.error / 8
        if not wrong.any():
            return None
        message = "is grossly wrong on large values that the original handles, as after an overflow"
        gap = runs.each_element(lambda b: b.error)
        return Fault(Kind.VALUE, message, gap, False, Cause.RANGE, gross=True)

    def _lost_rounding(self) -> Fault | None:
        """Find a result that became more exact by more than 16-bit rounding explains."""
        if not self.trial.audit:
            return None
        rows = self._l2
        parts = (rows.native_gap, rows.size, rows.error, rows.half_ulp)
        moved, size, error, half_ulp = (float(part.norm()) for part in parts)
        explained = min(HALF_ROUNDING * (1 + 4 * self.half_roundings**0.5), _MOST_EXPLAINED)
        if moved <= max(explained * size, ROW_FACTOR * max(error, half_ulp)):
            return None
        # A result that cancels to zero is noise at any precision. One that measures a rounding,
        # such as x - bfloat16(x), becomes exactly zero without it.
        if max(size, error) > 0 and size < 1e-6 * moved:
            return None
        if moved <= 2 * float(self._moved(l2, HALF_ROUNDING).norm()):
            return None
        amount = f"by {moved / size:.1%}" if moved < size else "entirely"
        message = f"changes {amount}, as a rounding is gone; 16-bit rounding explains less"
        gap = self.runs.each_element(lambda b: b.native_gap)
        return Fault(Kind.PRECISION, message, gap, False, Cause.ROUNDING)


def _has_equals(rows: Norms, worse: Tensor, factor: float) -> bool:
    """True if the reference has about as many rows that are as bad as the candidate's `worse` ones.

    A flipped ReLU spoils many rows of a gradient at once, so wins and losses seldom balance. Errors
    count both as they are and relative to the row, or a huge or a cancelled row would excuse all.
    """
    size = rows.size.clamp(min=1e-300)
    old, new = (torch.stack([e, e / size]) for e in (rows.reference_rounding, rows.error))
    new = new[:, worse]
    equals = old[:, (old >= new.median(1, keepdim=True).values).all(0)]
    if new.shape[1] > _CHANCE * equals.shape[1]:
        return False
    return bool((new.amax(1) <= factor * equals.amax(1)).all())

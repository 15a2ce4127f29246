"""What is wrong with each value that differs between two runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.comparing.blocks import Runs
from vkpass.numeric.comparing.comparison import Comparison, Probes
from vkpass.numeric.comparing.metrics import (
    Fault,
    as_pairs,
    bit_fault,
    comparable,
    relative_gap,
    share,
    unequal_bits,
)
from vkpass.numeric.comparing.paired_run import (
    CANDIDATE,
    REFERENCE,
    SIDES,
    Pair,
    PairedRun,
    Rerun,
    as_tensor,
    precision_of,
    tensor_or_none,
)
from vkpass.numeric.comparing.quantisation import changed_quantisation
from vkpass.numeric.inputs.trials import Trial
from vkpass.numeric.running.conditions import NATIVE, Conditions, Outcome
from vkpass.numeric.running.ties import (
    ORDERINGS,
    UNSPECIFIED,
    WHEN_SATURATED,
    changed_elements,
    other_answers,
)
from vkpass.numeric.running.widening import fp8_kept, is_fp8
from vkpass.results import Kind, Label, Results, Verdict
from vkpass.values.tensors import same_bits, tensors_in

_DRIFT = 0.02
_FP8_STEP = 1 / 16
_ROUNDINGS_IN_A_KERNEL = 16


class JudgedRun(PairedRun):
    def __init__(self, pair: Pair, values: Sequence[Any], conditions: Conditions) -> None:
        super().__init__(pair, values, conditions)
        self.mostly_tied: set[Label] = set()
        """The values that differ, and of which ties leave less than half to compare."""

    def fault(self, label: Label, trial: Trial, *, specials: bool = True) -> Fault | None:
        """What is wrong with one value, leaving out elements that the reference never defined."""
        find = partial(self._fault, label, self.seen[1], trial, specials=specials)
        fault, defined = find(None), None
        nans = (comparable(as_tensor(side[label])).isnan() for side in self.seen)
        if (fault or not torch.equal(*nans)) and (defined := self.defined(label)) is not None:
            fault = find(defined)
        if fault and self._reads_poison(label):
            message = "depends on memory that nobody wrote, or that lies out of bounds"
            return Fault(Kind.UNINITIALISED, message, fault.error, True)
        if fault is None or self.pair.exact or trial.native:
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
        return list(other_answers(partial(self._under, side, label), *ops))

    def unpromised_orders(self) -> Iterator[tuple[Label, Fault]]:
        """The results of a stable sort that the candidate gets right only on this device."""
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
        """True if the reference, run again, would fail in the candidate's place."""
        again = self._reference_again[0].seen
        if label not in again:
            return True
        first, second = (as_tensor(side[label]) for side in (self.seen[0], again))
        if same_bits(first, second):
            return False
        # Hidden state moves the oracle too, and then the tolerance would excuse anything.
        drifts = first.shape != second.shape or relative_gap(first, second) > _DRIFT
        return drifts or self._fault(label, again, trial, None, wide=False) is not None

    def _fault(
        self,
        label: Label,
        side: Results,
        trial: Trial,
        defined: Tensor | None,
        wide: bool = True,
        specials: bool = True,
    ) -> Fault | None:
        expected, actual = as_tensor(self.seen[0][label]), as_tensor(side[label])
        if expected.shape != actual.shape:
            return Fault(Kind.SHAPE, "changes shape", torch.ones_like(expected), True)
        if self.pair.exact:
            return bit_fault(expected, actual.to(expected.dtype), defined)
        if expected.dtype == actual.dtype and self._is_integer_arithmetic(expected):
            fault = bit_fault(expected, actual, defined)
            return fault and replace(fault, kind=Kind.VALUE)
        oracle = None if trial.native else self._oracle(label)
        wide = wide and oracle is not None
        probes = Probes(
            oracle=partial(self._probe, label, REFERENCE, oracle is not None),
            candidate=partial(self._probe, label, CANDIDATE, False),
            tipped=partial(self._tipped, label),
            rescaled=partial(self._rescaled, label),
        )
        natively = partial(Runs, expected, actual, expected if oracle is None else oracle)
        comparison = Comparison(
            natively(self._value(self._wide_actual, label) if wide else None, defined),
            trial,
            Probes() if trial.native else probes,
            precision=self.precision if wide else NATIVE,
            pure=wide and not (self._wide_expected.narrowed or self._wide_actual.narrowed),
            given=self.values is self.pair.example.values,
            half_roundings=self._half_roundings,
        )
        fault = comparison.fault(specials=specials)
        if fault and wide and fault.kind == Kind.VALUE and self._folds_constants(label, comparison):
            comparison = replace(comparison, runs=natively(None, defined), precision=NATIVE)
            fault = comparison.fault(specials=specials)
        if fault is None and wide and self._may_differ_in_fp8(expected, actual, trial):
            return self._quantisation_fault(label, defined, comparison.precision)
        return fault

    @cached_property
    def _shows_fp8(self) -> bool:
        return _has_fp8(self.expected) or _has_fp8(self.actual)

    def _may_differ_in_fp8(self, expected: Tensor, actual: Tensor, trial: Trial) -> bool:
        if trial.audit:  # an op may round inside
            return self._shows_fp8 or bool(self.expected.opaque or self.actual.opaque)
        # Formats with one mantissa differ in their range, which shows as a large gap.
        ordinary = trial.finite and not trial.large
        return ordinary and self._shows_fp8 and relative_gap(actual, expected) > _FP8_STEP

    @cached_property
    def _half_roundings(self) -> int:
        calls = (call for calls in self.expected.dtypes.values() for call in calls)
        count = sum(torch.bfloat16 in call or torch.float16 in call for call in calls)
        return count + _ROUNDINGS_IN_A_KERNEL * min(count, len(self.expected.opaque))

    def _is_integer_arithmetic(self, result: Tensor) -> bool:
        """True if the reference never meets a float, so that no rounding excuses anything."""
        calls = (call for calls in self.expected.dtypes.values() for call in calls)
        dtypes = {result.dtype, *(dtype for call in calls for dtype in call)}
        return not (
            self.expected.opaque or any(d.is_floating_point or d.is_complex for d in dtypes)
        )

    def _folds_constants(self, label: Label, comparison: Comparison) -> bool:
        """True if the float64 runs differ only because one side has its constants rounded."""
        oracle, wide = (self._value(run, label) for run in self._with_rounded_constants)
        before = [self._value(run, label) for run in (self._wide_expected, self._wide_actual)]
        if oracle is None or wide is None or before[0] is None or before[1] is None:
            return False
        if same_bits(oracle, before[0]) and same_bits(wide, before[1]):
            return False
        expected, actual = (as_tensor(side[label]) for side in self.seen)
        runs = Runs(expected, actual, oracle, wide, comparison.runs.defined)
        return replace(comparison, runs=runs, probes=Probes()).in_float64() is None

    def _quantisation_fault(
        self, label: Label, defined: Tensor | None, precision: int
    ) -> Fault | None:
        def quantised(side: int, values: Sequence[Any]) -> Rerun:
            return self._rerun(side, self._with_given_fp8(values), wide=True, within=fp8_kept())

        def probe(amount: float) -> list[Tensor]:
            runs = (quantised(REFERENCE, v) for v in self._moved(self._untied, amount, True))
            return self._values(self._kept(("fp8", amount), runs), label)

        runs = self._kept("fp8", (quantised(side, self._untied) for side in SIDES))
        if len(values := self._values(runs, label)) < 2:
            if not self._shows_fp8 or self._wide_actual.error:
                return None
            message = "differs, and its roundings to fp8 could not be compared: try exact=True"
            error = torch.ones_like(as_pairs(as_tensor(self.seen[0][label])), dtype=torch.float32)
            return Fault(Kind.NOT_CHECKED, message, error, True, verdict=Verdict.UNKNOWN)
        precision = max(precision, precision_of(*runs))
        # A kernel that rounds natively may also differ by its own 16-bit roundings.
        least = _FP8_STEP / 4 if precision == NATIVE and not self._shows_fp8 else 0.0
        return changed_quantisation(values[0], values[1], defined, precision, probe, least)

    def defined(self, label: Label) -> Tensor | None:
        """The elements that do not depend on poison in the reference. None if that is all."""
        poisoned = _poisoned(self.seen[0], self._reference_again, label)
        return None if poisoned is None or not poisoned.any() else ~poisoned

    def leaves_undefined(self, label: Label) -> bool:
        """True if the reference has been seen to leave part of this value undefined."""
        return "_reference_again" in vars(self) and self.defined(label) is not None

    def _reads_poison(self, label: Label) -> bool:
        poisoned, defined = (
            _poisoned(self.seen[1], self._candidate_again, label),
            self.defined(label),
        )
        if poisoned is None:
            return False
        return bool((poisoned if defined is None else poisoned & defined).any())


def _poisoned(first: Results, again: list[Rerun], label: Label) -> Tensor | None:
    """The elements that change with the poison, and not from one run to the next."""
    runs = [tensor_or_none(side.get(label)) for side in (first, *(run.seen for run in again))]
    original, same, other = runs
    if original is None or same is None or other is None:
        return None
    if len({(run.shape, run.dtype) for run in (original, same, other)}) > 1:
        return None
    moved = unequal_bits(same, other) & ~unequal_bits(original, same)
    if unequal_bits(original, same).any():  # noisy anyway, so only a gross change counts
        a, b = as_pairs(same).double(), as_pairs(other).double()
        moved &= ~torch.isclose(a, b, rtol=0.5, atol=1.0)
    return moved


def _tie_masks(tied: Tensor | None, trial: Trial) -> Iterator[Tensor]:
    """The elements that the reference leaves to the order of ties, and then their whole rows."""
    if tied is not None:
        yield tied
        # A few other orders do not show every answer to a tie among many values.
        rows = tied.any(-1, keepdim=True).expand_as(tied)
        if not (trial.audit and _is_most(rows)):
            yield rows


def _has_fp8(outcome: Outcome) -> bool:
    dtypes = {dtype for calls in outcome.dtypes.values() for call in calls for dtype in call}
    dtypes.update(tensor.dtype for tensor in tensors_in(outcome.outputs))
    return any(map(is_fp8, dtypes))


def _is_most(mask: Tensor) -> bool:
    return 2 * int(mask.count_nonzero()) > mask.numel()

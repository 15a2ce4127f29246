"""The default criterion: run both programs in float64 too, to tell rounding from a real change.

This file chooses the runs, and `comparison.py` measures them. See docs/design/testing.md.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.comparing.blocks import Runs
from vkpass.numeric.comparing.comparison import Comparison, FurtherRuns
from vkpass.numeric.comparing.criteria import BITS, Criterion, ResultPair
from vkpass.numeric.comparing.metrics import Fault, relative_gap
from vkpass.numeric.comparing.paired_run import CANDIDATE, REFERENCE, SIDES, Rerun, precision_of
from vkpass.numeric.comparing.quantisation import changed_quantisation
from vkpass.numeric.elements import as_pairs
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.inputs.trials import Trial
from vkpass.numeric.running.conditions import NATIVE, Outcome
from vkpass.numeric.running.widening import fp8_kept
from vkpass.results import Kind, Verdict
from vkpass.values.tensors import same_bits

_FP8_STEP = 1 / 16
_ROUNDINGS_IN_A_KERNEL = 16


@dataclass(frozen=True)
class NativeRounding(Criterion):
    """With no float64 run, each row must stay within the rounding of the reference."""

    dtype: torch.dtype | None = None
    """The dtype in which the tensors were computed, if they have been converted since."""
    noisy: Callable[[], Iterable[Tensor]] = tuple
    """The reference's result again, under other roundings."""

    def fault(
        self, expected: Tensor, actual: Tensor, defined: Tensor | None = None
    ) -> Fault | None:
        runs = Runs(expected, actual, expected, defined=defined, dtype=self.dtype)
        trial = Trial(TrialKind.GIVEN, lambda _: (), audit=True)
        return Comparison(runs, trial, FurtherRuns(lambda _: self.noisy())).fault()

    def for_sums(self, dtype: torch.dtype, noisy: Callable[[], Iterable[Tensor]]) -> Criterion:
        return NativeRounding(dtype, noisy)


class Float64Method(NativeRounding):
    """Where the programs cannot be run again, it falls back on `NativeRounding`."""

    def fault_in(self, result: ResultPair) -> Fault | None:
        expected, actual, defined = result.expected, result.actual, result.defined
        run, label, trial = result.run, result.label, result.trial
        if expected.dtype == actual.dtype and _is_integer_arithmetic(run.expected, expected):
            fault = BITS.fault(expected, actual, defined)
            return fault and replace(fault, kind=Kind.VALUE)
        oracle = None if trial.native else run.oracle(label)
        wide = result.from_candidate and oracle is not None
        further = FurtherRuns(
            oracle=partial(run.on_moved_inputs, label, REFERENCE, oracle is not None),
            candidate=partial(run.on_moved_inputs, label, CANDIDATE, False),
            rerounded=partial(run.rerounded, label),
            tipped=partial(run.tipped, label),
            rescaled=partial(run.rescaled, label),
        )
        natively = partial(Runs, expected, actual, expected if oracle is None else oracle)
        comparison = Comparison(
            natively(run.value(run.wide_actual, label) if wide else None, defined),
            trial,
            FurtherRuns() if trial.native else further,
            precision=run.precision if wide else NATIVE,
            pure=wide and not (run.wide_expected.narrowed or run.wide_actual.narrowed),
            given=run.values is run.pair.example.values,
            half_roundings=_half_roundings(run.expected),
        )
        fault = comparison.fault(finite_only=result.finite_only)
        if fault and wide and fault.kind == Kind.VALUE and _folds_constants(result, comparison):
            comparison = replace(comparison, runs=natively(None, defined), precision=NATIVE)
            fault = comparison.fault(finite_only=result.finite_only)
        if fault is None and wide and _may_differ_in_fp8(result):
            return _quantisation_fault(result, comparison.precision)
        return fault


FLOAT64_METHOD = Float64Method()


def _call_dtypes(outcome: Outcome) -> list[list[torch.dtype]]:
    return [call for calls in outcome.dtypes.values() for call in calls]


def _half_roundings(reference: Outcome) -> int:
    count = sum(torch.bfloat16 in call or torch.float16 in call for call in _call_dtypes(reference))
    return count + _ROUNDINGS_IN_A_KERNEL * min(count, len(reference.opaque))


def _is_integer_arithmetic(reference: Outcome, result: Tensor) -> bool:
    """True if the reference never meets a float, so that rounding cannot explain a difference."""
    dtypes = {result.dtype}.union(*_call_dtypes(reference))
    return not (reference.opaque or any(d.is_floating_point or d.is_complex for d in dtypes))


def _folds_constants(result: ResultPair, comparison: Comparison) -> bool:
    """True if the float64 runs differ only because one side has its constants rounded."""
    run, label = result.run, result.label
    oracle, wide = (run.value(rerun, label) for rerun in run.with_rounded_constants)
    before = [run.value(rerun, label) for rerun in (run.wide_expected, run.wide_actual)]
    if oracle is None or wide is None or before[0] is None or before[1] is None:
        return False
    if same_bits(oracle, before[0]) and same_bits(wide, before[1]):
        return False
    runs = Runs(result.expected, result.actual, oracle, wide, comparison.runs.defined)
    return replace(comparison, runs=runs, further=FurtherRuns()).in_float64() is None


def _may_differ_in_fp8(result: ResultPair) -> bool:
    run, trial = result.run, result.trial
    if trial.audit:  # A custom op may round to fp8 inside, where no dtype shows it.
        return run.shows_fp8 or bool(run.expected.opaque or run.actual.opaque)
    # Two fp8 formats with the same mantissa differ only in range, which shows as a large gap.
    ordinary = trial.finite and not trial.large
    return ordinary and run.shows_fp8 and relative_gap(result.actual, result.expected) > _FP8_STEP


def _quantisation_fault(result: ResultPair, precision: int) -> Fault | None:
    run, label = result.run, result.label

    def quantised(side: int, values: Sequence[Any]) -> Rerun:
        return run.rerun(side, run.with_given_fp8(values), wide=True, within=fp8_kept())

    def nearby(amount: float) -> list[Tensor]:
        reruns = (quantised(REFERENCE, v) for v in run.moved(run.untied, amount, True))
        return run.values_in(run.cached(("fp8", amount), reruns), label)

    reruns = run.cached("fp8", (quantised(side, run.untied) for side in SIDES))
    if len(values := run.values_in(reruns, label)) < 2:
        if not run.shows_fp8 or run.wide_actual.error:
            return None
        message = "differs, and its roundings to fp8 could not be compared: try exact=True"
        error = torch.ones_like(as_pairs(result.expected), dtype=torch.float32)
        return Fault(Kind.NOT_CHECKED, message, error, True, verdict=Verdict.UNKNOWN)
    precision = max(precision, precision_of(*reruns))
    # A kernel that cannot run in float64 may also differ by its own 16-bit roundings.
    least = _FP8_STEP / 4 if precision == NATIVE and not run.shows_fp8 else 0.0
    return changed_quantisation(values[0], values[1], result.defined, precision, nearby, least)

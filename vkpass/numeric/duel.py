"""Two programs on one set of inputs. Runs beyond the first two are made only on suspicion."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vkpass.capture.example import Example
from vkpass.capture.tensors import same_bits
from vkpass.numeric import structure
from vkpass.numeric.conditions import FLOAT64, NATIVE, POISONS, Conditions, Outcome
from vkpass.numeric.drawing import Drawer
from vkpass.numeric.metrics import Comparison, Fault, as_real, bit_fault, unequal_bits
from vkpass.numeric.subjects import Subject
from vkpass.numeric.trials import Trial
from vkpass.results import Kind

_UNFAITHFUL = 0.75
_DRIFT = 0.02


@dataclass(frozen=True)
class Pair:
    reference: Subject
    candidate: Subject
    example: Example
    exact: bool


class Duel:
    def __init__(self, pair: Pair, values: Sequence[Any], conditions: Conditions) -> None:
        self.pair, self.values, self.conditions = pair, values, conditions
        self._plain = replace(conditions, audit=False)
        self._other_poison = POISONS[1 - POISONS.index(conditions.poison)]
        self._probes: dict[float | None, list[dict[str, Any]]] = {}
        self.widened = False
        # The candidate goes first: a run of the reference could leave behind the very state
        # that the candidate fails to write. The poisons differ, so any use of them shows.
        self.actual = pair.candidate.run(values, conditions)
        self.expected = pair.reference.run(values, replace(conditions, poison=self._other_poison))

    def _observe(self, outcome: Outcome) -> dict[str, Any]:
        seen = structure.observed(outcome, self.pair.example) if outcome.error is None else {}
        calls = [[op for op, _ in run.stateful_calls] for run in (self.expected, self.actual)]
        return {**seen, **structure.stateful_arguments(outcome)} if calls[0] == calls[1] else seen

    @cached_property
    def seen(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the reference and the candidate left behind."""
        expected, actual = self._observe(self.expected), self._observe(self.actual)
        structure.align(expected, actual, (self.expected.constants, self.actual.constants))
        return expected, actual

    def unequal(self) -> Iterator[str]:
        """The labels of the comparable values whose bits differ."""
        for label in self.seen[0]:
            expected, actual = (_tensor(side.get(label)) for side in self.seen)
            if expected is None or actual is None or expected.shape != actual.shape:
                continue
            if expected.dtype != actual.dtype:
                if expected.numel() and expected.is_floating_point() and actual.is_floating_point():
                    yield label
            elif not same_bits(expected, actual) and unequal_bits(expected, actual).any():
                yield label

    def fault(self, label: str, trial: Trial) -> Fault | None:
        """What is wrong with one value, leaving out elements that the reference never defined."""
        fault = self._fault(label, self.seen[1], trial, None)
        expected, actual = (as_real(_present(side[label])) for side in self.seen)
        suspect = fault or not torch.equal(expected.isnan(), actual.isnan())
        if suspect and (defined := self.defined(label)) is not None:
            fault = self._fault(label, self.seen[1], trial, defined)
        if fault and not fault.harmless and self._reads_poison(label):
            message = "depends on memory that nobody wrote, or that lies out of bounds"
            return Fault(Kind.UNINITIALISED, message, fault.error, True)
        return fault

    def reference_is_erratic(self, label: str, trial: Trial) -> bool:
        """True if the reference, run again, would fail in the candidate's place."""
        again = self._reference_again[0]
        if label not in again:
            return True
        first, second = (_present(side[label]) for side in (self.seen[0], again))
        if same_bits(first, second):
            return False
        # Hidden state moves the oracle too, and then the tolerance would excuse anything.
        drifts = first.shape != second.shape or _relative_gap(first, second) > _DRIFT
        return drifts or self._fault(label, again, trial, None, wide=False) is not None

    def _fault(
        self, label: str, side: dict[str, Any], trial: Trial, defined: Any, wide: bool = True
    ) -> Fault | None:
        expected, actual = _present(self.seen[0][label]), _present(side[label])
        if expected.shape != actual.shape:
            return Fault(Kind.SHAPE, "changes shape", torch.ones_like(expected), True)
        if self.pair.exact:
            return bit_fault(expected, actual.to(expected.dtype), defined)
        if expected.dtype == actual.dtype and self._is_integer_arithmetic(expected):
            fault = bit_fault(expected, actual, defined)
            return fault and replace(fault, kind=Kind.VALUE)
        oracle = None if trial.native else self._oracle(label)
        wide = wide and oracle is not None
        comparison = Comparison(
            dtype=expected.dtype,
            reference=as_real(expected),
            candidate=as_real(actual),
            oracle=as_real(expected if oracle is None else oracle),
            wide_candidate=_like(self._wide_actual[1].get(label), expected) if wide else None,
            precision=self.precision if wide else NATIVE,
            pure=wide and not (self._wide_expected[0].narrowed or self._wide_actual[0].narrowed),
            probe=lambda amount: (
                () if trial.native else self._probe(label, amount, wide=oracle is not None)
            ),
            defined=defined,
            given=self.values is self.pair.example.values,
            planted=trial.planted,
            hard=not trial.audit,
            saturated=trial.large,
        )
        fault = comparison.fault(finite_inputs=trial.finite)
        if fault and wide and fault.kind == Kind.VALUE and self._folds_constants(label, comparison):
            return replace(comparison, wide_candidate=None).fault(finite_inputs=trial.finite)
        return fault

    def _is_integer_arithmetic(self, result: Tensor) -> bool:
        """True if the reference never meets a float, so that no rounding excuses anything."""
        calls = (call for calls in self.expected.dtypes.values() for call in calls)
        dtypes = {result.dtype, *(dtype for call in calls for dtype in call)}
        return not (
            self.expected.opaque or any(d.is_floating_point or d.is_complex for d in dtypes)
        )

    def _folds_constants(self, label: str, comparison: Comparison) -> bool:
        """True if the float64 runs differ only because one side has its constants rounded."""
        expected = _present(self.seen[0][label])
        oracle, wide = (_like(side.get(label), expected) for side in self._with_rounded_constants)
        if oracle is None or wide is None or comparison.wide_candidate is None:
            return False
        if same_bits(oracle, comparison.oracle) and same_bits(wide, comparison.wide_candidate):
            return False
        rounded = replace(comparison, oracle=oracle, wide_candidate=wide, probe=lambda _: ())
        return rounded.agrees_in_float64()

    def _widened(self, subject: Subject, native: Outcome, **changes: Any) -> tuple[Outcome, Any]:
        self.widened = True
        values = changes.pop("values", self.values)
        outcome = subject.run(values, replace(self._plain, widened_from=native, **changes))
        return outcome, self._observe(outcome)

    @cached_property
    def _wide_expected(self) -> tuple[Outcome, dict[str, Any]]:
        return self._widened(self.pair.reference, self.expected)

    @cached_property
    def _wide_actual(self) -> tuple[Outcome, dict[str, Any]]:
        return self._widened(self.pair.candidate, self.actual)

    @cached_property
    def _with_rounded_constants(self) -> list[dict[str, Any]]:
        sides = ((self.pair.reference, self.expected), (self.pair.candidate, self.actual))
        return [self._widened(*side, round_constants=True)[1] for side in sides]

    @property
    def precision(self) -> int:
        """Ops that both sides call alike round alike, so only the others cost precision."""
        expected, actual = self._wide_expected[0].narrowed, self._wide_actual[0].narrowed
        return FLOAT64 if expected == actual else max(level for _, level in expected + actual)

    def limits(self) -> Iterator[str]:
        """What kept the float64 runs from being a full check."""
        if "_wide_expected" in vars(self) and (error := self._wide_expected[0].error):
            yield f"no float64 run ({type(error).__name__}); tolerances come from perturbed inputs"
        elif "_wide_actual" in vars(self) and self.pair.candidate.can_widen:
            if error := self._wide_actual[0].error:
                yield f"no float64 run after the change ({type(error).__name__})"
            elif self.precision == NATIVE:
                narrowed = self._wide_expected[0].narrowed + self._wide_actual[0].narrowed
                ops = ", ".join(sorted({op for op, level in narrowed if level == NATIVE}))
                yield f"the float64 runs were not compared with each other, as these round: {ops}"

    def _oracle(self, label: str) -> Tensor | None:
        expected = _present(self.seen[0][label])
        oracle = _like(self._wide_expected[1].get(label), expected)
        if oracle is not None and self.conditions.audit and expected.is_floating_point():
            # On ordinary inputs the two runs should be near. If not, widening changed the meaning,
            # and the reference's "error" would excuse anything.
            is_noise = _relative_gap(oracle, expected) > 1e3  # the true value is zero
            if _relative_gap(expected, oracle) > _UNFAITHFUL and not is_noise:
                return None
        return oracle

    def _probe(self, label: str, amount: float | None, *, wide: bool) -> list[Tensor]:
        key = amount if wide else -1.0
        if key not in self._probes:
            self._probes[key] = []
            # One move and its opposite, so that a tie tips in one of them; then another move.
            for number, sign in ((0, 1), (0, -1), (1, 1)):
                drawer = Drawer(self.pair.example, self.conditions.seed + number)
                values = drawer.perturbed(self.values, amount, wide=wide, sign=sign)
                if wide:
                    seen = self._widened(self.pair.reference, self.expected, values=values)[1]
                else:
                    seen = self._observe(self.pair.reference.run(values, self._plain))
                self._probes[key].append(seen)
        expected = _present(self.seen[0][label])
        moved = (_like(seen.get(label), expected) for seen in self._probes[key])
        return [tensor for tensor in moved if tensor is not None]

    def _under_each_poison(self, subject: Subject, first: int) -> list[dict[str, Any]]:
        order = (first, POISONS[1 - POISONS.index(first)])
        runs = (subject.run(self.values, replace(self.conditions, poison=p)) for p in order)
        return [self._observe(outcome) for outcome in runs]

    @cached_property
    def _reference_again(self) -> list[dict[str, Any]]:
        return self._under_each_poison(self.pair.reference, self._other_poison)

    @cached_property
    def _candidate_again(self) -> list[dict[str, Any]]:
        return self._under_each_poison(self.pair.candidate, self.conditions.poison)

    def defined(self, label: str) -> Tensor | None:
        """The elements that do not depend on poison in the reference. None if that is all."""
        poisoned = _poisoned(self.seen[0], self._reference_again, label)
        return None if poisoned is None or not poisoned.any() else ~poisoned

    def leaves_undefined(self, label: str) -> bool:
        """True if the reference has been seen to leave part of this value undefined."""
        return "_reference_again" in vars(self) and self.defined(label) is not None

    def _reads_poison(self, label: str) -> bool:
        poisoned, defined = (
            _poisoned(self.seen[1], self._candidate_again, label),
            self.defined(label),
        )
        if poisoned is None:
            return False
        return bool((poisoned if defined is None else poisoned & defined).any())


def _poisoned(first: dict[str, Any], again: list[dict[str, Any]], label: str) -> Tensor | None:
    """The elements that change with the poison, and not from one run to the next."""
    runs = [_tensor(side.get(label)) for side in (first, *again)]
    original, same, other = runs
    if original is None or same is None or other is None:
        return None
    if len({(run.shape, run.dtype) for run in (original, same, other)}) > 1:
        return None
    moved = unequal_bits(same, other) & ~unequal_bits(original, same)
    if unequal_bits(original, same).any():  # noisy anyway, so only a gross change counts
        a, b = as_real(same).double(), as_real(other).double()
        moved &= ~torch.isclose(a, b, rtol=0.5, atol=1.0)
    return moved


def _relative_gap(base: Tensor, other: Tensor) -> float:
    left, right = as_real(base).double(), as_real(other).double()
    finite = left.isfinite() & right.isfinite()
    return float((left - right)[finite].norm() / left[finite].norm().clamp(min=1e-300))


def _tensor(value: Any) -> Tensor | None:
    return _present(value) if isinstance(value, Tensor | float) else None


def _present(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _like(value: Any, expected: Tensor) -> Tensor | None:
    tensor = _tensor(value)
    return as_real(tensor) if tensor is not None and tensor.shape == expected.shape else None

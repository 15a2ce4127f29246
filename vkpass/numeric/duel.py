"""Two programs on one set of inputs. Runs beyond the first two are made only on suspicion."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from vkpass.capture.example import Example
from vkpass.capture.tensors import same_bits, tensors_in
from vkpass.compat.memory import is_out_of_memory
from vkpass.numeric import structure
from vkpass.numeric.blocks import Runs
from vkpass.numeric.comparison import Comparison, Probes
from vkpass.numeric.conditions import FLOAT64, NATIVE, POISONS, Conditions, Outcome
from vkpass.numeric.drawing import Drawer, Edit, is_float
from vkpass.numeric.metrics import (
    Fault,
    as_pairs,
    bit_fault,
    comparable,
    relative_gap,
    share,
    unequal_bits,
)
from vkpass.numeric.quantisation import changed_quantisation
from vkpass.numeric.subjects import Subject, fresh_copies
from vkpass.numeric.ties import ORDERINGS, TippedRoundings, left_to_ties
from vkpass.numeric.trials import Trial
from vkpass.numeric.widening import fp8_kept, is_fp8
from vkpass.results import Kind

_UNFAITHFUL = 0.75
_DRIFT = 0.02
_LARGE = 1 << 22  # elements
_ROUNDINGS_IN_A_KERNEL = 16
_MOVES = ((0, 1), (0, -1), (1, 1))
"""A seed and a sign: one move and its opposite, so that a tie tips in one; then another move."""

_UNTYING_MOVE = 1e-3

_SIDES = _REFERENCE, _CANDIDATE = 0, 1


def is_large(values: Sequence[Any]) -> bool:
    """True if memory matters more than time, so that runs are repeated rather than kept."""
    return sum(tensor.numel() for tensor in tensors_in(values)) > _LARGE


@dataclass(frozen=True)
class Pair:
    reference: Subject
    candidate: Subject
    example: Example
    exact: bool


@dataclass(frozen=True)
class _Rerun:
    """What is kept of a further run."""

    seen: dict[str, Any]
    error: str | None
    narrowed: Counter[tuple[str, int]]


class Duel:
    def __init__(self, pair: Pair, values: Sequence[Any], conditions: Conditions) -> None:
        self.pair, self.values, self.conditions = pair, values, conditions
        self._plain = replace(conditions, audit=False)
        self._other_poison = POISONS[1 - POISONS.index(conditions.poison)]
        self._probes: dict[Any, list[_Rerun]] = {}
        self.mostly_tied: set[str] = set()
        """The values that differ, and of which ties leave less than half to compare."""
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

    @cached_property
    def unequal(self) -> list[str]:
        """The labels of the comparable values whose bits differ."""
        return [label for label in self.seen[0] if _differ(*(s.get(label) for s in self.seen))]

    def _rerun(
        self,
        side: int,
        values: Sequence[Any] | None = None,
        *,
        wide: bool = False,
        within: AbstractContextManager[Any] | None = None,
        labels: Sequence[str] | None = None,
        **changes: Any,
    ) -> _Rerun:
        """Run one side again, and keep only the values that are in question."""
        subject = (self.pair.reference, self.pair.candidate)[side]
        native = (self.expected, self.actual)[side] if wide else None
        conditions = replace(self._plain, **{"widened_from": native, **changes})
        self.widened |= wide
        with within or nullcontext():
            outcome = subject.run(self.values if values is None else values, conditions)
        if outcome.error is not None and is_out_of_memory(outcome.error):
            raise outcome.error
        seen = self._observe(outcome)
        kept = {label: seen[label] for label in labels or self.unequal if label in seen}
        return _Rerun(kept, outcome.error and type(outcome.error).__name__, outcome.narrowed)

    def _value(self, run: _Rerun, label: str) -> Tensor | None:
        tensor = _tensor(run.seen.get(label))
        fits = tensor is not None and tensor.shape == _present(self.seen[0][label]).shape
        return tensor if fits else None

    def fault(self, label: str, trial: Trial, *, specials: bool = True) -> Fault | None:
        """What is wrong with one value, leaving out elements that the reference never defined."""
        find = partial(self._fault, label, self.seen[1], trial, specials=specials)
        fault, defined = find(None), None
        nans = (comparable(_present(side[label])).isnan() for side in self.seen)
        if (fault or not torch.equal(*nans)) and (defined := self.defined(label)) is not None:
            fault = find(defined)
        if fault and self._reads_poison(label):
            message = "depends on memory that nobody wrote, or that lies out of bounds"
            return Fault(Kind.UNINITIALISED, message, fault.error, True)
        if fault and not (self.pair.exact or trial.native):
            for tied in self._tie_masks(label, trial):
                if not (fault := find(~tied if defined is None else defined & ~tied)):
                    self.mostly_tied |= {label} if _is_most(tied) else set()
                    break
        return fault

    def _under(self, side: int, label: str, observer: Any) -> Tensor | None:
        poison = self._other_poison if side == _REFERENCE else self.conditions.poison
        return self._value(self._rerun(side, within=observer, labels=[label], poison=poison), label)

    def _tie_masks(self, label: str, trial: Trial) -> Iterator[Tensor]:
        """The elements that the reference leaves to the order of ties, then their whole rows."""
        rerun = partial(self._under, _REFERENCE, label)
        if (tied := left_to_ties(_present(self.seen[0][label]), rerun)) is not None:
            yield tied
            # A few other orders do not show every answer to a tie among many values.
            rows = tied.any(-1, keepdim=True).expand_as(tied)
            if not (trial.audit and _is_most(rows)):
                yield rows

    def unpromised_orders(self) -> Iterator[tuple[str, Fault]]:
        """The results of a stable sort that the candidate gets right only on this device."""
        if torch.ops.aten.sort.stable not in self.expected.dtypes or self.expected.drew_random:
            return
        for label in self.expected.outputs:
            expected, actual = (_tensor(side.get(label)) for side in self.seen)
            if expected is None or actual is None or not same_bits(expected, actual):
                continue
            tied = left_to_ties(actual, partial(self._under, _CANDIDATE, label), ORDERINGS)
            rerun = partial(self._under, _REFERENCE, label)
            if tied is not None and left_to_ties(expected, rerun) is None:
                message = (
                    f"depends in {share(tied)} on the order of ties, which the original's stable "
                    "sort promises and the new op does not"
                )
                yield label, Fault(Kind.VALUE, message, tied.float(), True)

    def reference_is_erratic(self, label: str, trial: Trial) -> bool:
        """True if the reference, run again, would fail in the candidate's place."""
        again = self._reference_again[0].seen
        if label not in again:
            return True
        first, second = (_present(side[label]) for side in (self.seen[0], again))
        if same_bits(first, second):
            return False
        # Hidden state moves the oracle too, and then the tolerance would excuse anything.
        drifts = first.shape != second.shape or relative_gap(first, second) > _DRIFT
        return drifts or self._fault(label, again, trial, None, wide=False) is not None

    def _fault(
        self,
        label: str,
        side: dict[str, Any],
        trial: Trial,
        defined: Tensor | None,
        wide: bool = True,
        specials: bool = True,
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
        probes = Probes(
            oracle=partial(self._probe, label, _REFERENCE, oracle is not None),
            candidate=partial(self._probe, label, _CANDIDATE, False),
            tipped=partial(self._tipped, label),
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
        if fault is None and wide and trial.audit:
            return self._quantisation_fault(label, defined, comparison.precision)
        return fault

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

    def _folds_constants(self, label: str, comparison: Comparison) -> bool:
        """True if the float64 runs differ only because one side has its constants rounded."""
        oracle, wide = (self._value(run, label) for run in self._with_rounded_constants)
        before = [self._value(run, label) for run in (self._wide_expected, self._wide_actual)]
        if oracle is None or wide is None or before[0] is None or before[1] is None:
            return False
        if same_bits(oracle, before[0]) and same_bits(wide, before[1]):
            return False
        expected, actual = (_present(side[label]) for side in self.seen)
        runs = Runs(expected, actual, oracle, wide, comparison.runs.defined)
        return replace(comparison, runs=runs, probes=Probes()).in_float64() is None

    @cached_property
    def _wide_expected(self) -> _Rerun:
        return self._rerun(_REFERENCE, wide=True)

    @cached_property
    def _wide_actual(self) -> _Rerun:
        return self._rerun(_CANDIDATE, wide=True)

    @property
    def _with_rounded_constants(self) -> list[_Rerun]:
        runs = (self._rerun(side, wide=True, round_constants=True) for side in _SIDES)
        return self._kept("rounded constants", runs)

    @property
    def precision(self) -> int:
        """Ops that both sides call alike round alike, so only the others cost precision."""
        return _precision(self._wide_expected, self._wide_actual)

    @property
    def has_float64_check(self) -> bool:
        failed = self._wide_expected.error or self._wide_actual.error
        return not failed and self.precision != NATIVE

    def limits(self) -> Iterator[str]:
        """What kept the float64 runs from being a full check."""
        if "_wide_expected" in vars(self) and (error := self._wide_expected.error):
            yield f"no float64 run ({error}); tolerances come from perturbed inputs"
        elif "_wide_actual" in vars(self) and self.pair.candidate.can_widen:
            if error := self._wide_actual.error:
                yield f"no float64 run after the change ({error})"
            elif self.precision == NATIVE:
                narrowed = self._wide_expected.narrowed + self._wide_actual.narrowed
                ops = ", ".join(sorted({op for op, level in narrowed if level == NATIVE}))
                yield f"the float64 runs were not compared with each other, as these round: {ops}"

    def _oracle(self, label: str) -> Tensor | None:
        expected, oracle = _present(self.seen[0][label]), self._value(self._wide_expected, label)
        if oracle is not None and self.conditions.audit and expected.is_floating_point():
            # On ordinary inputs the two runs should be near. If not, widening changed the meaning,
            # and the reference's "error" would excuse anything.
            is_far = relative_gap(expected, oracle) > _UNFAITHFUL
            if is_far and relative_gap(oracle, expected) <= 1e3:  # or else the true value is zero
                return None
        return oracle

    def _kept(self, key: Any, runs: Iterator[_Rerun]) -> list[_Rerun]:
        """Make these runs once. On large inputs, only the latest are kept."""
        if key not in self._probes:
            if is_large(self.values):
                self._probes.clear()
            self._probes[key] = list(runs)
        return self._probes[key]

    def _moved(self, values: Sequence[Any], amount: float | None, wide: bool) -> Iterator[Any]:
        for number, sign in _MOVES:
            drawer = Drawer(self.pair.example, self.conditions.seed + number)
            if wide or amount is None:
                yield drawer.perturbed(values, amount, wide=wide, sign=sign)
            else:
                yield drawer.edited(fresh_copies(values), _moves(values, amount * sign))

    def _probe(self, label: str, side: int, wide: bool, amount: float | None) -> list[Tensor]:
        inputs = self._moved(self.values, amount, wide)
        runs = (self._rerun(side, values, wide=wide) for values in inputs)
        return self._values(self._kept((side, wide, amount), runs), label)

    def _values(self, runs: Sequence[_Rerun], label: str) -> list[Tensor]:
        return [tensor for run in runs if (tensor := self._value(run, label)) is not None]

    def _tipped(self, label: str) -> list[tuple[Tensor, Tensor]]:
        runs = (
            self._rerun(side, wide=True, within=TippedRoundings(sign))
            for sign in (1, -1)
            for side in _SIDES
        )
        values = self._values(self._kept("tipped", runs), label)
        return list(zip(values[::2], values[1::2], strict=True)) if len(values) == 4 else []

    def _quantisation_fault(
        self, label: str, defined: Tensor | None, precision: int
    ) -> Fault | None:
        if not any(map(_may_round_to_fp8, (self.expected, self.actual))):
            return None

        def quantised(side: int, values: Sequence[Any]) -> _Rerun:
            return self._rerun(side, self._with_given_fp8(values), wide=True, within=fp8_kept())

        def probe(amount: float) -> list[Tensor]:
            runs = (quantised(_REFERENCE, v) for v in self._moved(self._untied, amount, True))
            return self._values(self._kept(("fp8", amount), runs), label)

        runs = self._kept("fp8", (quantised(side, self._untied) for side in _SIDES))
        if len(values := self._values(runs, label)) < 2:
            return None
        precision = max(precision, _precision(*runs))
        return changed_quantisation(values[0], values[1], defined, precision, probe)

    @cached_property
    def _untied(self) -> list[Any]:
        """The inputs in float64, moved so that no value lies midway between two fp8 codes."""
        drawer = Drawer(self.pair.example, self.conditions.seed + len(_MOVES))
        return drawer.perturbed(self.values, _UNTYING_MOVE, wide=True, sign=1)

    def _with_given_fp8(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self.values, values, strict=True)
        return [own if is_float(own) and is_fp8(own.dtype) else new for own, new in pairs]

    def _under_each_poison(self, side: int, first: int) -> list[_Rerun]:
        order = (first, POISONS[1 - POISONS.index(first)])
        return [self._rerun(side, poison=poison, audit=self.conditions.audit) for poison in order]

    @cached_property
    def _reference_again(self) -> list[_Rerun]:
        return self._under_each_poison(_REFERENCE, self._other_poison)

    @cached_property
    def _candidate_again(self) -> list[_Rerun]:
        return self._under_each_poison(_CANDIDATE, self.conditions.poison)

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


def _poisoned(first: dict[str, Any], again: list[_Rerun], label: str) -> Tensor | None:
    """The elements that change with the poison, and not from one run to the next."""
    runs = [_tensor(side.get(label)) for side in (first, *(run.seen for run in again))]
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


def _differ(left: Any, right: Any) -> bool:
    expected, actual = _tensor(left), _tensor(right)
    if expected is None or actual is None or expected.shape != actual.shape:
        return False
    if expected.dtype != actual.dtype:
        return expected.numel() > 0 and expected.is_floating_point() and actual.is_floating_point()
    return not same_bits(expected, actual) and bool(unequal_bits(expected, actual).any())


def _precision(expected: _Rerun, actual: _Rerun) -> int:
    if expected.narrowed == actual.narrowed:
        return FLOAT64
    return max(level for _, level in expected.narrowed + actual.narrowed)


def _may_round_to_fp8(outcome: Outcome) -> bool:
    dtypes = {dtype for calls in outcome.dtypes.values() for call in calls for dtype in call}
    dtypes.update(tensor.dtype for tensor in tensors_in(outcome.outputs))
    return bool(outcome.opaque) or any(map(is_fp8, dtypes))


def _moves(values: Sequence[Any], amount: float) -> dict[int, Edit]:
    """Edits that move each float by a relative amount. An fp8 code has no nearby value."""

    def move(old: Tensor, generator: torch.Generator) -> Tensor:
        return old * (1 + amount * torch.randn(old.shape, generator=generator, device=old.device))

    return {
        i: move for i, value in enumerate(values) if is_float(value) and not is_fp8(value.dtype)
    }


def _is_most(mask: Tensor) -> bool:
    return 2 * int(mask.count_nonzero()) > mask.numel()


def _tensor(value: Any) -> Tensor | None:
    return _present(value) if isinstance(value, Tensor | float) else None


def _present(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)

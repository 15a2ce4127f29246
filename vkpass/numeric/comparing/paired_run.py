"""Run a reference and a candidate on the same inputs, and make further runs on demand.

A native run keeps the program's own dtypes, and a wide run uses float64 in their place.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vkpass.compat.core import is_out_of_memory
from vkpass.numeric.comparing import structure
from vkpass.numeric.comparing.metrics import relative_gap
from vkpass.numeric.elements import as_tensor, tensor_or_none, unequal_bits
from vkpass.numeric.inputs.drawing import Change, InputGenerator, activations, is_float
from vkpass.numeric.running.conditions import FLOAT64, NATIVE, Conditions, Outcome
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.noise import NOISY_RUNS, OtherRounding
from vkpass.numeric.running.poison import POISONS
from vkpass.numeric.running.subjects import Subject, fresh_copies
from vkpass.numeric.running.ties import TippedRoundings
from vkpass.numeric.running.widening import is_fp8, widened_storage
from vkpass.results import Label, Results
from vkpass.values.example import Example
from vkpass.values.tensors import same_bits, tensors_in

_UNFAITHFUL = 0.75
_LARGE = 1 << 22  # elements
_MOVES = ((0, 1), (0, -1), (1, 1))
"""The seed and sign of each small move of the inputs. One of two opposite moves flips a tie."""
_UNTYING_MOVE = 1e-3
_RESCALINGS = (3.1e-6, 4.7e-6, 5.9e-6)

SIDES = REFERENCE, CANDIDATE = 0, 1


def is_large(values: Sequence[Any]) -> bool:
    """True if memory matters more than time, so that runs are repeated rather than kept."""
    return sum(tensor.numel() for tensor in tensors_in(values)) > _LARGE


@dataclass(frozen=True)
class Pair:
    reference: Subject
    candidate: Subject
    example: Example


@dataclass(frozen=True)
class Rerun:
    """The part of a further run that is kept."""

    seen: Results
    error: str | None
    narrowed: Counter[tuple[str, int]]


class PairedRun:
    def __init__(self, pair: Pair, values: Sequence[Any], conditions: Conditions) -> None:
        self.pair, self.values, self.conditions = pair, values, conditions
        self._plain = replace(conditions, audit=False)
        self._other_poison = POISONS[1 - POISONS.index(conditions.poison)]
        self._cache: dict[Any, list[Rerun]] = {}
        self.widened = False
        self.errors: dict[Label, float] = {}
        """The relative error of each result, if the criterion measures one."""
        # The candidate goes first: a run of the reference could leave behind the very state
        # that the candidate fails to write. Unwritten memory holds other bytes in each run.
        self.actual = pair.candidate.run(values, conditions)
        self.expected = pair.reference.run(values, replace(conditions, poison=self._other_poison))

    def _observe(self, outcome: Outcome) -> Results:
        seen = structure.observed(outcome, self.pair.example) if outcome.error is None else {}
        calls = [[op for op, _ in run.stateful_calls] for run in (self.expected, self.actual)]
        return {**seen, **structure.stateful_arguments(outcome)} if calls[0] == calls[1] else seen

    @cached_property
    def seen(self) -> tuple[Results, Results]:
        """What the reference and the candidate left behind."""
        expected, actual = self._observe(self.expected), self._observe(self.actual)
        structure.align(expected, actual, (self.expected.constants, self.actual.constants))
        return expected, actual

    @cached_property
    def unequal(self) -> list[Label]:
        """The labels of the comparable values whose bits differ."""
        return [label for label in self.seen[0] if _differ(*(s.get(label) for s in self.seen))]

    def rerun(
        self,
        side: int,
        values: Sequence[Any] | None = None,
        *,
        wide: bool = False,
        within: AbstractContextManager[Any] | None = None,
        observer: Observer | None = None,
        labels: Sequence[Label] | None = None,
        **changes: Any,
    ) -> Rerun:
        """Run one side again, and keep only `labels`, or else the results that differ."""
        subject = (self.pair.reference, self.pair.candidate)[side]
        native = (self.expected, self.actual)[side] if wide else None
        conditions = replace(self._plain, **{"widened_from": native, **changes})
        self.widened |= wide
        with within or nullcontext():
            outcome = subject.run(self.values if values is None else values, conditions, observer)
        if outcome.error is not None and is_out_of_memory(outcome.error):
            raise outcome.error
        seen = self._observe(outcome)
        kept = {label: seen[label] for label in labels or self.unequal if label in seen}
        error = None if outcome.error is None else type(outcome.error).__name__
        return Rerun(kept, error, outcome.narrowed)

    def value(self, run: Rerun, label: Label) -> Tensor | None:
        tensor = tensor_or_none(run.seen.get(label))
        fits = tensor is not None and tensor.shape == as_tensor(self.seen[0][label]).shape
        return tensor if fits else None

    def under(self, side: int, label: Label, observer: Any) -> Tensor | None:
        """One result of a native run inside the dispatch mode `observer`."""
        poison = self._other_poison if side == REFERENCE else self.conditions.poison
        return self.value(self.rerun(side, within=observer, labels=[label], poison=poison), label)

    @cached_property
    def wide_expected(self) -> Rerun:
        return self.rerun(REFERENCE, wide=True)

    @cached_property
    def wide_actual(self) -> Rerun:
        return self.rerun(CANDIDATE, wide=True)

    @property
    def with_rounded_constants(self) -> list[Rerun]:
        runs = (self.rerun(side, wide=True, round_constants=True) for side in SIDES)
        return self.cached("rounded constants", runs)

    @property
    def precision(self) -> int:
        """The precision of the float64 comparison. Ops that both sides call do not lower it."""
        return precision_of(self.wide_expected, self.wide_actual)

    @property
    def has_float64_check(self) -> bool:
        failed = self.wide_expected.error or self.wide_actual.error
        return not failed and self.precision != NATIVE

    @cached_property
    def shows_fp8(self) -> bool:
        return _has_fp8(self.expected) or _has_fp8(self.actual)

    def limits(self) -> Iterator[str]:
        """Notes for the report on why the float64 runs were not a full check."""
        if "wide_expected" in vars(self) and (error := self.wide_expected.error):
            yield f"no float64 run ({error}); tolerances come from perturbed inputs"
        elif "wide_actual" in vars(self) and self.pair.candidate.can_widen:
            if error := self.wide_actual.error:
                yield f"no float64 run after the change ({error})"
            elif self.precision == NATIVE:
                narrowed = self.wide_expected.narrowed + self.wide_actual.narrowed
                ops = ", ".join(sorted({op for op, level in narrowed if level == NATIVE}))
                yield f"the float64 runs were not compared with each other, as these round: {ops}"

    def oracle(self, label: Label) -> Tensor | None:
        """The reference's result in float64, unless that cannot be trusted."""
        expected, oracle = as_tensor(self.seen[0][label]), self.value(self.wide_expected, label)
        if oracle is not None and self.conditions.audit and expected.is_floating_point():
            # On ordinary inputs the two runs should be close. Otherwise float64 changed what the
            # program computes, and the reference's apparent rounding error would excuse anything.
            is_far = relative_gap(expected, oracle) > _UNFAITHFUL
            if is_far and relative_gap(oracle, expected) <= 1e3:  # Beyond that, it is just zero.
                return None
        return oracle

    def cached(self, key: Any, runs: Iterator[Rerun]) -> list[Rerun]:
        """Make these runs once. On large inputs, only the latest are kept."""
        if key not in self._cache:
            if is_large(self.values):
                self._cache.clear()
            self._cache[key] = list(runs)
        return self._cache[key]

    def moved(self, values: Sequence[Any], amount: float | None, wide: bool) -> Iterator[Any]:
        for number, sign in _MOVES:
            generator = InputGenerator(self.pair.example, self.conditions.seed + number)
            if wide or amount is None:
                yield generator.perturbed(values, amount, wide=wide, sign=sign)
            else:
                yield generator.edited(fresh_copies(values), _moves(values, amount * sign))

    def on_moved_inputs(
        self, label: Label, side: int, wide: bool, amount: float | None
    ) -> list[Tensor]:
        inputs = self.moved(self.values, amount, wide)
        runs = (self.rerun(side, values, wide=wide) for values in inputs)
        return self.values_in(self.cached((side, wide, amount), runs), label)

    def values_in(self, runs: Sequence[Rerun], label: Label) -> list[Tensor]:
        return [tensor for run in runs if (tensor := self.value(run, label)) is not None]

    def rerounded(self, label: Label) -> list[Tensor]:
        runs = (self.rerun(REFERENCE, observer=OtherRounding(seed)) for seed in range(NOISY_RUNS))
        return self.values_in(self.cached("rerounded", runs), label)

    def tipped(self, label: Label) -> list[tuple[Tensor, Tensor]]:
        runs = (
            self.rerun(side, wide=True, within=TippedRoundings(sign))
            for sign in (1, -1)
            for side in SIDES
        )
        values = self.values_in(self.cached("tipped", runs), label)
        return list(zip(values[::2], values[1::2], strict=True)) if len(values) == 4 else []

    def rescaled(self, label: Label) -> list[list[Tensor]]:
        def group(side: int, sign: int) -> list[Tensor]:
            runs = (self.rerun(side, self._scaled(1 + sign * s), wide=True) for s in _RESCALINGS)
            return self.values_in(self.cached(("rescaled", side, sign), runs), label)

        return [group(side, sign) for side in SIDES for sign in (1, -1)]

    def _scaled(self, factor: float) -> list[Any]:
        return scaled(self.pair.example, fresh_copies(self.values, widened_storage), factor)

    @cached_property
    def untied(self) -> list[Any]:
        """The inputs in float64, moved so that no value lies midway between two fp8 codes."""
        generator = InputGenerator(self.pair.example, self.conditions.seed + len(_MOVES))
        return generator.perturbed(self.values, _UNTYING_MOVE, wide=True, sign=1)

    def with_given_fp8(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self.values, values, strict=True)
        return [own if is_float(own) and is_fp8(own.dtype) else new for own, new in pairs]

    def _under_each_poison(self, side: int, first: int) -> list[Rerun]:
        order = (first, POISONS[1 - POISONS.index(first)])
        return [self.rerun(side, poison=poison, audit=self.conditions.audit) for poison in order]

    @cached_property
    def reference_again(self) -> list[Rerun]:
        return self._under_each_poison(REFERENCE, self._other_poison)

    @cached_property
    def candidate_again(self) -> list[Rerun]:
        return self._under_each_poison(CANDIDATE, self.conditions.poison)


def _differ(left: Any, right: Any) -> bool:
    expected, actual = tensor_or_none(left), tensor_or_none(right)
    if expected is None or actual is None or expected.shape != actual.shape:
        return False
    if expected.dtype != actual.dtype:
        return expected.numel() > 0 and expected.is_floating_point() and actual.is_floating_point()
    return not same_bits(expected, actual) and bool(unequal_bits(expected, actual).any())


def _has_fp8(outcome: Outcome) -> bool:
    dtypes = {dtype for calls in outcome.dtypes.values() for call in calls for dtype in call}
    dtypes.update(tensor.dtype for tensor in tensors_in(outcome.outputs))
    return any(map(is_fp8, dtypes))


def precision_of(expected: Rerun, actual: Rerun) -> int:
    if expected.narrowed == actual.narrowed:
        return FLOAT64
    return max(level for _, level in expected.narrowed + actual.narrowed)


def scaled(example: Example, copies: list[Any], factor: float) -> list[Any]:
    """Multiply the activations in place."""
    edits = dict.fromkeys(activations(example), lambda old, _: old * factor)
    return InputGenerator(example, 0).edited(copies, edits)


def _moves(values: Sequence[Any], amount: float) -> dict[int, Change]:
    """Edits that move each float by a relative amount. An fp8 code has no nearby value."""

    def move(old: Tensor, generator: torch.Generator) -> Tensor:
        return old * (1 + amount * torch.randn(old.shape, generator=generator, device=old.device))

    return {
        i: move for i, value in enumerate(values) if is_float(value) and not is_fp8(value.dtype)
    }

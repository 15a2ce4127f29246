"""Decide whether a fault in one result refutes, only warns, or was an accident of the inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from vkpass.numeric.comparing.faults import JudgedRun
from vkpass.numeric.comparing.metrics import Cause, Fault
from vkpass.numeric.comparing.overflow import Headroom
from vkpass.numeric.comparing.paired_run import is_large
from vkpass.numeric.inputs.drawing import is_float
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.inputs.trials import Trial
from vkpass.numeric.running.subjects import fresh_copies
from vkpass.numeric.running.ties import SELECTIONS, packet_of
from vkpass.results import Kind, Label, Verdict
from vkpass.values.tensors import whole_storage

_CONFIRMING_DRAWS = 3
_OF_RANGE = (Cause.SPECIAL, Cause.RANGE)

Graded = tuple[Fault, JudgedRun]
"""A fault with its verdict, and the runs that show it."""


class Severity:
    def __init__(self, run: JudgedRun, trial: Trial) -> None:
        self._run, self._trial = run, trial
        self._headroom = Headroom(run.pair, run.conditions.seed)
        self._redraws: dict[int, JudgedRun] = {}

    def grade(self, label: Label, fault: Fault) -> Iterator[Graded]:
        """Yield the fault with its verdict, or nothing if it was an accident."""
        graded = self._grade(label, fault)
        yield from [graded] if graded else []
        # An excused NaN or infinity must not hide a fault in the finite elements.
        excused = fault.cause is Cause.SPECIAL and not (graded and graded[0].verdict)
        if excused and (other := self._run.fault(label, self._trial, finite_only=True)):
            yield from filter(None, [self._grade(label, other)])

    def _grade(self, label: Label, fault: Fault) -> Graded | None:
        trial, run = self._trial, self._run
        if self._holds_indices(label) and not trial.finite:
            return _warning(fault, "where indices are chosen among NaN or infinity"), run
        if self._holds_indices(label) and trial.extreme and trial.kind != TrialKind.LARGE_INTEGERS:
            return None  # An argmax over values that all underflowed is arbitrary.
        if fault.kind == Kind.LOST_NAN and not self._must_keep_nan(label):
            return _warning(fault, "which the original makes of an infinity or an empty mask"), run
        if fault.more_finite and trial.large and self._near_overflow:
            fault = replace(fault, kind=Kind.NEAR_OVERFLOW)
            return _warning(fault, "where the original overflows"), run
        if fault.certain:
            return fault, run
        if trial.large:
            return self._on_large_values(label, fault)
        if self._repeats(label):
            return fault, run
        return (self._unrepeated(fault), run) if trial.kind == TrialKind.GIVEN else None

    def _on_large_values(self, label: Label, fault: Fault) -> Graded | None:
        """A new overflow counts if it also happens where the original is well within its range."""
        if self._trial.extreme and not (fault.gross or fault.kind == Kind.NEW_NAN):
            return None
        if fault.cause not in _OF_RANGE:
            counts = fault.cause is Cause.FUNCTION or not self._trial.extreme
            counts = counts and not self._near_overflow and self._repeats(label)
            return (fault, self._run) if counts else None
        if self._has_subnormals or (fault.cause is Cause.RANGE and self._holds_indices(label)):
            return None
        shown = filter(None, (self._with_headroom(label, n) for n in range(_CONFIRMING_DRAWS + 1)))
        first = next(shown, None)
        if first and next(shown, None):
            return first
        if self._near_overflow:
            fault = replace(fault, kind=Kind.NEAR_OVERFLOW)
            return _warning(fault, "but only where the original nearly overflows too"), self._run
        return None

    def _with_headroom(self, label: Label, draw: int) -> Graded | None:
        drawn = self._trial.draw(draw) if draw else self._run.values
        if (values := self._headroom.restored(drawn)) is None:
            return None
        run = self._run if values is self._run.values else self._on(values, draw)
        fault = self._fault_in(run, label)
        counts = fault and fault.cause in _OF_RANGE and not fault.more_finite
        return (fault, run) if fault and counts else None

    def _unrepeated(self, fault: Fault) -> Fault:
        """Grade a fault that shows on the given inputs but not on nearby ones."""
        if fault.kind == Kind.NEW_NAN:
            return fault
        # Rounding can flip a decision. That is the only explanation left if float64 agrees.
        unexplained = fault.cause is Cause.FUNCTION or not self._run.has_float64_check
        if unexplained and fault.gross and self._run.pair.candidate.can_widen:
            message = (
                f"{fault.message}, but not on nearby inputs; if rounding flipped a decision, give "
                "other inputs"
            )
            return replace(fault, message=message, verdict=Verdict.UNKNOWN)
        return _warning(fault, "but not on nearby inputs")

    def _on(self, values: Sequence[Any], draw: int) -> JudgedRun:
        conditions = self._run.conditions
        reseeded = replace(conditions, seed=conditions.seed + draw)
        return JudgedRun(self._run.pair, values, reseeded, self._run.criterion)

    def _repeats(self, label: Label) -> bool:
        redraws = map(self._redraw, range(1, _CONFIRMING_DRAWS + 1))
        return all(self._shows(run, label) for run in redraws)

    def _redraw(self, draw: int) -> JudgedRun:
        run = self._redraws.get(draw) or self._on(self._trial.draw(draw), draw)
        if not is_large(run.values):  # Other results may need the same run.
            self._redraws[draw] = run
        return run

    def _fault_in(self, run: JudgedRun, label: Label) -> Fault | None:
        if run.expected.error or run.actual.error or label not in run.unequal:
            return None
        return run.fault(label, self._trial)

    def _shows(self, run: JudgedRun, label: Label) -> bool:
        if run.actual.error:
            return run.expected.error is None
        return self._fault_in(run, label) is not None

    def _holds_indices(self, label: Label) -> bool:
        expected = self._run.expected
        selects = expected.opaque or not SELECTIONS.isdisjoint(map(packet_of, expected.dtypes))
        dtype = getattr(self._run.seen[0][label], "dtype", None)
        return bool(selects) and dtype in (torch.int32, torch.int64)

    def _must_keep_nan(self, label: Label) -> bool:
        """False if the NaN came from a generated infinity or mask, as a safe softmax loses that."""
        if self._trial.finite:
            return not self._trial.new_masks
        return self._shows(self._with_nan_for_infinity, label)

    @cached_property
    def _with_nan_for_infinity(self) -> JudgedRun:
        values = fresh_copies(self._run.values)
        for value, given in zip(values, self._run.pair.example.values, strict=True):
            if is_float(value) and value.element_size() > 1 and not given.isinf().any():
                whole = whole_storage(value, value.dtype)
                whole[whole.isinf()] = torch.nan
        return self._on(values, 0)

    @cached_property
    def _near_overflow(self) -> bool:
        return self._headroom.is_lacking(self._run.values)

    @cached_property
    def _has_subnormals(self) -> bool:
        """True if the trial made a whole input so small that its dtype has no precision left."""
        floats = (v for v in self._run.values if is_float(v) and v.element_size() > 1)
        tiny = (v.detach().abs().amax() < torch.finfo(v.dtype).smallest_normal for v in floats)
        return self._trial.extreme and any(tiny)


def _warning(fault: Fault, clause: str) -> Fault:
    return replace(fault, message=f"{fault.message}, {clause}", verdict=None)

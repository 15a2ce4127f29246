"""Whether a fault in one value refutes, earns a warning, or was an accident of the inputs."""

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
from vkpass.numeric.inputs.recipes import GIVEN, LARGE_INTEGERS
from vkpass.numeric.inputs.trials import Trial
from vkpass.numeric.running.subjects import fresh_copies
from vkpass.numeric.running.ties import SELECTIONS, packet_of
from vkpass.results import Kind, Label, Verdict
from vkpass.values.tensors import whole_storage

_CONFIRMING_DRAWS = 3
_OF_RANGE = (Cause.SPECIAL, Cause.RANGE)

Weighed = tuple[Fault, JudgedRun]
"""A fault with its verdict, and the runs that show it."""


class Weigher:
    def __init__(self, duel: JudgedRun, trial: Trial) -> None:
        self._duel, self._trial = duel, trial
        self._headroom = Headroom(duel.pair, duel.conditions.seed)
        self._redraws: dict[int, JudgedRun] = {}

    def weigh(self, label: Label, fault: Fault) -> Iterator[Weighed]:
        """Nothing if the fault is not worth a word."""
        weighed = self._weigh(label, fault)
        yield from [weighed] if weighed else []
        # An excused NaN or infinity must not hide a fault in the finite elements.
        excused = fault.cause is Cause.SPECIAL and not (weighed and weighed[0].verdict)
        if excused and (other := self._duel.fault(label, self._trial, specials=False)):
            yield from filter(None, [self._weigh(label, other)])

    def _weigh(self, label: Label, fault: Fault) -> Weighed | None:
        trial, duel = self._trial, self._duel
        if self._holds_positions(label) and not trial.finite:
            return _warning(fault, "where indices are chosen among NaN or infinity"), duel
        if self._holds_positions(label) and trial.extreme and trial.name != LARGE_INTEGERS:
            return None  # an argmax over values that all underflowed is arbitrary
        if fault.kind == Kind.LOST_NAN and not self._nan_is_owed(label):
            return _warning(fault, "which the original makes of an infinity or an empty mask"), duel
        if fault.more_finite and trial.large and self._near_overflow:
            fault = replace(fault, kind=Kind.NEAR_OVERFLOW)
            return _warning(fault, "where the original overflows"), duel
        if fault.certain:
            return fault, duel
        if trial.large:
            return self._on_large_values(label, fault)
        if self._repeats(label):
            return fault, duel
        return (self._unrepeated(fault), duel) if trial.name == GIVEN else None

    def _on_large_values(self, label: Label, fault: Fault) -> Weighed | None:
        """A new overflow counts if it also happens where the original is well within its range."""
        if self._trial.extreme and not (fault.gross or fault.kind == Kind.NEW_NAN):
            return None
        if fault.cause not in _OF_RANGE:
            counts = fault.cause is Cause.FUNCTION or not self._trial.extreme
            counts = counts and not self._near_overflow and self._repeats(label)
            return (fault, self._duel) if counts else None
        if self._has_subnormals or (fault.cause is Cause.RANGE and self._holds_positions(label)):
            return None
        shown = filter(None, (self._with_headroom(label, n) for n in range(_CONFIRMING_DRAWS + 1)))
        first = next(shown, None)
        if first and next(shown, None):
            return first
        if self._near_overflow:
            fault = replace(fault, kind=Kind.NEAR_OVERFLOW)
            return _warning(fault, "but only where the original nearly overflows too"), self._duel
        return None

    def _with_headroom(self, label: Label, draw: int) -> Weighed | None:
        drawn = self._trial.draw(draw) if draw else self._duel.values
        if (values := self._headroom.restored(drawn)) is None:
            return None
        duel = self._duel if values is self._duel.values else self._on(values, draw)
        fault = self._fault_in(duel, label)
        counts = fault and fault.cause in _OF_RANGE and not fault.more_finite
        return (fault, duel) if fault and counts else None

    def _unrepeated(self, fault: Fault) -> Fault:
        """A fault on the given inputs that nearby ones do not show."""
        if fault.kind == Kind.NEW_NAN:
            return fault
        # Rounding can flip a decision. That is the only explanation left if float64 agrees.
        unexplained = fault.cause is Cause.FUNCTION or not self._duel.has_float64_check
        if unexplained and fault.gross and self._duel.pair.candidate.can_widen:
            message = (
                f"{fault.message}, but not on nearby inputs; if rounding flipped a decision, give "
                "other inputs"
            )
            return replace(fault, message=message, verdict=Verdict.UNKNOWN)
        return _warning(fault, "but not on nearby inputs")

    def _on(self, values: Sequence[Any], draw: int) -> JudgedRun:
        conditions = self._duel.conditions
        return JudgedRun(self._duel.pair, values, replace(conditions, seed=conditions.seed + draw))

    def _repeats(self, label: Label) -> bool:
        redraws = map(self._redraw, range(1, _CONFIRMING_DRAWS + 1))
        return all(self._shows(duel, label) for duel in redraws)

    def _redraw(self, draw: int) -> JudgedRun:
        duel = self._redraws.get(draw) or self._on(self._trial.draw(draw), draw)
        if not is_large(duel.values):  # the other results may need it too
            self._redraws[draw] = duel
        return duel

    def _fault_in(self, duel: JudgedRun, label: Label) -> Fault | None:
        if duel.expected.error or duel.actual.error or label not in duel.unequal:
            return None
        return duel.fault(label, self._trial)

    def _shows(self, duel: JudgedRun, label: Label) -> bool:
        if duel.actual.error:
            return duel.expected.error is None
        return self._fault_in(duel, label) is not None

    def _holds_positions(self, label: Label) -> bool:
        expected = self._duel.expected
        selects = expected.opaque or not SELECTIONS.isdisjoint(map(packet_of, expected.dtypes))
        dtype = getattr(self._duel.seen[0][label], "dtype", None)
        return bool(selects) and dtype in (torch.int32, torch.int64)

    def _nan_is_owed(self, label: Label) -> bool:
        """A safe softmax gives zeros for a row of -inf, which nobody calls a miscompile."""
        if self._trial.finite:
            return not self._trial.new_masks
        return self._shows(self._with_nan_for_infinity, label)

    @cached_property
    def _with_nan_for_infinity(self) -> JudgedRun:
        values = fresh_copies(self._duel.values)
        for value, given in zip(values, self._duel.pair.example.values, strict=True):
            if is_float(value) and value.element_size() > 1 and not given.isinf().any():
                whole = whole_storage(value, value.dtype)
                whole[whole.isinf()] = torch.nan
        return self._on(values, 0)

    @cached_property
    def _near_overflow(self) -> bool:
        return self._headroom.is_lacking(self._duel.values)

    @cached_property
    def _has_subnormals(self) -> bool:
        """True if the trial made a whole input so small that its dtype has no precision left."""
        floats = (v for v in self._duel.values if is_float(v) and v.element_size() > 1)
        tiny = (v.detach().abs().amax() < torch.finfo(v.dtype).smallest_normal for v in floats)
        return self._trial.extreme and any(tiny)


def _warning(fault: Fault, clause: str) -> Fault:
    return replace(fault, message=f"{fault.message}, {clause}", verdict=None)

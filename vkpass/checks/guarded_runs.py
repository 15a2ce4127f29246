"""What `check_memory` and `check_triton` share: guarded runs of a function, and their findings."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.capture.invocation import Invocation
from vkpass.checks.backward import Backward
from vkpass.checks.calls import device_label, raised_at
from vkpass.compat.core import no_dispatch_modes
from vkpass.compat.triton_nodes import last_words
from vkpass.kernels.escaping import escaping_table
from vkpass.numeric.running.guarded import GuardedRun, Poisoning, comparable
from vkpass.results import (
    Counterexample,
    Finding,
    Kind,
    Label,
    OutOfBounds,
    Report,
    Results,
    Role,
    Step,
    Undecidable,
    UnsupportedVersion,
    UsageError,
    Verdict,
    brief,
)
from vkpass.values.example import describe
from vkpass.values.footprint import Footprint
from vkpass.values.seeds import check_seed, random_state_kept
from vkpass.values.tensors import as_words, covered_bytes, is_packed, is_strided, whole_storage

Function = Callable[[Sequence[Tensor]], Results]
Unequal = Callable[[Tensor, Tensor], Tensor]
"""A mask of the elements in which two tensors of one shape and dtype differ."""


@dataclass
class Difference:
    label: Label
    text: str
    index: list[int] | None = None
    expected: str | None = None
    actual: str | None = None


class Subject:
    """The function under a check, with its arguments."""

    def __init__(
        self, check: str, fn: Any, args: Any, kwargs: Any, seed: int, backward: Any
    ) -> None:
        check_seed(seed)
        self.invocation = Invocation(fn, args, kwargs)
        self.tensors, self.names = self.invocation.tensors, self.invocation.names
        if any(tensor.is_meta for tensor in self.tensors):
            raise UsageError(f"{check} runs the function, so it cannot take meta tensors")
        name = getattr(fn, "__name__", type(fn).__name__)
        self.backward = Backward.of(backward, self.invocation)
        options = {} if backward is None else {"backward": str(backward)}
        self.report = Report(check, name, options=options, seed=seed)
        self._devices = {tensor.device for tensor in self.tensors}
        self._interpreted = False
        self.footprint = Footprint()
        self.footprint.surround(self.invocation.surroundings)
        self.out_arguments: list[int] = []
        """The positions of the tensors that start as poison."""

    def call(self, tensors: Sequence[Tensor]) -> Results:
        """The function on stand-ins for its tensors, with its backward pass if that is checked."""
        if self.backward is None:
            return self.invocation.call(tensors)
        return self.backward.call(self.invocation, tensors)

    def run(self, poisoning: Poisoning, function: Function | None = None) -> GuardedRun:
        def call(tensors: Sequence[Tensor]) -> Results:
            for position in self.out_arguments:
                _poison(tensors[position], run)
            with kernels.stops_kept():
                return dict((function or self.call)(tensors))

        run = GuardedRun(call, poisoning, self.footprint)
        run.perform(self.tensors, self.names, self.report.seed)
        self._devices.update(guard.buffer.device for guard in run.guards)
        self._interpreted |= any(call.interpreted for call in run.launches)
        if isinstance(run.error, UnsupportedVersion | UsageError):
            raise run.error
        return run

    def step(self, name: str) -> Step:
        self.report.steps.append(Step(name, Verdict.TESTED))
        return self.report.steps[-1]

    def escaping_table(self) -> Finding | None:
        """On a GPU nothing would stop a kernel from writing to the user's own pool."""
        on_gpu = not all(tensor.is_cpu for tensor in self.tensors)
        reason = on_gpu and escaping_table(dict(zip(self.names, self.tensors, strict=True)))
        return not_checked(reason) if reason else None

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Leave the process as it was, and say on each step where it ran."""
        with kernels.cpu_triton(), random_state_kept():
            yield
        for step in self.report.steps:
            step.device = device_label(self._devices, interpreted=self._interpreted)
        cards = {torch.cuda.get_device_name(d) for d in self._devices if d.type == "cuda"}
        self.report.notes += [f"ran on {card}" for card in sorted(cards)]
        if self._interpreted:
            self.report.notes.append("kernels were interpreted; their bits on a GPU may differ")

    def counterexample(self, trial: str, difference: Difference | None = None) -> Counterexample:
        pairs = zip(self.names, self.tensors, strict=True)
        described = [f"{name}: {describe(tensor)}" for name, tensor in pairs]
        example = Counterexample(trial, self.report.seed, described, inputs=tuple(self.tensors))
        if difference is not None:
            example.point_at(difference.label)
            example.index = difference.index
            example.expected, example.actual = difference.expected, difference.actual
        return example

    def refutation(
        self, kind: Kind, message: str, trial: str, difference: Difference | None = None
    ) -> Finding:
        finding = Finding(kind, message, counterexample=self.counterexample(trial, difference))
        options = {**self.report.options, "seed": self.report.seed}
        keywords = ", ".join(f"{name}={value}" for name, value in options.items())
        finding.reproduce = f"vkpass.{self.report.check}(fn, args, {keywords})"
        return finding

    def failure(self, error: Exception, trial: str) -> Finding:
        """What an exception from the function means."""
        if isinstance(error, Undecidable):
            return not_checked(str(error))
        if "not resizable" in str(error):
            return not_checked("the function resizes a tensor, which guard bands do not allow")
        if isinstance(error, OutOfBounds) or "illegal memory access" in str(error):
            finding = self.refutation(Kind.OUT_OF_BOUNDS, str(error).splitlines()[0], trial)
        else:
            reason = last_words(error) if hasattr(error, "src") else brief(error)
            finding = self.refutation(Kind.EXCEPTION, f"the function raised {reason}", trial)
            finding.verdict = Verdict.CRASHED
        finding.source = raised_at(error)
        return finding


def not_checked(reason: str) -> Finding:
    return Finding(Kind.NOT_CHECKED, reason, Verdict.UNKNOWN)


def _poison(tensor: Tensor, run: GuardedRun) -> None:
    """Make the elements of a guarded input as those of `torch.empty` are."""
    with no_dispatch_modes():
        if guard := run.guard_of(tensor):
            poison, data = guard.poison[guard.band : -guard.band], whole_storage(tensor)
            unwritten = (poison > 0x7F).to(torch.uint8) if tensor.dtype == torch.bool else poison
            data.copy_(torch.where(covered_bytes([tensor]), unwritten, data))


def unequal_bits(left: Tensor, right: Tensor) -> Tensor:
    unequal = as_words(left) != as_words(right)
    return unequal.any(-1) if left.is_complex() else unequal


def unequal_nans(left: Tensor, right: Tensor) -> Tensor:
    return (left != left) != (right != right)


def first_difference(
    expected: GuardedRun,
    actual: GuardedRun,
    unequal: Unequal = unequal_bits,
    *,
    leaving_out: Label | None = None,
) -> Difference | None:
    """The first result, or the exception, in which two runs differ."""
    if expected.error or actual.error:
        ends = [brief(run.error) if run.error else "no exception" for run in (expected, actual)]
        same = type(expected.error) is type(actual.error)
        return None if same else Difference(Label(Role.CALL), f"ends with {ends[1]}, not {ends[0]}")
    for label in comparable(expected.results, actual.results) | comparable(
        actual.results, expected.results
    ):
        left, right = expected.results.get(label), actual.results.get(label)
        if label != leaving_out and (difference := _difference(label, left, right, unequal)):
            return difference
    return None


def _difference(label: Label, left: Any, right: Any, unequal: Unequal) -> Difference | None:
    if not (isinstance(left, Tensor) and isinstance(right, Tensor)):
        same = describe(left) == describe(right)
        return None if same else Difference(label, f"is {describe(right)}, not {describe(left)}")
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return Difference(label, f"is {describe(right)}, not {describe(left)}")
    left, right = (x.detach() if is_strided(x) else _dense(x) for x in (left, right))
    if is_packed(left.dtype):
        left, right = as_words(left), as_words(right)
    wrong = unequal(left, right)
    if not wrong.any():
        return None
    flat = wrong.flatten().to(torch.uint8).argmax()
    index = [int(i) for i in torch.unravel_index(flat, wrong.shape)] if wrong.dim() else []
    text = f"differs in {int(wrong.sum())} of {math.prod(wrong.shape)} elements"
    return Difference(label, text, index, *(str(x[tuple(index)].item()) for x in (left, right)))


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.int_repr()
    return tensor.detach().values() if tensor.is_nested else tensor.detach().to_dense()

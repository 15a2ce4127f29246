"""What `check_memory` and `check_triton` share: guarded runs of a function, and their findings."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.checks.calls import device_label, raised_at
from vkpass.checks.checked_function import CheckedFunction
from vkpass.compat.core import no_dispatch_modes
from vkpass.compat.triton_nodes import last_words
from vkpass.kernels.addresses import escaping_table
from vkpass.numeric.running.guarded import GuardedRun
from vkpass.numeric.running.poison import Poisoning
from vkpass.results import (
    Finding,
    KernelFault,
    Kind,
    Results,
    Undecidable,
    UnsupportedVersion,
    UsageError,
    Verdict,
    brief,
    not_checked,
)
from vkpass.values.seeds import random_state_kept

Function = Callable[[Sequence[Tensor]], Results]


class GuardedFunction(CheckedFunction):
    """A checked function whose runs have guard bands around every tensor."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.out_arguments: list[int] = []
        """The positions of the tensors that start as poison."""
        self._devices = {tensor.device for tensor in self.tensors}
        self._interpreted = self.launched = False

    def run(self, poisoning: Poisoning, function: Function | None = None) -> GuardedRun:
        def call(tensors: Sequence[Tensor]) -> Results:
            with no_dispatch_modes():
                for position in self.out_arguments:
                    if guard := run.guard_of(tensors[position]):
                        guard.poison_elements(tensors[position])
            with kernels.stops_kept():
                return dict((function or self.call)(tensors))

        run = GuardedRun(call, poisoning, self.footprint)
        run.perform(self.tensors, self.names, self.report.seed)
        self._devices.update(guard.buffer.device for guard in run.guards)
        self.launched |= bool(run.launches)
        self._interpreted |= any(call.interpreted for call in run.launches)
        if isinstance(run.error, UnsupportedVersion | UsageError):
            raise run.error
        return run

    def escaping_table(self) -> Finding | None:
        """Refuse addresses of memory that is not copied. On a GPU, a kernel would write to it."""
        on_gpu = not all(tensor.is_cpu for tensor in self.tensors)
        reason = on_gpu and escaping_table(dict(zip(self.names, self.tensors, strict=True)))
        return not_checked(reason) if reason else None

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Restore the random state afterwards, and record on each step where it ran."""
        with kernels.cpu_triton(), random_state_kept():
            yield
        for step in self.report.steps:
            step.device = device_label(self._devices, interpreted=self._interpreted)
        cards = {torch.cuda.get_device_name(d) for d in self._devices if d.type == "cuda"}
        self.report.notes += [f"ran on {card}" for card in sorted(cards)]
        if self._interpreted:
            self.report.notes.append("kernels were interpreted; their bits on a GPU may differ")

    def failure(self, error: Exception, trial: str) -> Finding:
        """The finding for an exception that the function raised."""
        if isinstance(error, Undecidable):
            return not_checked(str(error))
        if "not resizable" in str(error):
            return not_checked("the function resizes a tensor, which guard bands do not allow")
        if isinstance(error, KernelFault):
            finding = self.refutation(error.kind, str(error), trial)
        elif "illegal memory access" in str(error):
            finding = self.refutation(Kind.OUT_OF_BOUNDS, str(error).splitlines()[0], trial)
        else:
            reason = last_words(error) if hasattr(error, "src") else brief(error)
            finding = self.refutation(Kind.EXCEPTION, f"the function raised {reason}", trial)
            finding.verdict = Verdict.CRASHED
        finding.source = raised_at(error)
        return finding

"""Runs of one call that should all give the same bits."""

import random
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy
from torch import Tensor

from vkpass import kernels
from vkpass.checks.checked_function import CheckedFunction
from vkpass.numeric.comparing import structure
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.guarded import changed_state
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.poison import NAN
from vkpass.numeric.running.subjects import CallSubject, Subject
from vkpass.ops.declarations import Declarations
from vkpass.results import Results

ALERT = re.compile(r"not have a deterministic|not deterministic|non-?determinis", re.IGNORECASE)


class _Compiled(Subject):
    """Compiled code makes its own allocations, so there is nothing for the machine to poison."""

    def __init__(self, function: Callable[[Sequence[Tensor]], Results]) -> None:
        super().__init__()
        self._function = function

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        return self._function(machine.outcome.inputs)


@dataclass
class RepeatedCall:
    checked: CheckedFunction
    compiled: Callable[..., Any] | None = None
    alerts: list[str] = field(default_factory=list)
    """The warnings about nondeterminism that the runs raised."""

    def run(
        self,
        number: int = 0,
        *,
        poison: int = NAN,
        watch: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Results:
        """`number` picks the order of an interpreted kernel's programs. 0 is the usual order."""
        checked, seed = self.checked, self.checked.report.seed

        def call(tensors: Sequence[Tensor]) -> Results:
            # `torch.manual_seed` does not reach these, so a result must not depend on them.
            random.seed(seed + number)
            numpy.random.seed((seed + number) % 2**32)
            with watch(), kernels.stops_kept():
                results = checked.call(tensors, self.compiled)
            return results | changed_state(checked.footprint)

        subject = _Compiled(call) if self.compiled else CallSubject(call)
        subject.footprint = checked.footprint
        order = kernels.shuffled_programs(hash((seed, number))) if number else nullcontext()
        with order, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcome = subject.run(checked.tensors, Conditions(seed, poison))
        self.alerts += [str(w.message) for w in caught if ALERT.search(str(w.message))]
        if outcome.error is not None:
            raise outcome.error
        return structure.observed(outcome, checked.invocation.example(Declarations()))

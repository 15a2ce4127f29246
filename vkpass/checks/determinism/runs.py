"""Runs of one call that should all give the same bits."""

import random
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy
from torch import Tensor

from vkpass import kernels
from vkpass.capture.invocation import Invocation
from vkpass.checks.backward import Backward
from vkpass.numeric.comparing import structure
from vkpass.numeric.running.conditions import POISONS, Conditions
from vkpass.numeric.running.guarded import changed_state
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.subjects import CallSubject, Subject
from vkpass.ops.declarations import Declarations
from vkpass.results import Results
from vkpass.values.footprint import Footprint

ALERT = re.compile(r"not have a deterministic|not deterministic|non-?determinis", re.IGNORECASE)


class _Compiled(Subject):
    """Compiled code makes its own allocations, so there is nothing for the machine to poison."""

    def __init__(self, function: Callable[[Sequence[Tensor]], Results]) -> None:
        super().__init__()
        self._function = function

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        return self._function(machine.outcome.inputs)


@dataclass
class Runner:
    invocation: Invocation
    backward: Backward | None
    seed: int
    compiled: Callable[..., Any] | None = None
    footprint: Footprint = field(default_factory=Footprint)
    """Compiled code runs unwatched, so it needs what the uncompiled runs were seen to touch."""
    alerts: list[str] = field(default_factory=list)
    """The warnings about nondeterminism that the runs raised."""

    def run(
        self,
        number: int = 0,
        *,
        poison: int = POISONS[0],
        watch: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Results:
        """Each number gives the programs of an interpreted kernel another order; 0 is in order."""

        def call(tensors: Sequence[Tensor]) -> Results:
            # `torch.manual_seed` does not reach these, so a result must not depend on them.
            random.seed(self.seed + number)
            numpy.random.seed((self.seed + number) % 2**32)
            with watch(), kernels.stops_kept():
                results = self._call(tensors)
            return results | changed_state(self.footprint)

        subject = _Compiled(call) if self.compiled else CallSubject(call)
        subject.footprint = self.footprint
        order = kernels.shuffled_programs(hash((self.seed, number))) if number else nullcontext()
        with order, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcome = subject.run(
                self.invocation.tensors, Conditions(seed=self.seed, poison=poison)
            )
        self.alerts += [str(w.message) for w in caught if ALERT.search(str(w.message))]
        if outcome.error is not None:
            raise outcome.error
        return structure.observed(outcome, self.invocation.example(Declarations()))

    def _call(self, tensors: Sequence[Tensor]) -> Results:
        call = (
            partial(self.backward.call, self.invocation) if self.backward else self.invocation.call
        )
        return call(tensors, self.compiled)

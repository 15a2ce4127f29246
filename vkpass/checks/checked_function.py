"""The function under `check_memory`, `check_triton` or `check_determinism`, and its report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from vkpass.capture.calling import name_of
from vkpass.capture.invocation import Invocation
from vkpass.checks.backward import Backward
from vkpass.checks.differences import Difference
from vkpass.numeric.comparing.counterexample import counterexample, locate
from vkpass.results import Finding, Kind, Report, Results, Step, UsageError, Verdict
from vkpass.values.footprint import Footprint
from vkpass.values.seeds import check_seed


class CheckedFunction:
    def __init__(
        self, check: str, fn: Any, args: Any, kwargs: Any, seed: int, backward: Any
    ) -> None:
        check_seed(seed)
        self.invocation = Invocation(fn, args, kwargs)
        self.tensors, self.names = self.invocation.tensors, self.invocation.names
        if any(tensor.is_meta for tensor in self.tensors):
            raise UsageError(f"{check} needs values, and tensors on the meta device have none")
        self.backward = Backward.of(backward, self.invocation)
        options = {} if backward is None else {"backward": str(backward)}
        self.report = Report(check, name_of(fn), options=options, seed=seed)
        self.footprint = Footprint()
        """Shared by all runs. A compiled run cannot be traced, so it relies on the earlier ones."""
        self.footprint.surround(self.invocation.surroundings)
        # Describe the inputs now. After a fault on a GPU, no tensor can be read.
        self._example = counterexample("", seed, self.names, self.tensors)

    def call(
        self, tensors: Sequence[Tensor], compiled: Callable[..., Any] | None = None
    ) -> Results:
        """Call the function on copies of its tensors, with its backward pass if that is checked."""
        if self.backward is None:
            return self.invocation.call(tensors, compiled)
        return self.backward.call(self.invocation, tensors, compiled)

    def step(self, name: str) -> Step:
        self.report.steps.append(Step(name, Verdict.TESTED))
        return self.report.steps[-1]

    def refutation(
        self, kind: Kind, message: str, trial: str, difference: Difference | None = None
    ) -> Finding:
        example = replace(self._example, trial=trial)
        if difference and difference.elements:
            locate(example, difference.label, *difference.elements)
        elif difference:
            example.point_at(difference.label)
        options = {**self.report.options, "seed": self.report.seed}
        keywords = ", ".join(f"{name}={value}" for name, value in options.items())
        reproduce = f"vkpass.{self.report.check}(fn, args, {keywords})"
        return Finding(kind, message, counterexample=example, reproduce=reproduce)

"""The code that Inductor generated, held against the graphs that it came from."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule

from vkpass.numeric.harness import Evidence, Settings, examine
from vkpass.numeric.inputs.recipes import GIVEN
from vkpass.numeric.screening import LAYOUT, Screen
from vkpass.results import Finding, Kind, Label, Role, Verdict
from vkpass.values.example import Example
from vkpass.watching import draws
from vkpass.watching.graphs import Code
from vkpass.watching.inputs import LIGHT_BYTES, size_in_bytes
from vkpass.watching.screening import screen_call, subject_for

# Generated code checks less than eager ops do, and could take the user's process down.
_UNSAFE_TO_RUN = (Kind.EXCEPTION, Kind.OUT_OF_BOUNDS, Kind.SHAPE, Kind.DTYPE, Kind.PINNED_SIZE)

NOT_YET = "the backward graph was not compiled, so its result was not compared"


class CompiledResult:
    """The end of one graph's compile. `outputs` limits it to the first few results."""

    def __init__(
        self,
        code: Code,
        untouched: GraphModule,
        example: Example,
        settings: Settings,
        outputs: int | None = None,
    ) -> None:
        self._code, self._outputs = code, outputs
        self._untouched, self._example, self._settings = untouched, example, settings

    @cached_property
    def layout_changes(self) -> set[tuple[Kind, Label | None]] | None:
        """The strides and aliases that differ from the untouched graph's. None if unknown."""
        seen = self.screen(self._untouched)
        return {(mismatch.kind, mismatch.label) for mismatch in seen.layouts} if seen else None

    def screen(self, module: GraphModule, example: Example | None = None) -> Screen | None:
        settings = replace(self._settings, exact=False)
        return screen_call(module, self._code, example or self._example, settings, self._outputs)

    def compare(self, module: GraphModule, example: Example, trials: Collection[str]) -> Evidence:
        ignore = {Kind.STRIDES, *([Kind.RANDOM_STREAM] if draws.is_random(module) else [])}
        settings = replace(self._settings, exact=False, trials=trials, ignore=ignore)
        old, new = (subject_for(side, settings, self._outputs) for side in (module, self._code))
        return examine(old, new, example, settings)

    def shows(self, finding: Finding, before: GraphModule) -> str:
        """Whether a step's fault reaches the user, as a sentence."""
        where = finding.label
        if finding.kind in LAYOUT and self.layout_changes:
            return "the fault also shows in the compiled result"
        if finding.kind in _UNSAFE_TO_RUN:
            return "the compiled code was not run on these inputs, as it might not survive them"
        if draws.is_random(before):
            return "the compiled result draws other random numbers, so it was not compared"
        if self._outputs is not None and where and _is_gradient(where, self._outputs):
            return NOT_YET
        example = self._on(finding)
        inputs = "the call's" if example is self._example else "these"
        hidden = f"the fault does not show in the compiled result on {inputs} inputs"
        if size_in_bytes(example.values) > LIGHT_BYTES:
            if (seen := self.screen(before, example)) is None:
                return "the compiled result could not be compared"
            return hidden if seen.values_agree else "the fault also shows in the compiled result"
        evidence = self.compare(before, example, [GIVEN])
        for found in evidence.findings:
            if found.verdict == Verdict.REFUTED and found.kind != Kind.EXCEPTION:
                return f"the fault also shows in the compiled result: {found.message}"
        if evidence.runs and not any(found.verdict for found in evidence.findings):
            return hidden
        return "the compiled result could not be compared"

    def _on(self, finding: Finding) -> Example:
        """The counterexample, unless it is one for a region alone."""
        values: Sequence[Any] = finding.counterexample.inputs if finding.counterexample else ()
        described = finding.counterexample.described if finding.counterexample else []
        same_inputs = [line.partition(": ")[0] for line in described] == list(self._example.names)
        whole = same_inputs and all(map(_alike, values, self._example.values))
        return replace(self._example, values=values) if whole else self._example


def _alike(left: Any, right: Any) -> bool:
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        return (left.dtype, left.dim(), left.device) == (right.dtype, right.dim(), right.device)
    return type(left) is type(right)


def _is_gradient(label: Label, forward_outputs: int) -> bool:
    position = label.output_position
    return label.role is Role.GRADIENT or (position is not None and position >= forward_outputs)

"""Compare the code that Inductor generated with the graphs that it came from."""

from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule

from vkpass.capture.edit import Edit
from vkpass.capture.invocation import label_outputs
from vkpass.compat import whole_compile
from vkpass.judging.budgeting import screen_step
from vkpass.judging.judge import Judge
from vkpass.judging.methods import Judgement
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.subjects import Subject
from vkpass.numeric.screening import LAYOUT
from vkpass.numeric.settings import Settings
from vkpass.results import Finding, Kind, Label, Results, Role, Step, Verdict
from vkpass.values.example import Example
from vkpass.values.sizes import DynamicSizes
from vkpass.values.snapshot import snapshot
from vkpass.watching import draws
from vkpass.watching.graphs import Phase, WatchedGraph
from vkpass.watching.rounding import CodeSettings

# Generated code checks less than eager ops do, and could crash the user's process.
_UNSAFE_TO_RUN = (Kind.EXCEPTION, Kind.OUT_OF_BOUNDS, Kind.SHAPE, Kind.DTYPE, Kind.PINNED_SIZE)


class Shown(Enum):
    """Whether the fault of a refuted step reaches the compiled result. Each value is its note."""

    YES = "the fault also shows in the compiled result"
    NOT_ON_THE_CALL = "the fault does not show in the compiled result on the call's inputs"
    NOT_ON_THESE_INPUTS = "the fault does not show in the compiled result on these inputs"
    UNSAFE = "the compiled code was not run on these inputs, as it might not survive them"
    RANDOM = "the compiled result draws other random numbers, so it was not compared"
    AWAITS_BACKWARD = "the backward graph was not compiled, so its result was not compared"
    NO_CODE = "the compiled result was not compared"
    FAILED = "the compiled result could not be compared"

    def noted(self, detail: str | None = None) -> tuple["Shown", str]:
        return self, f"{self.value}: {detail}" if detail else self.value


class GeneratedCode(Subject):
    can_widen = False

    def __init__(self, graph: WatchedGraph) -> None:
        super().__init__()
        self._graph = graph

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        graph = self._graph
        assert graph.code is not None
        grad = graph.grad_enabled if graph.phase is Phase.PRE_GRAD else torch.is_grad_enabled()
        with torch.set_grad_enabled(grad), graph.callers_autocast(), whole_compile.checking():
            outputs = graph.code(list(machine.outcome.inputs))
        return label_outputs(list(outputs)[: graph.compared])


class CompiledResult:
    """The generated code of one watched graph."""

    def __init__(
        self, graph: WatchedGraph, untouched: GraphModule, example: Example, settings: Settings
    ) -> None:
        if graph.phase is Phase.BACKWARD:  # Its code may reuse the memory of what was saved for it.
            saved = frozenset(range(len(example.values))) - example.weights
            example = replace(example, donated=example.donated | saved)
        self._graph, self._untouched, self._example = graph, untouched, example
        # Generated code rounds differently, and Inductor chooses the strides of its results.
        settings = CodeSettings(settings.options, settings.contract, settings.budget)
        self._settings = settings.with_options(exact=False).ignoring(Kind.STRIDES)

    def judge(self, module: GraphModule, sizes: DynamicSizes | None) -> Step:
        """Compare the code with `module`."""
        edit = replace(self._edit(module), sizes=sizes)
        return Judge(self._settings)(edit, self._example, GeneratedCode(self._graph))

    def _edit(self, module: GraphModule) -> Edit:
        """Until the backward graph is compiled, the code lacks the last outputs of `module`."""
        if self._graph.compared is not None:
            module = snapshot(module)
            output: Any = module.graph.output_node()
            output.args = (output.args[0][: self._graph.compared],)
        return Edit("code generation", "code", module, module, by_inductor=True)

    @cached_property
    def layout_changes(self) -> set[tuple[Kind, Label | None]] | None:
        """The strides and aliases that differ from the untouched graph's. None if unknown."""
        edit, code = self._edit(self._untouched), GeneratedCode(self._graph)
        seen = screen_step(Judgement(edit, self._example, self._settings, [], code))
        return {(mismatch.kind, mismatch.label) for mismatch in seen.layouts} if seen else None

    def shows(self, finding: Finding, before: GraphModule) -> tuple[Shown, str]:
        """Compare the code with `before`, the graph as it was before any pass."""
        compared = self._graph.compared
        if finding.kind in LAYOUT and self.layout_changes:
            return Shown.YES.noted()
        if finding.kind in _UNSAFE_TO_RUN:
            return Shown.UNSAFE.noted()
        if draws.is_random(before):
            return Shown.RANDOM.noted()
        if compared is not None and finding.label and _is_gradient(finding.label, compared):
            return Shown.AWAITS_BACKWARD.noted()
        example = self._inputs_for(finding)
        judge = Judge(self._settings.with_trials([TrialKind.GIVEN]))
        step = judge(self._edit(before), example, GeneratedCode(self._graph))
        for found in step.findings:
            if found.verdict == Verdict.REFUTED and found.kind != Kind.EXCEPTION:
                return Shown.YES.noted(found.message)
        hidden = Shown.NOT_ON_THE_CALL if example is self._example else Shown.NOT_ON_THESE_INPUTS
        return (hidden if step.verdict.clean else Shown.FAILED).noted()

    def _inputs_for(self, finding: Finding) -> Example:
        """The counterexample, or the call's inputs if the counterexample is for a region alone."""
        found, example = finding.counterexample, self._example
        if found is None or list(found.names) != list(example.names):
            return example
        is_whole = all(map(_alike, found.inputs, example.values))
        return replace(example, values=found.inputs) if is_whole else example


def _alike(left: Any, right: Any) -> bool:
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        return (left.dtype, left.dim(), left.device) == (right.dtype, right.dim(), right.device)
    return type(left) is type(right)


def _is_gradient(label: Label, forward_outputs: int) -> bool:
    position = label.output_position
    return label.role is Role.GRADIENT or (position is not None and position >= forward_outputs)

"""The steps of one watched graph: what the `Judge` is given for each, and what is added after."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from vkpass import kernels
from vkpass.capture.edit import Edit, internal_fault
from vkpass.compat import pipeline
from vkpass.differ import diff
from vkpass.judging import effects
from vkpass.judging.costs import add_costs
from vkpass.judging.judge import Judge, internal_outputs
from vkpass.judging.why_not import why_not
from vkpass.numeric.inputs.inventing import with_varied_integers
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.indices import is_integer
from vkpass.numeric.screening import LAYOUT
from vkpass.numeric.settings import Contract, Settings
from vkpass.options import Options
from vkpass.results import (
    Finding,
    Kind,
    Label,
    Step,
    Undecidable,
    Verdict,
    not_checked,
    of_new_kinds,
    worst,
)
from vkpass.values.example import Example
from vkpass.values.sizes import DynamicSizes
from vkpass.values.tensors import tensors_in
from vkpass.watching import draws, lowerings
from vkpass.watching.budgets import BUDGET, budget_for, lean
from vkpass.watching.graphs import Phase, WatchedGraph
from vkpass.watching.inputs import CallInputs, example_for
from vkpass.watching.result import CompiledResult, Shown
from vkpass.watching.rounding import InductorSettings

_ZERO_INDICES = (
    "the subgraph ran only with zeros in its integer inputs, as a bad index would halt the GPU; "
    "watch the same compile on a CPU"
)
LATER_CALL = "a later call, at other sizes"
_OTHER_DRAWS = dict.fromkeys(
    (Kind.VALUE, Kind.PRECISION, Kind.GRADIENT, Kind.RANDOM_STREAM),
    "another op draws the random numbers now",
)
_NO_DATA = {Kind.UNINITIALISED: "Inductor computes nothing on the meta device"}


class GraphSteps:
    def __init__(
        self, graph: WatchedGraph, stand_ins: Mapping[Any, Graph | None], options: Options
    ) -> None:
        self._graph, self._stand_ins, self._options = graph, stand_ins, options
        self._runnable = cache(lambda module: lowerings.without_lowerings(module, stand_ins))
        self._later_sizes = graph.call.at if graph.call else None
        self._caller = graph.parent and GraphSteps(graph.parent, stand_ins, options)
        self._tested: list[tuple[Edit, Step]] = []
        self.awaiting: list[tuple[Step, int]] = []
        """Steps that broke a gradient, each with the position of the note that is to be replaced
        when the backward graph has been compiled."""
        self.shown: list[tuple[Step, int]] = []
        """Steps whose fault seems to reach the result, each with the position of that note."""
        self.inherited: list[Finding] = []

    def steps(self, wanted: Callable[[Edit], bool]) -> Iterator[tuple[Edit, Step]]:
        for edit in filter(wanted, self._graph.recorder.edits):
            step = self._guarded_step(edit)
            if step.verdict == Verdict.TESTED:
                self._tested.append((edit, step))
            yield edit, step

    @property
    def rests_on_runs(self) -> bool:
        """True if a verdict holds only for the sizes that were run."""
        return any(step.verdict == Verdict.TESTED for _, step in self._tested)

    def judge_call(self, call: CallInputs) -> Iterator[Step]:
        """Run the tested steps on a call at other sizes. Yields those with new findings."""
        later = GraphSteps(replace(self._graph, call=call), self._stand_ins, self._options)
        later._caller = self._caller
        for edit, step in self._tested:
            if step.verdict != Verdict.TESTED:
                continue
            again = later._guarded_step(edit)
            if again.verdict.clean:
                step.runs.append(LATER_CALL)
                if waived := of_new_kinds([f for f in again.findings if f.waived], step.findings):
                    step.add(*waived)
                    yield step
            else:
                step.add(*(finding for finding in again.findings if finding.verdict))
                step.notes += [note for note in again.notes if note not in step.notes]
                step.notes.append(f"the finding comes from {LATER_CALL}")
                yield step

    def confirm_gradients(self) -> None:
        """Call this once the backward graph has been compiled."""
        del self._outermost._result
        with pipeline.plain_eager():
            for step, position in self.awaiting:
                _, step.notes[position] = self._whether_it_shows(step)

    def _guarded_step(self, edit: Edit) -> Step:
        """An error inside vkpass makes the step `unknown`, and the user's program goes on."""
        try:
            with pipeline.plain_eager():
                if edit.fired and edit.after is not None:
                    step = self._fired_step(edit, edit.after)
                    if not edit.by_inductor or len(edit.after.graph.nodes) <= BUDGET.whole_nodes:
                        add_costs(step)
                else:
                    contract = Contract(guards_are_checked=True)
                    step = Judge(Settings(self._options, contract))(edit, Example([], []))
                if step.verdict == Verdict.UNCHANGED and not edit.by_inductor:
                    step.notes += why_not(edit)
        except Exception as error:
            step = Step(edit.name, Verdict.UNCHANGED, before=edit.before, after=edit.after)
            if edit.fired:
                step.add(internal_fault(error))
        return step

    def _fired_step(self, edit: Edit, edited: GraphModule) -> Step:
        prepared, inconclusive = self._prepared(edit, edited)
        graph, inputs = self._graph, list(tensors_in(self._example.values))
        before_autograd = graph.phase is Phase.PRE_GRAD
        settings = self._settings
        if edit.by_inductor:
            budget = lean(settings.budget, inputs) if self._may_run else settings.budget
            settings = InductorSettings(settings.options, settings.contract, budget)
        judge = Judge(
            settings.with_contract(
                ignore=LAYOUT if graph.visible == frozenset() else (),
                gradients=before_autograd
                and graph.grad_enabled
                and not edit.for_inference
                and any(tensor.requires_grad for tensor in inputs),
                inconclusive=inconclusive,
                is_restored=self._is_restored,
                may_pad=edit.by_inductor,
            )
        )
        with graph.callers_autocast():
            step = judge(prepared, self._example)
        # A pre-grad pass may replace an op that breaks its schema before anything relies on it.
        self.inherited += [] if before_autograd else judge.inherited
        if step.verdict == Verdict.TESTED and self._has_only_zero_indices:
            step.add(not_checked(_ZERO_INDICES))
        if (prepared.before, prepared.after) != (edit.before, edited):
            step.before, step.after, step.diff = edit.before, edited, diff(edit.before, edited)
        if step.verdict == Verdict.REFUTED:
            shown, note = self._whether_it_shows(step)
            if shown is Shown.AWAITS_BACKWARD:
                self.awaiting.append((step, len(step.notes)))
            if shown in (Shown.YES, Shown.AWAITS_BACKWARD):
                self.shown.append((step, len(step.notes)))
            step.notes.append(note)
        elif len(lowerings.lowering_nodes(edited)) > len(lowerings.lowering_nodes(edit.before)):
            self._add_generated_code(step)
        return step

    def _prepared(self, edit: Edit, edited: GraphModule) -> tuple[Edit, Mapping[Kind, str]]:
        """The edit with graphs that run eagerly, and the differences that would mean nothing."""
        before, after = self._runnable(edit.before), self._runnable(edited)
        notes = []
        inconclusive = _NO_DATA if edit.by_inductor and not self._example.has_data else {}
        may_redraw = edit.by_inductor and self._graph.own_random_stream
        if may_redraw and draws.moves_the_stream(before, after):
            inconclusive = inconclusive if draws.pairs_up(before, after) else _OTHER_DRAWS
            before, after = draws.with_own_seeds(before, after)
            notes.append("Inductor draws its own random numbers, so both sides got the same seeds")
        prepared = replace(edit, before=before, after=after, notes=notes, sizes=self._sizes(before))
        return prepared, inconclusive

    def _sizes(self, module: GraphModule) -> DynamicSizes | None:
        """The sizes under every guard so far. Dynamo also checks those that later passes added."""
        sizes = DynamicSizes.of(module)
        return (
            replace(sizes, traced={**sizes.traced, **self._later_sizes})
            if sizes and self._later_sizes
            else sizes
        )

    @property
    def _untouched(self) -> GraphModule:
        assert self._graph.recorder.first is not None
        return self._graph.recorder.first

    @cached_property
    def _settings(self) -> Settings:
        declared = self._options.declarations
        fired = (edit for edit in self._graph.recorder.edits if edit.fired)
        modules = {side for edit in fired for side in (edit.before, edit.after) if side}
        refused = effects.refusals({self._untouched, *modules}, declared)
        references = draws.REFERENCES | refused | {**declared.references}
        internal = internal_outputs(self._untouched, self._graph.visible)
        # A model may be called at hundreds of sizes, so a later call gets the cheapest check.
        budget = budget_for(list(self._graph.call.values.values()) if self._graph.call else [])
        later = replace(budget, trials=[TrialKind.GIVEN], screen_inductor_first=True)
        return Settings(
            self._options.declaring(references=references),
            Contract(internal_outputs=internal, guards_are_checked=True),
            budget if self._later_sizes is None else later,
        )

    @property
    def _may_run(self) -> bool:
        return effects.may_run([self._untouched], self._settings.declarations)

    @cached_property
    def _example(self) -> Example:
        graph, settings = self._graph, self._settings
        call = (
            CallInputs({}, {}, self._later_sizes) if graph.parent or not graph.call else graph.call
        )
        example = example_for(self._untouched, call, settings.declarations, graph.donated)
        if not call.values and self._may_run:
            with suppress(Undecidable), kernels.cpu_triton():
                return with_varied_integers(
                    self._untouched, example, settings.seed, settings.declarations
                )
        return example

    @property
    def _has_only_zero_indices(self) -> bool:
        integers = filter(is_integer, self._example.values if self._caller else ())
        return any(t.is_cuda and t.numel() > 1 and t.dtype != torch.bool for t in integers)

    @property
    def _outermost(self) -> "GraphSteps":
        """Only the graph that calls all subgraphs has generated code."""
        return self._caller._outermost if self._caller else self

    @cached_property
    def _result(self) -> CompiledResult | None:
        if self._graph.code is None or self._graph.recorder.first is None or not self._may_run:
            return None
        return CompiledResult(self._graph, self._untouched, self._example, self._settings)

    def _is_restored(self, kind: Kind, label: Label | None) -> bool:
        result = self._outermost._result
        changes = result.layout_changes if result else None
        if changes is None:  # code generation undoes what happens to strides after the joint stage
            is_late = self._graph.phase is Phase.FORWARD or self._caller is not None
            return kind == Kind.STRIDES and is_late
        if self._caller:
            return all(changed != kind for changed, _ in changes)
        return (kind, label) not in changes

    def _whether_it_shows(self, step: Step) -> tuple[Shown, str]:
        """Whether a refuted step's fault reaches the compiled result, and a note that says so."""
        finding = next(f for f in step.findings if f.verdict == Verdict.REFUTED)
        outermost = self._outermost
        try:
            if outermost._result is None:
                return Shown.NO_CODE.noted()
            if self._caller:  # the counterexample of a subgraph is no input for its caller
                finding = replace(finding, counterexample=None)
            # The graph before this step may hold an earlier fault, which this one cancels.
            return outermost._result.shows(finding, self._runnable(outermost._untouched))
        except Exception:  # the refutation stands without it
            return Shown.FAILED.noted()

    def code_step(self, name: str) -> Step:
        """Compare the generated code with the final graph, where there is no Dynamo graph."""
        step, final = Step(name, Verdict.TESTED), self._graph.recorder.latest
        with pipeline.plain_eager():
            if self._result and final and not draws.is_random(final):
                judged = self._result.judge(self._runnable(final), self._sizes(final))
                step.runs = judged.runs
                step.add(*judged.findings)
            else:
                step.add(not_checked("the generated code cannot be run for a check"))
        return step

    def _add_generated_code(self, step: Step) -> None:
        """Judge a lowering pattern, whose effect exists only in the generated code."""
        final, result = self._graph.recorder.latest, self._result
        step.assumptions.clear()
        step.verdict = worst([step.verdict, Verdict.TESTED])
        deferred = "a pattern left its work to code generation"
        if not (result and final) or draws.is_random(final):
            why = "draws other random numbers" if result else "cannot be run for a check"
            step.add(not_checked(f"{deferred}, and that code {why}"))
            return
        step.notes.append(f"{deferred}, so that code was compared")
        judged = result.judge(self._runnable(final), self._sizes(final))
        step.runs += [f"generated code, {run}" for run in judged.runs]
        step.add(*judged.findings)
        if judged.verdict == Verdict.REFUTED:
            step.notes.append("the fault shows in the compiled result")

"""Verdicts on the steps of one watched graph, at a cost that a real compile can bear."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from vkpass import kernels
from vkpass.capture.edit import Edit, internal_fault
from vkpass.compat import pipeline
from vkpass.differ import diff
from vkpass.judging.judge import Judge
from vkpass.judging.why_not import why_not
from vkpass.numeric.harness import Settings
from vkpass.numeric.inputs.recipes import ALL_TRIALS, FEW_TRIALS, GIVEN
from vkpass.numeric.running.indices import is_integer
from vkpass.numeric.screening import LAYOUT, Screen
from vkpass.results import (
    Finding,
    Kind,
    Label,
    Step,
    Undecidable,
    Verdict,
    worst,
)
from vkpass.values.example import Example, traced_size
from vkpass.values.sizes import DynamicSizes
from vkpass.values.snapshot import traced_value
from vkpass.values.tensors import tensors_in
from vkpass.watching import draws, effects, lowerings
from vkpass.watching.graphs import Code, WatchedGraph
from vkpass.watching.inputs import (
    LIGHT_BYTES,
    Call,
    example_for,
    is_affordable,
    size_in_bytes,
    with_varied_integers,
)
from vkpass.watching.layouts import despite_restored_layouts
from vkpass.watching.result import NOT_YET, CompiledResult
from vkpass.watching.screening import screen_call

_SHALLOW_NODES = 160
"""A graph up to this size gets every hard input as a whole. A deeper one gets them by region."""
_LIGHT_WORK_BYTES = 1 << 26
_TOO_LARGE = (
    "the results differ on the call's inputs, which are too large to look closer; "
    "watch a model with fewer layers"
)
_ZERO_INDICES = (
    "the subgraph ran only with zeros in its integer inputs, as a bad index would halt the GPU; "
    "watch the same compile on a CPU"
)
_LATER_CALL = "a later call, at other sizes"
_CHANCE = (Kind.VALUE, Kind.PRECISION, Kind.GRADIENT, Kind.RANDOM_STREAM)


class TrackJudge:
    def __init__(
        self, track: WatchedGraph, stand_ins: Mapping[Any, Graph | None], settings: Settings
    ) -> None:
        self._track, self._untouched = track, track.recorder.first
        self._runnable = cache(lambda module: lowerings.without_lowerings(module, stand_ins))
        self._stand_ins, self._given_settings = stand_ins, settings
        self._at = track.call.at if track.call else None
        self._trials = ALL_TRIALS if self._at is None else (GIVEN,)
        self._caller = track.parent and TrackJudge(track.parent, stand_ins, settings)
        self.awaiting: list[Step] = []
        """Steps that broke a gradient, which only the backward graph's code can confirm."""
        self.inherited: list[Finding] = []
        self._tested: list[tuple[Edit, Step]] = []

    def steps(self, wanted: Callable[[Edit], bool]) -> Iterator[tuple[Edit, Step]]:
        for edit in filter(wanted, self._track.recorder.edits):
            step = self._contained_step(edit)
            if step.verdict == Verdict.TESTED:
                self._tested.append((edit, step))
            yield edit, step

    @property
    def rests_on_runs(self) -> bool:
        """True if a verdict holds only for the sizes that were run."""
        return any(step.verdict == Verdict.TESTED for _, step in self._tested)

    def judge_call(self, call: Call) -> list[Step]:
        """Run the tested steps on a later call, at other sizes. Returns those that fail there."""
        later = TrackJudge(replace(self._track, call=call), self._stand_ins, self._given_settings)
        if self._caller:
            later._caller = self._caller
        failed = []
        for edit, step in self._tested:
            if step.verdict != Verdict.TESTED:
                continue
            again = later._contained_step(edit)
            if again.verdict.clean:
                step.runs.append(_LATER_CALL)
            else:
                step.add(*(finding for finding in again.findings if finding.verdict))
                step.notes += [note for note in again.notes if note not in step.notes]
                step.notes.append(f"the finding comes from {_LATER_CALL}")
                failed.append(step)
        return failed

    def _contained_step(self, edit: Edit) -> Step:
        try:
            with pipeline.plain_eager():
                return self._step(edit)
        except Exception as error:
            step = Step(edit.name, Verdict.UNCHANGED, before=edit.before, after=edit.after)
            if edit.fired:
                step.add(internal_fault(error))
            return step

    @cached_property
    def _settings(self) -> Settings:
        assert self._untouched is not None
        declared = self._given_settings.declarations
        graphs = (edit.after for edit in self._track.recorder.edits if edit.after and edit.fired)
        refused = effects.refusals([self._untouched, *graphs], declared)
        declared = replace(
            declared, references=draws.REFERENCES | refused | {**declared.references}
        )
        results, visible = self._untouched.graph.output_node().args[0], self._track.visible
        count = len(results) if isinstance(results, list | tuple) and visible is not None else 0
        internal = [Label.output(i) for i in range(count) if i not in (visible or ())]
        return replace(self._given_settings, declarations=declared, internal_outputs=internal)

    @cached_property
    def _example(self) -> Example:
        assert self._untouched is not None
        track, settings = self._track, self._settings
        call = Call({}, {}, self._at) if track.parent or not track.call else track.call
        example = example_for(self._untouched, call, settings.declarations, track.donated)
        if not call.values and self._may_run(self._untouched):
            with suppress(Undecidable), kernels.cpu_triton():
                return with_varied_integers(self._untouched, example, settings)
        return example

    @property
    def _has_only_zero_indices(self) -> bool:
        integers = filter(is_integer, self._example.values if self._caller else ())
        return any(t.is_cuda and t.numel() > 1 and t.dtype != torch.bool for t in integers)

    @cached_property
    def _blank(self) -> Example:
        """The same inputs with no weights."""
        assert self._untouched is not None
        return replace(self._example, values=Example.without_data(self._untouched, self._at).values)

    @cached_property
    def _is_light(self) -> bool:
        assert self._untouched is not None
        values = tensors_in([traced_value(node) for node in self._untouched.graph.nodes])
        sizes = (traced_size(value.numel(), self._at) * value.element_size() for value in values)
        largest = max(sizes, default=0)
        return size_in_bytes(self._example.values) <= LIGHT_BYTES and largest <= _LIGHT_WORK_BYTES

    @cached_property
    def _result(self) -> CompiledResult | None:
        track = self._track
        if track.code is None or self._untouched is None or not self._may_run(self._untouched):
            return None
        code = self._under_callers_modes(track.code) if track.role == "pre_grad" else track.code
        return CompiledResult(code, self._untouched, self._example, self._settings, track.compared)

    def _under_callers_modes(self, code: Code) -> Code:
        def call(inputs: list[Any]) -> Any:
            with torch.set_grad_enabled(self._track.grad_enabled), self._autocast():
                return code(inputs)

        return call

    def _autocast(self) -> ExitStack:
        """Only a pre-grad graph depends on the autocast around it."""
        stack = ExitStack()
        if self._track.role == "pre_grad":
            for device, dtype in self._track.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        return stack

    def _may_run(self, module: GraphModule) -> bool:
        return not effects.unrepeatable(module, self._given_settings.declarations)

    def _step(self, edit: Edit) -> Step:
        if edit.after is None:
            return Judge()(edit, Example([], []))
        if not edit.fired:
            reasons = [] if edit.own else why_not(edit)
            sides: dict[str, Any] = {"before": edit.before, "after": edit.after}
            return Step(edit.name, Verdict.UNCHANGED, notes=reasons, **sides)
        before, after = self._runnable(edit.before), self._runnable(edit.after)
        notes: list[str] = []
        lost = False
        if edit.own and self._track.own_random_stream and draws.moves_the_stream(before, after):
            lost = not draws.pairs_up(before, after)
            before, after = draws.with_own_seeds(before, after)
            notes.append("Inductor draws its own random numbers, so both sides got the same seeds")
        # Dynamo checks every guard, also those that came after this pass.
        sizes = DynamicSizes.of(before)
        if sizes and self._at:
            sizes = replace(sizes, traced={**sizes.traced, **self._at})
        judged = replace(edit, before=before, after=after, notes=notes, sizes=sizes)
        with self._autocast():
            step = self._despite_restored_layouts(judged)
        if lost:
            _excuse(step, _CHANCE, "another op draws the random numbers now")
        elif edit.own and not self._example.has_data:
            _excuse(step, (Kind.UNINITIALISED,), "Inductor computes nothing on the meta device")
        if step.verdict == Verdict.TESTED and self._has_only_zero_indices:
            step.add(Finding(Kind.NOT_CHECKED, _ZERO_INDICES, Verdict.UNKNOWN))
        if (before, after) != (edit.before, edit.after):
            step.before, step.after = edit.before, edit.after
            step.diff = diff(edit.before, edit.after)
        if step.verdict == Verdict.REFUTED:
            step.notes.append(self._whether_it_shows(step))
            self.awaiting += [step] if step.notes[-1] == NOT_YET else []
        elif len(lowerings.lowering_nodes(edit.after)) > len(lowerings.lowering_nodes(edit.before)):
            self._judge_lowering(step)
        return step

    def _despite_restored_layouts(self, edit: Edit) -> Step:
        settings = self._settings
        if self._track.visible == frozenset():
            settings = replace(settings, ignore=LAYOUT)
        return despite_restored_layouts(
            partial(self._within_budget, edit),
            partial(self._screen, edit, settings),
            self._is_restored,
            self._example,
            settings,
        )

    def _screen(self, edit: Edit, settings: Settings) -> Screen | None:
        assert edit.after is not None
        if not (self._may_run(edit.before) and self._may_run(edit.after)):
            return None
        return screen_call(edit.before, edit.after, self._example, settings)

    def _is_restored(self, kind: Kind, where: Label | None) -> bool:
        if where in self._settings.internal_outputs:
            return True
        result = self._outermost._result
        changes = result.layout_changes if result else None
        if changes is None:  # code generation undoes what happens to strides after the joint stage
            inner = self._track.role == "forward" or self._caller is not None
            return kind == Kind.STRIDES and inner
        if self._caller:
            return all(changed != kind for changed, _ in changes)
        return (kind, where) not in changes

    @property
    def _outermost(self) -> "TrackJudge":
        return self._caller._outermost if self._caller else self

    @property
    def _differentiates(self) -> bool:
        return (
            self._track.role == "pre_grad"
            and self._track.grad_enabled
            and any(tensor.requires_grad for tensor in tensors_in(self._example.values))
        )

    def _judge(self, edit: Edit, example: Example, settings: Settings, trials: Any) -> Step:
        settings = replace(settings, trials=trials)
        judge = Judge(settings, self._differentiates, guards_are_checked=True)
        step = judge(edit, example)
        # A graph may hand unwritten memory to the next one, and only that one knows if it matters.
        # A pre-grad pass may replace an op that breaks its word, before anything relies on that.
        if self._track.role != "pre_grad":
            self.inherited += [f for f in judge.inherited if f.kind != Kind.UNINITIALISED]
        return step

    def _within_budget(self, edit: Edit, settings: Settings) -> Step:
        assert edit.after is not None
        modules, example = (edit.before, edit.after), self._example
        may_run = all(map(self._may_run, modules))
        if may_run and self._is_light and len(edit.before.graph.nodes) <= _SHALLOW_NODES:
            return self._judge(edit, example, settings, self._trials)
        # A model may be called at hundreds of sizes, and Inductor's steps are many.
        screen_will_do = self._at and edit.own and not self._differentiates
        if screen_will_do and _agrees(self._screen(edit, settings)):
            return Step(edit.name, Verdict.TESTED, runs=[GIVEN])
        step = self._judge(edit, self._blank, settings, self._trials)
        # A proof takes each op at its word, which only a custom op is likely to break.
        trusted = not any(map(effects.custom_ops, modules))
        settled = step.verdict == Verdict.PROVED and trusted and not self._is_light
        if settled or not may_run or step.verdict == Verdict.REFUTED:
            return step
        if self._is_light and (step.verdict == Verdict.UNKNOWN or not trusted):
            return self._judge(edit, example, settings, self._trials)
        if _agrees(self._screen(edit, settings)):
            step.runs.append(GIVEN)
        elif not is_affordable(example.values):
            step.add(Finding(Kind.NOT_CHECKED, _TOO_LARGE, Verdict.UNKNOWN))
        else:
            whole = self._judge(edit, example, settings, FEW_TRIALS if self._is_light else [GIVEN])
            if whole.verdict == Verdict.REFUTED:
                return whole
            step.runs += whole.runs
            known = {finding.kind for finding in step.findings}
            step.add(*(f for f in whole.findings if f.verdict or f.kind not in known))
        return step

    def _whether_it_shows(self, step: Step) -> str:
        finding = next(f for f in step.findings if f.verdict == Verdict.REFUTED)
        judge, before = self._outermost, step.before
        if self._caller:  # its counterexample is no input for the whole
            finding, before = replace(finding, counterexample=None), judge._untouched
        try:
            if judge._result is None:
                return "the compiled result was not compared"
            return judge._result.shows(finding, self._runnable(before))
        except Exception:  # the refutation stands without it
            return "the compiled result could not be compared"

    def confirm_gradients(self) -> None:
        """Call this once the backward graph has been compiled."""
        del self._result
        with pipeline.plain_eager():
            for step in self.awaiting:
                step.notes[step.notes.index(NOT_YET)] = self._whether_it_shows(step)

    def _judge_lowering(self, step: Step) -> None:
        """What such a pattern does exists only in the generated code."""
        final = self._track.recorder.latest
        step.assumptions.clear()
        step.verdict = worst([step.verdict, Verdict.TESTED])
        if not (self._result and final) or draws.is_random(final):
            why = "draws other random numbers" if self._result else "cannot be run for a check"
            message = f"a pattern left its work to code generation, and that code {why}"
            step.add(Finding(Kind.NOT_CHECKED, message, Verdict.UNKNOWN))
            return
        step.notes.append("a pattern left its work to code generation, so that code was compared")
        runnable = self._runnable(final)
        seen = None if self._is_light else self._result.screen(runnable)
        if seen and seen.values_agree and all(m.kind == Kind.STRIDES for m in seen.layouts):
            step.runs.append(f"generated code, {GIVEN}")
            return
        if not is_affordable(self._example.values):
            step.add(Finding(Kind.NOT_CHECKED, _TOO_LARGE, Verdict.UNKNOWN))
            return
        example = replace(self._example, sizes=DynamicSizes.of(final))
        trials = self._trials if self._is_light else [GIVEN]
        evidence = self._result.compare(runnable, example, trials)
        step.runs += [f"generated code, {run}" for run in evidence.runs]
        step.add(*evidence.findings)
        if evidence.refuted:
            step.notes.append("the fault shows in the compiled result")


def _agrees(seen: Screen | None) -> bool:
    return seen is not None and seen.values_agree


def _excuse(step: Step, kinds: Collection[Kind], reason: str) -> None:
    """Take back a refutation that rests on values which can be neither right nor wrong."""
    refuted = [finding for finding in step.findings if finding.verdict == Verdict.REFUTED]
    if refuted and all(finding.kind in kinds for finding in refuted):
        step.verdict, step.findings = Verdict.TESTED, []
        step.add(Finding(Kind.NOT_CHECKED, f"values cannot be compared: {reason}", Verdict.UNKNOWN))

"""The verdict on one pass on one graph: diff, proof, numbers, regions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
from torch.fx import GraphModule

from vkpass.capture.editing import Edit
from vkpass.differ import diff
from vkpass.differ.liveness import changed_only_dead_nodes
from vkpass.judging.guarded_writes import dropped_check, unguarded_write
from vkpass.judging.why_not import why_not
from vkpass.numeric.harness import Evidence, Settings, examine
from vkpass.numeric.inputs.drawing import resized
from vkpass.numeric.inputs.recipes import FEW_TRIALS
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.prover import Proof, prove
from vkpass.regions.checking import check_regions
from vkpass.results import (
    Counterexample,
    Finding,
    Kind,
    Label,
    Step,
    Verdict,
    new_findings,
)
from vkpass.values.example import Example
from vkpass.values.sizes import Assignment, DynamicSizes
from vkpass.values.snapshot import CALLERS_OUTPUTS, OWN_CODE

_NO_PROOF = Proof(False)
_ONLY_DEAD_NODES = (
    "did not fire: it changed only nodes that nothing uses; if that is its job, "
    "give the pass the attribute removes_dead_code = True"
)


@dataclass
class Judge:
    """Judges edits one by one, and collects the faults that were there before them."""

    settings: Settings = field(default_factory=Settings)
    differentiate: bool = False
    """Compare gradients too: for a graph that autograd has not been through yet."""
    guards_are_checked: bool = False
    """True in a real compile, where Dynamo checks a guard that a pass adds."""
    proofs: bool = True
    """Without the prover, every change runs every trial."""
    inherited: list[Finding] = field(default_factory=list)

    def __call__(self, edit: Edit, example: Example) -> Step:
        step = Step(edit.name, Verdict.UNCHANGED, graph=edit.graph, notes=list(edit.notes))
        step.before, step.after = edit.before, edit.after
        if edit.after is None:
            assert edit.crash is not None
            step.add(edit.crash)
            return step
        step.diff = diff(edit.before, edit.after)
        if edit.fired:
            self._compare(step, edit, replace(example, sizes=self._sizes(edit)))
            step.add(*edit.doubts)
        if step.verdict == Verdict.TESTED and not edit.own:
            early = unguarded_write(edit.before, edit.after, example.donated)
            doubts = filter(None, (early, dropped_check(edit.before, edit.after)))
            step.add(*map(self.settings.declarations.waived, doubts))
        # Even dead nodes are judged first, since one that looks dead may have a hidden effect.
        if step.verdict in (Verdict.PROVED, Verdict.TESTED) and _did_nothing_live(edit):
            step.verdict, step.assumptions = Verdict.UNCHANGED, []
            step.notes.append(_ONLY_DEAD_NODES)
        if step.verdict == Verdict.UNCHANGED:
            step.notes += why_not(edit)
        if edit.new_guards and not self.guards_are_checked and step.verdict != Verdict.REFUTED:
            step.add(self.settings.declarations.waived(self._guard_finding(edit, example)))
        for finding in step.findings:
            if finding.kind in (Kind.VALUE, Kind.PRECISION) and edit.graph.startswith("backward"):
                finding.kind = Kind.GRADIENT
        return step

    def _sizes(self, edit: Edit) -> DynamicSizes | None:
        if edit.sizes is None:
            return None
        if self.guards_are_checked:
            return edit.sizes.also_assuming(edit.new_guards)
        return replace(edit.sizes, guards_are_checked=False)

    def _compare(self, step: Step, edit: Edit, example: Example) -> None:
        before, after = step.before, step.after
        new_guards = () if self.guards_are_checked else edit.new_guards
        internal = [*self.settings.internal_outputs, *_internal_outputs(before)]
        settings = replace(self.settings, new_guards=new_guards, internal_outputs=internal)
        # Proofs and regions know only the graph.
        only_graphs = OWN_CODE not in before.meta and OWN_CODE not in after.meta
        if not only_graphs:
            step.notes.append("the module runs code besides its graph, so it was called as a whole")
        proof = self._prove(step, edit, example, settings) if only_graphs else _NO_PROOF
        proved = proof.proved
        step.verdict = Verdict.PROVED if proved else Verdict.TESTED
        if example.has_data:
            wanted = [name for name in settings.trials if not proved or name in FEW_TRIALS]
            old, new = (
                GraphSubject(module, settings.declarations, differentiate=self.differentiate)
                for module in (before, after)
            )
            evidence = examine(old, new, example, replace(settings, trials=wanted))
            informed = _with_stateful(settings, evidence.stateful)
            # The proof took these ops for pure, and the runs have shown that they are not.
            if proved and informed and not self._prove(step, edit, example, informed).proved:
                proved, step.verdict = False, Verdict.TESTED
                evidence = evidence if evidence.refuted else examine(old, new, example, settings)
            self._record(step, evidence)
        if only_graphs and not proved and step.verdict == Verdict.TESTED:
            regions = check_regions(
                before, after, example, settings, differentiate=self.differentiate
            )
            self._record(step, regions)
        # Regions are cut from the trace, so they share whatever it gets wrong.
        unsettled = proof.holds_as_traced and not (example.has_data or edit.own)
        if step.verdict == Verdict.TESTED and unsettled:
            message = f"{proof.reason}; only real tensors can settle that"
            step.add(Finding(Kind.NOT_CHECKED, message, Verdict.UNKNOWN))
        if step.verdict == Verdict.TESTED and not step.runs:
            step.add(Finding(Kind.NOT_CHECKED, "not proved, and nothing ran", Verdict.UNKNOWN))
        if step.verdict != Verdict.PROVED:
            step.assumptions.clear()

    def _prove(self, step: Step, edit: Edit, example: Example, settings: Settings) -> Proof:
        if not self.proofs:
            return _NO_PROOF
        # The prover reads sizes from the ShapeEnv, so it would lean on any guard added since.
        now = DynamicSizes.of(edit.before)
        known = set(edit.sizes.conditions) if edit.sizes else set()
        added = [c for c in now.conditions if c not in known] if now else []
        if added and not self.guards_are_checked:
            return _NO_PROOF
        if self.differentiate:  # equal values can have other gradients, as `detach` shows
            return _NO_PROOF
        proof = prove(
            step.before,
            step.after,
            inputs=example.values,
            donated=example.donated,
            declarations=settings.declarations,
            exact=settings.exact,
            guards_are_checked=self.guards_are_checked,
        )
        step.assumptions = [*proof.assumptions, *(f"the guard {guard} holds" for guard in added)]
        for places in example.sizes.shared(example.names) if example.sizes else ():
            step.assumptions.append(f"these sizes stay equal: {', '.join(places)}")
        return proof

    def _record(self, step: Step, evidence: Evidence) -> None:
        step.runs += evidence.runs
        step.notes += [note for note in evidence.notes if note not in step.notes]
        step.device = evidence.device if evidence.runs else step.device
        for finding in evidence.findings:
            if step.verdict == Verdict.PROVED and finding.verdict == Verdict.UNKNOWN:
                step.notes.append(f"the proof stands alone, as {finding.message}")
            else:
                step.add(finding)
        self.inherited += new_findings(evidence.inherited, self.inherited)

    def _runs_at(self, edit: Edit, example: Example, sizes: Assignment) -> bool:
        """False if the original would raise at these sizes anyway, so that a pin loses nothing."""
        values = resized(replace(example, sizes=edit.sizes), sizes) if example.has_data else None
        original = GraphSubject(edit.before, self.settings.declarations)
        return values is None or original.run(values, Conditions()).error is None

    def _guard_finding(self, edit: Edit, example: Example) -> Finding:
        assert edit.sizes is not None
        pinned = _pinned_symbols(edit.new_guards)
        for symbol in (symbol for symbol in edit.sizes.symbols if symbol in pinned):
            name, size = edit.sizes.name(symbol, example.names), edit.sizes.traced[symbol]
            for other in edit.sizes.neighbours(symbol):
                if not self._runs_at(edit, example, other):
                    continue
                message = (
                    f"the pass pinned {name} to {size}: torch.compile recompiles for every other "
                    "size, and a runtime that drops guards runs code that was made for this one"
                )
                trial = Counterexample(f"{name} = {other[symbol]}", self.settings.seed)
                return Finding(Kind.PINNED_SIZE, message, counterexample=trial)
        guards = ", ".join(map(str, edit.new_guards))
        return Finding(Kind.NEW_GUARD, f"the pass added the guard {guards}", verdict=None)


def _with_stateful(settings: Settings, ops: Collection[Any]) -> Settings | None:
    """The settings with `ops` declared stateful, or None if they are already."""
    declared = settings.declarations
    more = [op for op in ops if not declared.is_stateful(op)]
    declared = replace(declared, stateful=(*declared.stateful, *more))
    return replace(settings, declarations=declared) if more else None


def _did_nothing_live(edit: Edit) -> bool:
    """Inductor's own passes do not have to fire, so any change of theirs keeps its verdict."""
    if edit.own or edit.removes_dead_code or edit.after is None:
        return False
    return changed_only_dead_nodes(edit.before, edit.after)


def _pinned_symbols(guards: Sequence[Any]) -> set[Any]:
    equations = [guard for guard in guards if isinstance(guard, sympy.Eq)]
    return {eq.lhs for eq in equations if eq.lhs.is_Symbol and eq.rhs.is_Integer}


def _internal_outputs(module: GraphModule) -> list[Label]:
    output = module.graph.output_node()
    results, visible = output.args[0], output.meta.get(CALLERS_OUTPUTS)
    if visible is None:
        visible = output.meta.get("user_visible_output_idxs") or None
    if visible is None or not isinstance(results, list | tuple):
        return []
    return [Label.output(position) for position in range(len(results)) if position not in visible]

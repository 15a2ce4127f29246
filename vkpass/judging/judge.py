"""The verdict on one pass on one graph. `verify`, `fuzz` and `watch` all get it here.

`layouts` sets aside the changes that a compile undoes, `budgeting` chooses the inputs, and
`methods` proves and runs. Under `verify` the first two change nothing, so read `methods` first.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import sympy
from torch.fx import GraphModule

from vkpass.capture.edit import Edit
from vkpass.differ import diff
from vkpass.differ.outlines import changed_only_dead_nodes
from vkpass.judging import peers
from vkpass.judging.layouts import despite_restored_layouts
from vkpass.judging.methods import Judgement, require_proof
from vkpass.numeric.inputs.resizing import resized
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject, Subject
from vkpass.numeric.settings import Settings
from vkpass.results import Counterexample, Finding, Kind, Label, Step, Verdict, not_checked
from vkpass.values.example import Example
from vkpass.values.inlining import inlined
from vkpass.values.snapshot import CALLERS_OUTPUTS

_ONLY_DEAD_NODES = (
    "did not fire: it changed only nodes that nothing uses; if that is its job, "
    "give the pass the attribute removes_dead_code = True"
)
_UNUSED_NODES = "nothing uses the nodes that the pass added, so their values were not compared"


@dataclass
class Judge:
    settings: Settings = field(default_factory=Settings)
    inherited: list[Finding] = field(default_factory=list)
    """The faults that the graphs had before their steps, such as an op that breaks its schema."""

    def __call__(self, edit: Edit, example: Example, candidate: Subject | None = None) -> Step:
        """Compare `edit.before` with `edit.after`, or with a `candidate` that runs in its place."""
        flat = edit
        if edit.after is not None and (edit.fired or candidate):
            flat = replace(edit, before=inlined(edit.before), after=inlined(edit.after))
            step = self._compare(edit, flat, example, candidate)
        else:
            step = Step(edit.name, Verdict.UNCHANGED)
        step.graph, step.before, step.after = edit.graph, edit.before, edit.after
        step.notes[:0] = edit.notes
        if edit.after is None:
            assert edit.crash is not None
            step.add(edit.crash)
            return step
        if edit.fired or not edit.by_inductor:  # Inductor has many passes that change nothing
            # Among all the nodes that a split moves, the one that it spoils would be lost.
            shown = edit if step.verdict.clean else flat
            step.diff = diff(shown.before, shown.after or edit.after)
        if edit.lost_size and step.verdict != Verdict.REFUTED:
            step.add(self.settings.declarations.waived(edit.lost_size))
        unchecked = edit.new_guards and not self.settings.contract.guards_are_checked
        if unchecked and step.verdict != Verdict.REFUTED:
            guard = _guard_finding(edit, example, self.settings)
            step.add(self.settings.declarations.waived(guard))
        require_proof(step, self.settings)
        for finding in step.findings:
            if finding.kind in (Kind.VALUE, Kind.PRECISION) and edit.graph.startswith("backward"):
                finding.kind = Kind.GRADIENT
        return step

    def _compare(self, edit: Edit, flat: Edit, example: Example, candidate: Subject | None) -> Step:
        """`flat` is `edit` with its calls of submodules inlined."""
        contract, sizes = self.settings.contract, edit.sizes
        if sizes and contract.guards_are_checked:
            sizes = sizes.also_assuming(edit.new_guards)
        elif sizes:
            sizes = replace(sizes, guards_are_checked=False)
        settings = self.settings.with_contract(
            new_guards=() if contract.guards_are_checked else edit.new_guards,
            internal_outputs=[*contract.internal_outputs, *marked_internal(edit.before)],
        )
        settings = peers.without_sending(settings, flat)
        inherited: list[Finding] = []
        judgement = Judgement(flat, replace(example, sizes=sizes), settings, inherited, candidate)
        step = despite_restored_layouts(judgement)
        # A graph may hand unwritten memory to the next graph, which may never read it.
        self.inherited += [finding for finding in inherited if finding.kind != Kind.UNINITIALISED]
        if not (candidate or judgement.only_graphs):
            note = "the module runs code besides its graph, so it was called as a whole"
            step.notes.insert(0, note)
        refuted = [finding.kind for finding in step.findings if finding.verdict == Verdict.REFUTED]
        if refuted and all(kind in contract.inconclusive for kind in refuted):
            step.verdict, step.findings = Verdict.TESTED, []
            step.add(not_checked(f"values cannot be compared: {contract.inconclusive[refuted[0]]}"))
        peers.doubt_changed_collectives(step, flat, settings.declarations)
        if not candidate:
            discount_dead_nodes(step, [edit])
        step.equal_over_reals &= step.verdict == Verdict.TESTED
        if step.verdict != Verdict.PROVED and not step.equal_over_reals:
            step.assumptions.clear()
        return step


def internal_outputs(module: GraphModule, visible: Collection[int] | None) -> list[Label]:
    """The outputs whose positions are not `visible`. None means that the caller sees them all."""
    results = module.graph.output_node().args[0]
    if visible is None or not isinstance(results, list | tuple):
        return []
    return [Label.output(position) for position in range(len(results)) if position not in visible]


def marked_internal(module: GraphModule) -> list[Label]:
    """The outputs that the graph itself says only its backward graph reads."""
    meta = module.graph.output_node().meta
    visible = meta.get(CALLERS_OUTPUTS)
    if visible is None:
        visible = meta.get("user_visible_output_idxs") or None
    return internal_outputs(module, visible)


def discount_dead_nodes(step: Step, edits: Collection[Edit]) -> None:
    """Tracing leaves dead nodes, and a pass that matches nothing may still sweep them away.

    This follows the verdict, since a dead node may have a hidden effect.
    """
    passed = step.verdict in (Verdict.PROVED, Verdict.TESTED)
    if not (passed and all(map(_changed_nothing_live, edits))):
        return
    if any(edit.added_nodes > 0 for edit in edits):
        step.notes.append(_UNUSED_NODES)
    else:
        step.verdict, step.assumptions, step.equal_over_reals = Verdict.UNCHANGED, [], False
        step.notes.append(_ONLY_DEAD_NODES)


def _changed_nothing_live(edit: Edit) -> bool:
    """Inductor's own passes do not have to fire, so any change of theirs keeps its verdict."""
    if edit.by_inductor or edit.removes_dead_code or edit.after is None:
        return False
    return changed_only_dead_nodes(edit.before, edit.after)


def _guard_finding(edit: Edit, example: Example, settings: Settings) -> Finding:
    """A guard that pins a size refutes, if the original runs at another size. Any other warns."""
    sizes = edit.sizes
    assert sizes is not None
    example = replace(example, sizes=sizes)
    original = GraphSubject(edit.before, settings.declarations)
    equations = [guard for guard in edit.new_guards if isinstance(guard, sympy.Eq)]
    pinned = {eq.lhs for eq in equations if eq.lhs.is_Symbol and eq.rhs.is_Integer}
    for symbol in (symbol for symbol in sizes.symbols if symbol in pinned):
        name = sizes.name(symbol, example.names)
        for other in sizes.neighbours(symbol):
            values = resized(example, other) if example.has_data else None
            if values is None or original.run(values, Conditions()).error is None:
                message = (
                    f"the pass pinned {name} to {sizes.traced[symbol]}: torch.compile recompiles "
                    "for every other size, and a runtime that drops guards runs code that was "
                    "made for this one"
                )
                trial = Counterexample(f"{name} = {other[symbol]}", settings.seed)
                return Finding(Kind.PINNED_SIZE, message, counterexample=trial)
    guards = ", ".join(map(str, edit.new_guards))
    return Finding(Kind.NEW_GUARD, f"the pass added the guard {guards}", verdict=None)

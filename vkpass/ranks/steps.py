"""The verdict on one pass in one round: the judge's, on the joined graphs, in the ranks' terms."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from itertools import pairwise

from vkpass.capture.edit import Edit
from vkpass.capture.editing import History
from vkpass.capture.invocation import label_outputs
from vkpass.differ import diff
from vkpass.judging.judge import Judge, discount_dead_nodes
from vkpass.ops.ordering import only_local_ops
from vkpass.ranks.builder import rank_of
from vkpass.ranks.doubts import doubts_about
from vkpass.ranks.exchanges import Stuck
from vkpass.ranks.joining import Joined, Joiner
from vkpass.ranks.replicas import share_replicas
from vkpass.ranks.rounds import Round
from vkpass.results import (
    Finding,
    Kind,
    Label,
    Role,
    Step,
    Undecidable,
    Verdict,
    new_findings,
    not_checked,
)
from vkpass.values.sizes import DynamicSizes

_KIND_BY_ROLE = {Role.GRADIENT: Kind.GRADIENT, Role.UPDATED: Kind.MUTATION}
_MEANINGS = "the collectives compute what they are documented to, in any order of summation"


def aligned_edits(current: Round) -> Iterator[list[Edit | None]]:
    """For each step, the edit of each rank. A manager may run a member on some ranks only."""
    tables: list[dict[tuple[str, int], Edit]] = []
    order: TopologicalSorter[tuple[str, int]] = TopologicalSorter()
    for graph in current.graphs:
        seen: Counter[str] = Counter()
        tables.append(table := {})
        for edit in graph.history.edits if graph else ():
            seen[edit.name] += 1
            table[edit.name, seen[edit.name]] = edit
            order.add((edit.name, seen[edit.name]))
        for earlier, later in pairwise(table):
            order.add(later, earlier)
    latest = [_untouched(graph.history) if graph else None for graph in current.graphs]
    for key in order.static_order():
        edits = [table.get(key) for table in tables]
        yield [edit or _idle(last, key[0]) for edit, last in zip(edits, latest, strict=True)]
        latest = [edit or last for edit, last in zip(edits, latest, strict=True)]


def _untouched(history: History) -> Edit:
    module = history.untouched
    sizes = history.edits[0].sizes if history.edits else DynamicSizes.of(module)
    return Edit("", history.name, module, module, sizes)


def _idle(last: Edit | None, name: str) -> Edit | None:
    if last is None:
        return None
    graph = last.after or last.before
    return Edit(name, last.graph, graph, graph, last.sizes)


def judge_step(judge: Judge, current: Round, edits: Sequence[Edit | None]) -> Step:
    present = {rank: edit for rank, edit in enumerate(edits) if edit}
    changed = {
        r: edit for r, edit in present.items() if edit.fired or edit.new_guards or edit.lost_size
    }
    rank, shown = next(iter((changed or present).items()))
    step = Step(shown.name, Verdict.UNCHANGED)
    if crashed := [(rank, edit.crash) for rank, edit in present.items() if edit.crash]:
        rank, crash = crashed[0]
        step.add(replace(crash, message=f"on rank {rank}, {crash.message}"))
    elif changed:
        try:
            step, blamed = _judge_joined(judge, current, edits, shown)
            rank = blamed if blamed in changed else rank
        except Stuck as stuck:
            step.add(judge.settings.declarations.waived(stuck.finding))
            step.add(*[not_checked("the ranks do not finish")] * step.verdict.clean)
        except Undecidable as reason:
            step.add(not_checked(str(reason)))
    # Removing dead nodes counts as firing here, since what is dead differs between ranks.
    if all(edit.added_nodes >= 0 for edit in changed.values()):
        discount_dead_nodes(step, changed.values())
    shown = present[rank]
    step.graph, step.before, step.after = shown.graph, shown.before, shown.after
    step.diff = diff(shown.before, shown.after) if shown.after else None
    step.notes[:0] = dict.fromkeys(note for edit in present.values() for note in edit.notes)
    if changed and shown.after and (rank or not step.verdict.clean):
        step.notes.append(f"the diff is that of rank {rank}")
    return step


def _judge_joined(
    judge: Judge, current: Round, edits: Sequence[Edit | None], shown: Edit
) -> tuple[Step, int | None]:
    """The step, and the rank that its first finding is about."""
    joiner, before, after = _joined(current, edits)
    waived = judge.settings.declarations.waived
    races = [waived(race) for race in new_findings(after.races, before.races)[:1]]
    own = [race for race in before.races if race.identity[-1] is None][:1]  # type: ignore[index]
    judge.inherited += [
        waived(replace(r, message=f"before {shown.name}, {r.message}")) for r in own
    ]
    if any(race.verdict for race in races):
        return Step(shown.name, Verdict.REFUTED, races), races[0].identity[1]  # type: ignore[index]
    for rank, pair in enumerate(zip(before.structures, after.structures, strict=True)):
        old, new = (list(label_outputs(s.unflatten([0] * s.num_leaves))) for s in pair)
        if old != new:
            shown_as = [", ".join(map(str, labels)) or "nothing" for labels in (new, old)]
            message = "rank {} returns {}, not {}".format(rank, *shown_as)
            raise Stuck(Finding(Kind.STRUCTURE, message))
    example = current.inputs.example()
    if not example.has_data:
        share_replicas(before.builder, after.builder, judge.settings.declarations)
    ranked = [(rank, edit) for rank, edit in enumerate(edits) if edit]
    guards = (joiner.symbols.renamed(r, guard) for r, edit in ranked for guard in edit.new_guards)
    doubts = (doubt for _, edit in ranked for doubt in edit.doubts)
    sizes = DynamicSizes.of(before.module)
    edit = Edit(
        shown.name,
        shown.graph,
        before.module,
        after.module,
        sizes and sizes.also_assuming(joiner.symbols.conditions),
        list(dict.fromkeys(guards)),
        next((edit.lost_size for _, edit in ranked if edit.lost_size), None),
        removes_dead_code=True,
        doubts=[*new_findings(doubts, ()), *doubts_about(before.calls, after.calls)],
    )
    with only_local_ops():
        step = judge(edit, example)
    step.add(*races)
    step.assumptions += [_MEANINGS] * bool(step.verdict == Verdict.PROVED or step.assumptions)
    ranks = [_name_rank(finding, before, after) for finding in step.findings]
    return step, next(iter(ranks), None)


def _joined(current: Round, edits: Sequence[Edit | None]) -> tuple[Joiner, Joined, Joined]:
    while True:
        joiner = current.joiner([edit.sizes if edit else None for edit in edits])
        try:
            before = joiner.original([edit.before if edit else None for edit in edits])
        except Stuck as stuck:
            detail = f"\n{stuck.finding.detail}" if stuck.finding.detail else ""
            raise Undecidable(f"even before this pass, {stuck}{detail}") from None
        edited = [edit.after if edit else None for edit in edits]
        after = joiner.rewritten(edited, before)
        if not current.unshare(before, after):
            return joiner, before, after


def _name_rank(finding: Finding, before: Joined, after: Joined) -> int | None:
    """Replace each output of the joined graph by that of its rank. Returns the rank at fault."""
    names = {
        str(Label.output(position)): f"{label} on rank {rank}"
        for position, (rank, label) in enumerate(before.labels)
    }
    known = "|".join(map(re.escape, names))
    position, found = finding.label.output_position if finding.label else None, None
    if names:
        finding.message = re.sub(known, lambda match: names[match[0]], finding.message)
    if position is not None and finding.counterexample:
        found, label = before.labels[position]
        finding.counterexample.where = f"rank {found}'s {label}"
        if finding.kind in (Kind.VALUE, Kind.PRECISION, Kind.BITS):
            finding.kind = _KIND_BY_ROLE.get(label.role, finding.kind)
    nodes = (node for node in after.module.graph.nodes if node.name == finding.node_name)
    blamed = next(map(rank_of, nodes), None)
    if blamed is not None and found is None:
        finding.message = f"on rank {blamed}, {finding.message}"
    return found if blamed is None else blamed

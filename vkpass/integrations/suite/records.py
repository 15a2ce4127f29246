"""What a baseline keeps of a report, and how a later report differs from that."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from vkpass.results import Cost, Diff, NodeView, Report, Step, Verdict
from vkpass.results.cost import byte_change
from vkpass.results.serial import SPARSE
from vkpass.results.text import hunk_lines

SHOWN_OPS = 12


@dataclass
class PassRecord:
    """One pass on one graph. It has no node name, path or time, so it is the same in each run."""

    name: str
    graph: str | None
    verdict: Verdict
    rewritten: int
    """The number of nodes that the pass removed or replaced."""
    rewrites: dict[str, int]
    """How often it made each change, written as "old ops => new ops"."""
    delta: dict[str, int]
    ops: dict[str, int]
    """The number of calls of each op after the pass."""
    copies: int
    equal_over_reals: bool = field(default=False, metadata=SPARSE)
    cost: Cost | None = field(default=None, metadata=SPARSE)
    """Of the graph after the pass. A baseline of version 1 has none."""


@dataclass
class Record:
    verdict: Verdict
    passes: list[PassRecord]


@dataclass
class Change:
    text: str
    worse: bool
    detail: str | None = None


def record_of(report: Report) -> Record:
    return Record(report.verdict, [_pass_record(step) for step in _pass_steps(report)])


def _pass_steps(report: Report) -> list[Step]:
    # The steps of a search or a kernel check depend on the budget and on the device.
    return report.steps if report.check in ("verify", "verify_rewrite", "verify_ranks") else []


def _pass_record(step: Step) -> PassRecord:
    diff = Diff({}, {}) if step.diff is None else step.diff
    rewrites: Counter[str] = Counter()
    for hunk in diff.hunks:
        rewrites[f"{_ops(hunk.before)} => {_ops(hunk.after)}"] += hunk.repeats
    rewritten = sum(hunk.repeats * max(len(hunk.before), 1) for hunk in diff.hunks)
    return PassRecord(
        name=step.name,
        graph=step.graph,
        verdict=step.verdict,
        rewritten=rewritten,
        rewrites=dict(rewrites),
        delta=diff.delta,
        ops=dict(diff.after),
        copies=diff.copies_after,
        equal_over_reals=step.equal_over_reals,
        cost=step.cost_after,
    )


def _ops(nodes: list[NodeView]) -> str:
    counts = sorted(Counter(node.op for node in nodes).items())
    return ", ".join(op if n == 1 else f"{op} x{n}" for op, n in counts) or "nothing"


def changes(old: Record, report: Report) -> list[Change]:
    """Every way in which `report` is worse than `old`, better, or merely different."""
    new = record_of(report)
    found = []
    if new.passes or new.verdict.clean:  # a case that died has no steps to compare
        olds = _keyed(old.passes)
        for (key, record), step in zip(
            _keyed(new.passes).items(), _pass_steps(report), strict=True
        ):
            found.append(_pass_change(olds.pop(key, None), record, step))
        found += map(_lost_step, olds.values())
    result = [change for change in found if change]
    if new.verdict != old.verdict and not (new.verdict.clean and old.verdict.clean):
        worse = new.verdict.rank < old.verdict.rank
        if not any(change.worse == worse for change in result):
            result.append(Change(f"the case was {old.verdict} and is {new.verdict}", worse))
    return result


def _keyed(passes: list[PassRecord]) -> dict[tuple[str, str | None, int], PassRecord]:
    """Index the records by name, graph and occurrence, since a pass may be listed twice."""
    seen: Counter[tuple[str, str | None]] = Counter()
    keyed = {}
    for record in passes:
        seen[record.name, record.graph] += 1
        keyed[record.name, record.graph, seen[record.name, record.graph]] = record
    return keyed


def _title(record: PassRecord) -> str:
    return f"{record.name} on {record.graph}" if record.graph else record.name


def _lost_step(old: PassRecord) -> Change:
    fired = old.verdict != Verdict.UNCHANGED
    detail = "\n".join(f"- {line}" for line in _rewrite_lines(old))
    return Change(f"{_title(old)} is in the baseline but did not run", fired, detail)


def _pass_change(old: PassRecord | None, new: PassRecord, step: Step) -> Change | None:
    if old is None:
        return Change(f"{_title(new)} is new", worse=False)
    if old == (new if old.cost else replace(new, cost=None)):
        return None
    judged = list(_judge(old, new))
    if worse := [text for text, is_worse in judged if is_worse]:
        return Change(f"{_title(new)} {'; '.join(worse)}", True, _explanation(old, new, step))
    if judged:
        return Change(f"improved: {_title(new)} {'; '.join(t for t, _ in judged)}", worse=False)
    return Change(f"{_title(new)} leaves another graph, and is no worse", worse=False)


def _judge(old: PassRecord, new: PassRecord) -> Iterator[tuple[str, bool]]:
    """Each difference that matters, and whether it is for the worse."""
    if Verdict.CRASHED in (old.verdict, new.verdict):  # its counts mean nothing
        if old.verdict != new.verdict:
            yield f"was {old.verdict} and is {new.verdict}", not new.verdict.clean
        return
    if new.verdict == Verdict.UNCHANGED != old.verdict:
        yield "no longer fires", True
    elif old.verdict == Verdict.UNCHANGED != new.verdict:
        yield f"now fires, and is {new.verdict}", not new.verdict.clean
    else:
        if old.verdict != new.verdict:
            dropped = new.verdict.rank < old.verdict.rank
            yield f"{'drops' if dropped else 'rises'} from {old.verdict} to {new.verdict}", dropped
        elif old.equal_over_reals != new.equal_over_reals:
            lost = old.equal_over_reals
            yield f"is {'no longer' if lost else 'now'} proved equal over the reals", lost
        yield from _judge_firing(old, new)
    if new.copies != old.copies:
        more = new.copies > old.copies
        yield f"leaves {'more' if more else 'fewer'} copies ({old.copies} -> {new.copies})", more
    yield from _judge_cost(old.cost, new.cost)


def _judge_cost(old: Cost | None, new: Cost | None) -> Iterator[tuple[str, bool]]:
    if old and not new:
        yield "leaves a graph whose cost can no longer be worked out", True
    for name, was in old.figures().items() if old else ():
        if new and (now := new.figures()[name]) != was:
            verb = "raises" if now > was else "lowers"
            yield f"{verb} {name} ({byte_change(was, now)})", now > was


def _judge_firing(old: PassRecord, new: PassRecord) -> Iterator[tuple[str, bool]]:
    counts = f"({old.rewritten} -> {new.rewritten} nodes rewritten)"
    # Firing more on one pattern must not hide that another is now left in the graph.
    left = [
        op
        for op, change in old.delta.items()
        if change < 0 and new.delta.get(op, 0) > change and new.ops.get(op, 0) > old.ops.get(op, 0)
    ]
    if new.rewritten < old.rewritten:
        yield f"fires less {counts}", True
    elif left:
        yield f"fires less (it now leaves {', '.join(left[:SHOWN_OPS])})", True
    elif new.rewritten > old.rewritten:
        yield f"fires more {counts}", False


def _rewrite_lines(record: PassRecord) -> list[str]:
    return [f"{count} x ({rewrite})" for rewrite, count in sorted(record.rewrites.items())]


def _explanation(old: PassRecord, new: PassRecord, step: Step) -> str:
    def op_lines(record: PassRecord) -> list[str]:
        return [f"{op}: {count}" for op, count in sorted(record.ops.items())]

    lines = []
    for title, describe in (("its rewrites", _rewrite_lines), ("the ops it leaves", op_lines)):
        before, after = describe(old), describe(new)
        if before != after:
            lines.append(f"@@ {title}, in the baseline (-) and now (+)")
            lines += [f"- {line}" for line in before if line not in after]
            lines += [f"+ {line}" for line in after if line not in before]
    if step.diff:
        lines += ["What the pass does now:", *hunk_lines(step.diff, whole=False)]
    return "\n".join(lines)

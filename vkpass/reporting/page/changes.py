"""Each hunk as two drawings and a code diff, within limits that keep the page quick."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher

from vkpass.reporting.page.layout import Drawing, draw
from vkpass.reporting.summary import one_line, shorten
from vkpass.results import Hunk, NodeView, Step

DRAWN_NODES = 40
"""The most nodes that are drawn on one side of a hunk."""
LEADING_NODES = 4
"""The nodes drawn above the one that a finding names. Few, so that it needs no scrolling."""
DRAWN_HUNKS = 12
"""The most hunks that are drawn for one step."""
LISTED_HUNKS = 200
PAGE_NODES = 10_000
PAGE_LINES = 100_000
LINE_LENGTH = 600

_TOKEN = re.compile(r"\d[\d.]*(?:e[+-]?\d+)?|\w+|.")

Line = list[tuple[str, bool]]
"""The parts of a line of code, and whether each differs from the other side."""


@dataclass
class Side:
    total: int
    shown: range
    """The nodes in `lines` and `drawing`."""
    lines: list[Line]
    drawing: Drawing | None
    code: str | None
    """All the nodes, for a side that is too long for `lines`."""


@dataclass
class Change:
    hunk: Hunk
    before: Side
    after: Side

    @property
    def source(self) -> str | None:
        return next((n.source for n in (*self.hunk.before, *self.hunk.after) if n.source), None)


@dataclass
class _Room:
    """How many more nodes and lines the page may show."""

    nodes: int = PAGE_NODES
    lines: int = PAGE_LINES


def present(steps: Iterable[Step]) -> Callable[[Step], list[Change]]:
    """Return a function from a step to its changes. If space is short, the worst steps get it."""
    room = _Room()
    shown = {id(step): _changes(step, room) for step in sorted(steps, key=lambda s: s.verdict.rank)}
    return lambda step: shown[id(step)]


def _changes(step: Step, room: _Room) -> list[Change]:
    blamed = {finding.node for finding in step.findings if finding.node}
    hunks = sorted(
        step.diff.hunks if step.diff else [],
        key=lambda hunk: blamed.isdisjoint(node.name for node in hunk.after),
    )
    changes = []
    for position, hunk in enumerate(hunks[:LISTED_HUNKS]):
        if room.lines <= 0:
            break
        drawn = position < DRAWN_HUNKS and room.nodes > 0
        focus = next((at for at, node in enumerate(hunk.after) if node.name in blamed), 0)
        centre = focus / max(len(hunk.after), 1)
        change = Change(
            hunk,
            _side(hunk.before, centre, set(), drawn, room),
            _side(hunk.after, centre, blamed, drawn, room),
        )
        if drawn:
            _mark_edits(change)
        changes.append(change)
    return changes


def _side(nodes: list[NodeView], centre: float, blamed: set[str], drawn: bool, room: _Room) -> Side:
    """A long side shows the nodes around `centre`, which is a fraction of its length."""
    start = max(min(round(centre * len(nodes)) - LEADING_NODES, len(nodes) - DRAWN_NODES), 0)
    visible = nodes[start : start + DRAWN_NODES]
    whole = len(visible) < len(nodes) <= room.lines
    room.lines -= len(nodes) if whole else len(visible)
    room.nodes -= len(visible) if drawn else 0
    return Side(
        total=len(nodes),
        shown=range(start, start + len(visible)),
        lines=[[(_code(node), False)] for node in visible],
        drawing=draw(visible, blamed) if drawn and visible else None,
        code="\n".join(map(_code, nodes)) if whole else None,
    )


def _code(node: NodeView) -> str:
    return one_line(shorten(node.text, LINE_LENGTH))


def _mark_edits(change: Change) -> None:
    """Where an op is on both sides, mark the words that differ, such as a changed constant."""
    before, after = change.before, change.after
    old = [change.hunk.before[at] for at in before.shown]
    new = [change.hunk.after[at] for at in after.shown]
    for i, node in enumerate(old):
        same_op = [j for j, other in enumerate(new) if other.op == node.op]
        if len(same_op) > 1 or sum(other.op == node.op for other in old) > 1:
            same_op = [j for j in same_op if new[j].name == node.name]
        for j in same_op:
            before.lines[i], after.lines[j] = _word_diff(_code(node), _code(new[j]))


def _word_diff(old: str, new: str) -> tuple[Line, Line]:
    a, b = _TOKEN.findall(old), _TOKEN.findall(new)
    edits = SequenceMatcher(None, a, b).get_opcodes()
    return (
        [("".join(a[i:j]), tag != "equal") for tag, i, j, _, _ in edits if i < j],
        [("".join(b[i:j]), tag != "equal") for tag, _, _, i, j in edits if i < j],
    )

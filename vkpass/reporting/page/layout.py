"""A top-to-bottom drawing of a few dozen nodes: rank them, order each rank, then space it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean

from vkpass.reporting.summary import one_line
from vkpass.results import NodeView

CHARACTER = 6.7
"""The width of a character in the monospace font of page.css."""
LABEL_LENGTH, INPUT_LENGTH = 42, 18
BOX_HEIGHT, INPUT_HEIGHT, ROW_HEIGHT = 38, 22, 66
GAP, MARGIN = 14, 8
SHOWN_INPUTS = 8
SWEEPS = 3


@dataclass(eq=False)
class Box:
    """A node, a value from outside the drawing, or (with no kind) a bend in a long edge."""

    kind: str = ""
    label: str = ""
    caption: str = ""
    tooltip: str = ""
    rank: int = 0
    x: float = 0
    """The position of the box's centre."""
    above: list["Box"] = field(default_factory=list, repr=False)
    below: list["Box"] = field(default_factory=list, repr=False)
    width: int = 0
    height: int = BOX_HEIGHT
    top: int = 0

    def __post_init__(self) -> None:
        self.label = _clipped(self.label, INPUT_LENGTH if self.kind == "input" else LABEL_LENGTH)
        self.caption = _clipped(self.caption, LABEL_LENGTH)
        if self.kind:
            self.width = round(max(len(self.label), len(self.caption)) * CHARACTER) + 20


@dataclass
class Drawing:
    width: int
    height: int
    boxes: list[Box]
    edges: str
    arrowheads: str


def draw(nodes: Sequence[NodeView], blamed: Collection[str] = ()) -> Drawing:
    """Lay out `nodes`, which are in graph order. There must be at least one."""
    rows = _rows(_boxes(nodes, blamed))
    for _ in range(SWEEPS):
        for row in reversed(rows):
            _settle(row, [box.below for box in row])
        for row in rows:
            _settle(row, [box.above or box.below for box in row])
    if len(rows) > 1:
        _settle(rows[0], [box.below for box in rows[0]])
    boxes = [box for row in rows for box in row]
    left = min(box.x - box.width / 2 for box in boxes) - MARGIN
    for box in boxes:
        box.x = round(box.x - left)
        box.top = MARGIN + box.rank * ROW_HEIGHT + BOX_HEIGHT - box.height
    edges, arrowheads = _wires(boxes)
    return Drawing(
        width=round(max(box.x + box.width / 2 for box in boxes)) + MARGIN,
        height=max(box.top + box.height for box in boxes) + MARGIN,
        boxes=[box for box in boxes if box.kind],
        edges=edges,
        arrowheads=arrowheads,
    )


def _boxes(nodes: Sequence[NodeView], blamed: Collection[str]) -> list[Box]:
    """A ranked box for each node and outside input, in topological order."""
    named: dict[str, Box] = {}
    boxes: list[Box] = []
    used = {name for node in nodes for name in node.inputs}
    last_write = -1

    def outside(label: str, tooltip: str) -> Box:
        boxes.append(Box("input", label, tooltip=tooltip, rank=-1, height=INPUT_HEIGHT))
        return boxes[-1]

    for node in nodes:
        new = [name for name in dict.fromkeys(node.inputs) if name not in named]
        shown = new if len(new) <= SHOWN_INPUTS else new[: SHOWN_INPUTS - 1]
        named |= {name: outside(name, name) for name in shown}
        above = [named[name] for name in dict.fromkeys(node.inputs) if name in named]
        if len(shown) < len(new):
            above.append(outside(f"{len(new) - len(shown):,} more", "inputs that are not drawn"))
        named[node.name] = Box(
            "blamed" if node.name in blamed else "node",
            *_labels(node),
            "\n".join(filter(None, [node.text[:400], node.value[:200], node.source])),
            rank=max([last_write, *(box.rank for box in above)]) + 1,
            above=above,
        )
        boxes.append(named[node.name])
        if not node.value and node.name not in used:  # it works in place, so its order matters
            last_write = boxes[-1].rank
    return boxes


def _rows(boxes: list[Box]) -> list[list[Box]]:
    """The boxes of each rank, with bends added so that every edge joins neighbouring ranks."""
    users: dict[Box, list[Box]] = {box: [] for box in boxes}
    for box in boxes:
        for source in box.above:
            users[source].append(box)
        box.above = []
    for box in reversed(boxes):  # a box sits just above its first user
        if users[box]:
            box.rank = min(user.rank for user in users[box]) - 1
    first = min(box.rank for box in boxes)
    for box in boxes:
        box.rank -= first
    rows: list[list[Box]] = [[] for _ in range(max(box.rank for box in boxes) + 1)]
    for box in boxes:
        rows[box.rank].append(box)
        tail = box  # the edges of one value share their bends
        for user in sorted(users[box], key=lambda user: user.rank):
            while tail.rank + 1 < user.rank:
                bend = Box(rank=tail.rank + 1)
                rows[bend.rank].append(bend)
                _link(tail, bend)
                tail = bend
            _link(tail, user)
    return rows


def _link(source: Box, user: Box) -> None:
    source.below.append(user)
    user.above.append(source)


def _settle(row: list[Box], neighbours: list[list[Box]]) -> None:
    """Move each box as near to the middle of its neighbours as the others in the row allow."""
    wanted = {
        box: fmean(other.x for other in others) if others else box.x
        for box, others in zip(row, neighbours, strict=True)
    }
    row.sort(key=wanted.__getitem__)
    offsets = list(accumulate(((a.width + b.width) / 2 + GAP for a, b in pairwise(row)), initial=0))
    # Boxes that would overlap move as one block, to the mean of their wanted positions.
    blocks: list[list[float]] = []
    for box, offset in zip(row, offsets, strict=True):
        blocks.append([wanted[box] - offset])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    shifts = [shift for block in blocks for shift in [fmean(block)] * len(block)]
    for box, offset, shift in zip(row, offsets, shifts, strict=True):
        box.x = offset + shift


def _wires(boxes: list[Box]) -> tuple[str, str]:
    """SVG path data for all the edges, and for their arrowheads."""
    edges, arrowheads = [], []
    for box in boxes:
        sources = sorted(box.above, key=lambda source: source.x)
        pitch = min(box.width / (len(sources) + 1), 28)
        for slot, source in enumerate(sources):
            x = round(box.x + (slot - (len(sources) - 1) / 2) * pitch)
            start, end = source.top + source.height, box.top - (5 if box.kind else 0)
            middle = (start + end) // 2
            edges.append(f"M{source.x} {start}C{source.x} {middle} {x} {middle} {x} {end}")
            if box.kind:
                arrowheads.append(f"M{x - 3} {end - 1}h6l-3 6z")
            else:
                edges.append(f"v{box.height}")
    return "".join(edges), "".join(arrowheads)


def _labels(node: NodeView) -> tuple[str, str]:
    """A box's label and caption. A wrapper, such as auto_functionalized, shows its inner op."""
    _, bracket, inner = node.op.partition("(")
    caption = f"{node.name}: {node.value}" if node.value else node.name
    label = f"({inner}" if bracket else node.op
    return label, caption if len(caption) <= LABEL_LENGTH else node.name


def _clipped(text: str, length: int) -> str:
    """Drop the start of a long name, because such names differ at their ends."""
    text = one_line(text)
    return text if len(text) <= length else f"…{text[1 - length :]}"

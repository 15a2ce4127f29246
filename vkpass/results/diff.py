"""The difference between two graphs, as data."""

from dataclasses import dataclass, field

from vkpass.results.text import diff_lines


@dataclass
class NodeView:
    """One node, with enough to print or draw it."""

    name: str
    op: str
    text: str
    """One line of code: "add = aten.add.Tensor(x, y)"."""
    inputs: list[str] = field(default_factory=list)
    value: str = ""
    """Dtype and shape, such as "bf16[8, 64]"."""
    source: str | None = None


@dataclass
class Hunk:
    """One connected change. Changes that repeat across layers share a hunk."""

    before: list[NodeView]
    after: list[NodeView]
    repeats: int = 1
    places: list[str] = field(default_factory=list)
    """The module path or node name of each repeat."""


@dataclass
class Diff:
    """Node counts by op, and the structural difference. It is falsy if there are no hunks."""

    before: dict[str, int]
    after: dict[str, int]
    hunks: list[Hunk] = field(default_factory=list)
    copies_before: int = 0
    copies_after: int = 0

    def __bool__(self) -> bool:
        return bool(self.hunks)

    @property
    def delta(self) -> dict[str, int]:
        """For each op whose count changed, the count after minus the count before."""
        ops = sorted(self.before.keys() | self.after.keys())
        changes = {op: self.after.get(op, 0) - self.before.get(op, 0) for op in ops}
        return {op: change for op, change in changes.items() if change}

    def __str__(self) -> str:
        return "\n".join(diff_lines(self))

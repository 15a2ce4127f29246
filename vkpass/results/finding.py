"""A finding says what went wrong, at which node, and on which input."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from vkpass.results.kinds import Kind
from vkpass.results.labels import Label, Place
from vkpass.results.serial import LIVE
from vkpass.results.text import finding_lines
from vkpass.results.verdict import Verdict


@dataclass
class Counterexample:
    """One concrete run that shows a difference."""

    trial: str
    """How the inputs were made, such as "given inputs" or "scale 0.001"."""
    seed: int = 0
    described: list[str] = field(default_factory=list)
    """One line for each input: name, dtype, shape and, if few, the values."""
    where: str | None = None
    """The tensor that differs, such as "output[0]"."""
    index: list[int] | None = None
    expected: str | None = None
    actual: str | None = None
    error_map: list[list[float]] | None = None
    """The error of that tensor, pooled to at most 32 x 64 cells. 0 is none, and 1 the worst."""
    program: str | None = None
    """The source of the failing program, if it is a variant of the user's."""
    reproducer: str | None = None
    """The path of a pytest file that reproduces the finding."""
    inputs: tuple[Any, ...] = field(default=(), repr=False, compare=False, metadata=LIVE)
    """The values themselves, in the order of the graph's placeholders or the call's tensors."""
    names: tuple[str, ...] = field(default=(), repr=False, compare=False, metadata=LIVE)
    """The name of each of `inputs`."""
    trial_kind: str | None = field(default=None, repr=False, compare=False, metadata=LIVE)
    """The kind of inputs that `trial` describes."""
    label: Label | None = field(default=None, repr=False, compare=False, metadata=LIVE)
    """`where` as a value."""
    in_float64: bool = field(default=False, repr=False, compare=False, metadata=LIVE)
    """The difference was measured between two float64 runs."""

    def point_at(self, label: Label | None) -> None:
        self.label, self.where = label, None if label is None else str(label)


@dataclass
class Finding:
    kind: Kind
    message: str
    verdict: Verdict | None = Verdict.REFUTED
    """The verdict that it gives its step or report. None for a warning or a waived finding."""
    node: str | None = None
    source: str | None = None
    """The user's line, as "file.py:12: code"."""
    reproduce: str | None = None
    counterexample: Counterexample | None = None
    detail: str | None = None
    """Longer text, such as a traceback."""
    waived: str | None = None
    """The reason that the user gave for waiving it."""
    place: Place | None = field(default=None, repr=False, compare=False, metadata=LIVE)
    """`node` as a value, if `point_at` set it."""
    identity: Hashable = field(default=None, repr=False, compare=False, metadata=LIVE)
    """Equal for findings of the same fault. The default is the kind and message at creation, so
    it stays the same when a caller adds context."""

    def __post_init__(self) -> None:
        if self.identity is None:
            self.identity = (self.kind, self.message)

    @property
    def label(self) -> Label | None:
        """The value that differs, if the finding is about one."""
        return self.counterexample.label if self.counterexample else None

    @property
    def node_name(self) -> str | None:
        return self.place.node if self.place else self.node

    def point_at(self, place: Place) -> None:
        self.place, self.node = place, str(place)

    def __str__(self) -> str:
        return "\n".join(finding_lines(self))


def not_checked(reason: str) -> Finding:
    """The finding that makes a verdict `unknown`, and says why."""
    return Finding(Kind.NOT_CHECKED, reason, Verdict.UNKNOWN)


def new_findings(findings: Iterable[Finding], known: Iterable[Finding]) -> list[Finding]:
    """The findings that repeat neither a known one nor each other."""
    seen = {finding.identity for finding in known}
    new: dict[Hashable, Finding] = {}
    for finding in findings:
        if finding.identity not in seen:
            new.setdefault(finding.identity, finding)
    return list(new.values())


def of_new_kinds(findings: Iterable[Finding], known: Iterable[Finding]) -> list[Finding]:
    """The findings whose kind and verdict no known finding has. One example of each is enough."""
    seen = {(finding.kind, finding.verdict) for finding in known}
    return [finding for finding in findings if (finding.kind, finding.verdict) not in seen]

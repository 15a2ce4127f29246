"""A report: steps, findings, and the rule that says whether it is ok."""

import json
import platform
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any

from vkpass.results.cost import Cost
from vkpass.results.diff import Diff
from vkpass.results.errors import UsageError, VerificationError
from vkpass.results.finding import Finding
from vkpass.results.kinds import Kind
from vkpass.results.notebook import report_html
from vkpass.results.serial import LIVE, check_format, from_plain, to_plain
from vkpass.results.text import report_lines
from vkpass.results.verdict import Verdict, worst

REPORT_FORMAT = "vkpass-report"
REPORT_VERSION = 1


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("vkpass", "torch", "triton"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


@dataclass
class Step:
    """One pass on one graph, or one kernel check."""

    name: str
    verdict: Verdict
    findings: list[Finding] = field(default_factory=list)
    graph: str | None = None
    diff: Diff | None = None
    runs: list[str] = field(default_factory=list)
    """The concrete runs behind `tested`."""
    assumptions: list[str] = field(default_factory=list)
    """What the proof assumes."""
    notes: list[str] = field(default_factory=list)
    device: str | None = None
    """The device of the runs."""
    equal_over_reals: bool = False
    """True for a `tested` step that is proved to keep the same function of real numbers."""
    obstacle: Finding | None = field(default=None, repr=False, compare=False, metadata=LIVE)
    """What stood in the way of such a proof, if one was tried."""
    error: float | None = None
    """Under `max_error`, the largest relative error that a result reached."""
    error_by_layer: dict[str, float] = field(default_factory=dict)
    """The layers that add most of `error`, each with its share."""
    cost_before: Cost | None = None
    cost_after: Cost | None = None
    before: Any = field(default=None, repr=False, compare=False, metadata=LIVE)
    after: Any = field(default=None, repr=False, compare=False, metadata=LIVE)

    def add(self, *findings: Finding) -> None:
        """Record findings. Each makes the verdict at least as bad as its own."""
        self.findings.extend(findings)
        self.verdict = worst([self.verdict, *(f.verdict for f in findings if f.verdict)])
        self.equal_over_reals &= self.verdict == Verdict.TESTED


@dataclass
class Expectation:
    """The result of one member of `expect=`."""

    text: str
    met: bool
    found: str


@dataclass(repr=False)
class Report:
    check: str
    """The call that made it, such as "verify"."""
    name: str = ""
    """The model, function or case."""
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """The findings that belong to no single step."""
    expectations: list[Expectation] = field(default_factory=list)
    must_fire: list[str] = field(default_factory=list)
    """The passes that have to change some graph for the report to be ok."""
    declarations: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    figures: dict[str, int] = field(default_factory=dict)
    """Counts to show, such as the programs that a search tried."""
    notes: list[str] = field(default_factory=list)
    skipped: str | None = None
    """Why nothing ran. A skipped report is `unknown`."""
    known_failure: str | None = None
    """Why a suite accepts this report although it fails."""
    seed: int = 0
    versions: dict[str, str] = field(default_factory=lambda: dict(_versions()))

    @property
    def verdict(self) -> Verdict:
        verdicts = [step.verdict for step in self.steps]
        verdicts += [finding.verdict for finding in self.findings if finding.verdict]
        return worst([*verdicts, Verdict.UNKNOWN] if self.skipped else verdicts)

    @property
    def all_findings(self) -> list[Finding]:
        """The findings of the steps, and then the report's own."""
        return [*(finding for step in self.steps for finding in step.findings), *self.findings]

    @property
    def never_fired(self) -> list[str]:
        fired = {step.name for step in self.steps if step.verdict != Verdict.UNCHANGED}
        fired |= {name.partition(": ")[0] for name in fired}  # "manager: member"
        return [name for name in self.must_fire if name not in fired]

    @property
    def exit_code(self) -> int:
        """0 when ok, 1 when something is wrong, 5 when something was not verified."""
        if any(finding.kind == Kind.REGRESSION for finding in self.findings):
            return 1
        if self.known_failure:
            return 0
        unmet = any(not expectation.met for expectation in self.expectations)
        if unmet or self.verdict in (Verdict.REFUTED, Verdict.CRASHED):
            return 1
        return 5 if self.verdict == Verdict.UNKNOWN or self.never_fired else 0

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def assert_ok(self) -> None:
        __tracebackhide__ = True  # pytest then points at the user's line
        if not self.ok:
            raise VerificationError(str(self), self)

    def to_dict(self) -> dict[str, Any]:
        header = {"format": REPORT_FORMAT, "version": REPORT_VERSION}
        return {**header, "verdict": self.verdict.value, "ok": self.ok, **to_plain(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False)

    @classmethod
    def from_dict(cls, data: Any) -> "Report":
        """Read what `to_dict` wrote. Graphs and tensors are not stored."""
        check_format(data, REPORT_FORMAT, REPORT_VERSION)
        return from_plain(cls, data, "report")

    @classmethod
    def from_json(cls, text: str) -> "Report":
        try:
            return cls.from_dict(json.loads(text))
        except json.JSONDecodeError as error:
            raise UsageError(f"not a JSON report: {error}") from None

    def __str__(self) -> str:
        return "\n".join(report_lines(self))

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return report_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What IPython shows in a terminal."""
        printer.text(str(self))

    def __repr__(self) -> str:
        return f"<Report {self.check} {self.name}: {self.verdict}, {len(self.steps)} steps>"

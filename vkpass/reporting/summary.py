"""The statuses, totals and one-line summaries that all the report formats share."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from vkpass.results import Finding, Kind, Report, Step, Verdict
from vkpass.results.verdict import Word

# Control characters, lone surrogates and non-characters are illegal in XML or act on a
# terminal. Direction overrides would reorder the text around them.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class Status(Word):
    """What a report means for CI, worst first. A clean verdict alone does not make it ok."""

    FAILED = "failed"
    NOT_VERIFIED = "not verified"
    SKIPPED = "skipped"
    KNOWN_FAILURE = "known failure"
    OK = "ok"


def as_list(reports: Report | Sequence[Report]) -> list[Report]:
    return [reports] if isinstance(reports, Report) else list(reports)


def status(report: Report) -> Status:
    code = report.exit_code
    if code == 0:
        return Status.KNOWN_FAILURE if report.known_failure else Status.OK
    if code == 1:
        return Status.FAILED
    return Status.SKIPPED if report.skipped else Status.NOT_VERIFIED


def overall(reports: Iterable[Report]) -> Status:
    """Failed, not verified or ok. A suite that skipped a case, or has none, is not verified."""
    lowest = min(map(status, reports), key=list(Status).index, default=Status.SKIPPED)
    counts_as = {Status.SKIPPED: Status.NOT_VERIFIED, Status.KNOWN_FAILURE: Status.OK}
    return counts_as.get(lowest, lowest)


def worst_first(reports: Iterable[Report]) -> list[Report]:
    return sorted(reports, key=lambda report: list(Status).index(status(report)))


def tally(reports: Sequence[Report]) -> str:
    """Count the reports by status, as in "12 cases: 1 failed, 11 ok"."""
    counts = Counter(map(status, reports))
    parts = ", ".join(f"{counts[each]} {each}" for each in Status if counts[each])
    return f"{plural(len(reports), 'case')}: {parts or 'nothing was checked'}"


def step_tally(steps: Iterable[Step]) -> str:
    """Count the steps by verdict, as in "1 tested, 2 proved"."""
    counts = Counter(step.verdict for step in steps)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])


def all_findings(report: Report) -> list[Finding]:
    return [*report.findings, *(finding for step in report.steps for finding in step.findings)]


def title(report: Report) -> str:
    return report.name or report.check


def settings(report: Report) -> list[str]:
    return [*(f"{key}={value}" for key, value in report.options.items()), f"seed={report.seed}"]


def reason(report: Report) -> str:
    """The main cause of a report's status, in one line. Empty when there is nothing wrong."""
    if report.ok:
        return one_line(report.known_failure or "")
    # A regression comes first, since it fails even a report whose verdict was accepted.
    causes = [_headline(finding) for finding in report.findings if finding.kind == Kind.REGRESSION]
    causes += [text for _, text in sorted(_causes(report), key=lambda cause: cause[0].rank)]
    return one_line(causes[0]) if causes else ""


def _causes(report: Report) -> Iterator[tuple[Verdict, str]]:
    if report.skipped:
        yield Verdict.UNKNOWN, report.skipped
    for step in report.steps:
        if not step.verdict.clean:
            decisive = (_headline(f) for f in step.findings if f.verdict == step.verdict)
            why = next(decisive, step.notes[0] if step.notes else step.verdict)
            yield step.verdict, f"{step.name}: {why}"
    for finding in report.findings:
        if finding.verdict and not finding.verdict.clean:
            yield finding.verdict, _headline(finding)
    for expectation in report.expectations:
        if not expectation.met:  # fails a report just as a crash does
            yield Verdict.CRASHED, f"expected {expectation.text}; found {expectation.found}"
    for name in report.never_fired:
        yield Verdict.UNKNOWN, f"{name} never fired"


def _headline(finding: Finding) -> str:
    return f"[{finding.kind}] {finding.message}"


def standing(finding: Finding) -> str:
    """The verdict that a finding gives, or why it gives none."""
    if finding.waived is not None:
        return "waived"
    return str(finding.verdict or ("failed" if finding.kind == Kind.REGRESSION else "warning"))


def evidence(finding: Finding) -> list[tuple[str, str]]:
    """The one-line facts of a finding, each with its label."""
    facts = {"waived": finding.waived, "node": finding.node, "source": finding.source}
    if example := finding.counterexample:
        facts["at"] = f"{example.where or ''}{example.index or ''}"
        facts["expected"], facts["actual"] = example.expected, example.actual
        facts["input"] = example.trial
        facts["test file"] = example.reproducer
    facts["reproduce"] = finding.reproduce
    return [(label, text) for label, text in facts.items() if text]


def is_idle(step: Step) -> bool:
    """True for a pass that changed nothing and has no finding or note."""
    return step.verdict == Verdict.UNCHANGED and not step.findings and not step.notes


def idle_steps(report: Report) -> list[Step]:
    return list(filter(is_idle, report.steps))


def op_totals(step: Step) -> str:
    """The op counts before and after, as in "12 → 9". Empty for a step that has no graphs."""
    if step.diff is None:
        return ""
    return f"{sum(step.diff.before.values()):,} → {sum(step.diff.after.values()):,}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    r"""`text` with each character that cannot be shown spelt as an escape, such as \x1b."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"

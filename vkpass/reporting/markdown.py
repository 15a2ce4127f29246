"""GitHub-flavoured Markdown, for a step summary or a pull request."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from vkpass.reporting import summary
from vkpass.reporting.summary import Status, shorten, status
from vkpass.results import Finding, Kind, Report, Step
from vkpass.results.text import SHOWN_INPUTS, hunk_lines, measures

MARKDOWN_VERSION = 1
SHOWN_DETAIL = 4000
SHOWN_REASON = 200

_MARKS = {
    Status.FAILED: "❌",
    Status.NOT_VERIFIED: "⚠️",
    Status.SKIPPED: "⏭️",
    Status.KNOWN_FAILURE: "📌",
    Status.OK: "✅",
}
_CUT_SHORT = "\n\n*Cut short to fit. The HTML and JSON reports hold the rest.*"
# An underscore inside a word is no emphasis. A colon could start a link or an emoji.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[\w+-]+:)|(?<=www)\.")


def render_markdown(reports: Report | Sequence[Report], limit: int | None = None) -> str:
    """With a `limit` in bytes, the text ends early, between two blocks or table rows."""
    blocks = _report(reports, "##") if isinstance(reports, Report) else _suite(reports)
    parts = [f"<!-- vkpass-markdown {MARKDOWN_VERSION} -->", *blocks]
    text = "".join(parts)
    if limit is None or len(text.encode()) <= limit:
        return text
    room = limit - len(_CUT_SHORT)
    kept = []
    for part in parts:
        room -= len(part.encode())
        if room < 0:
            break
        kept.append(part)
    return "".join(kept) + _CUT_SHORT if kept else ""


def _suite(reports: Sequence[Report]) -> Iterator[str]:
    yield _block(f"## {_MARKS[summary.overall(reports)]} vkpass, {summary.tally(reports)}")
    reports = summary.worst_first(reports)
    rows = [
        (
            f"{_MARKS[status(report)]} {status(report)}",
            _text(summary.title(report)),
            report.verdict.value,
            _text(shorten(summary.reason(report), SHOWN_REASON))
            or summary.step_tally(report.steps),
        )
        for report in reports
    ]
    yield from _table(("Result", "Case", "Verdict", "Details"), rows)
    for report in reports:
        if _has_more_than_a_row(report):
            yield from _report(report, "###")


def _has_more_than_a_row(report: Report) -> bool:
    failing = status(report) in (Status.FAILED, Status.NOT_VERIFIED)
    return failing or bool(summary.all_findings(report) or report.notes or report.declarations)


def _report(report: Report, heading: str) -> Iterator[str]:
    result = status(report)
    name = _text(f"{report.check} {report.name}".strip())
    yield _block(f"{heading} {_MARKS[result]} {name}: {result} ({report.verdict})")
    yield _block(f"Run with {_text(', '.join(summary.settings(report)))}.")
    idle = summary.idle_steps(report)
    hide_idle = len(idle) > 8
    steps = [step for step in report.steps if not (hide_idle and summary.is_idle(step))]
    rows = [
        (_text(step.name), _text(step.graph or ""), _verdict(step), summary.op_totals(step))
        for step in steps
    ]
    if hide_idle:
        rows.append((f"{len(idle)} more steps", "", "unchanged", ""))
    yield from _table(("Step", "Graph", "Verdict", "Ops"), rows)
    yield from _bullets(_remarks(report))
    for finding in report.findings:
        yield from _finding(finding, "")
    for step in steps:
        yield from _step(step)


def _verdict(step: Step) -> str:
    if step.equal_over_reals:
        return f"{step.verdict}, equal over the reals"
    return step.verdict.value if step.verdict.clean else f"**{step.verdict}**"


def _remarks(report: Report) -> Iterator[str]:
    if report.skipped:
        yield f"**Skipped:** {_text(report.skipped)}"
    if report.known_failure:
        yield f"**Known failure:** {_text(report.known_failure)}"
    for name in report.never_fired:
        yield f"**Not verified:** {_text(name)} never fired"
    for expectation in report.expectations:
        label = "Met" if expectation.met else "**Unmet**"
        yield f"{label} expectation: {_text(expectation.text)}; found {_text(expectation.found)}"
    if report.figures:
        yield "Counts: " + _text(", ".join(f"{k} {v:,}" for k, v in report.figures.items()))
    yield from (f"Declared: {_text(declaration)}" for declaration in report.declarations)
    yield from (f"Note: {_text(note)}" for note in report.notes)
    for step in report.steps:
        for label, text in measures(step):
            yield f"{label.capitalize()} of {_text(step.name)}: {_text(text)}"
        yield from (f"Note on {_text(step.name)}: {_text(note)}" for note in step.notes)


def _step(step: Step) -> Iterator[str]:
    where = f" in {step.name}" + (f" on {step.graph}" if step.graph else "")
    for finding in step.findings:
        yield from _finding(finding, where)
    if step.diff and not step.verdict.clean:
        yield _block(f"The change{_text(where)}:")
        yield _fenced("\n".join(hunk_lines(step.diff, whole=False)), "diff")


def _finding(finding: Finding, where: str) -> Iterator[str]:
    label = summary.standing(finding).capitalize()
    yield _block(f"**{label}**{_text(where)} (`{finding.kind}`): {_text(finding.message)}")
    facts = [f"{name}: <code>{_text(text)}</code>" for name, text in summary.evidence(finding)]
    example = finding.counterexample
    if example and example.described:
        facts.append(f"values: <code>{_text('; '.join(example.described[:SHOWN_INPUTS]))}</code>")
    yield from _bullets(facts)
    if example and example.program:
        yield _fenced(shorten(example.program, SHOWN_DETAIL), "python")
    if detail := finding.detail:
        if finding.kind == Kind.REGRESSION:
            yield _fenced(shorten(detail, SHOWN_DETAIL), "diff")
        else:  # a traceback ends with its cause
            yield _fenced("…" * (len(detail) > SHOWN_DETAIL) + detail[-SHOWN_DETAIL:], "")


def _text(text: str) -> str:
    """Escape a user's text for Markdown. The result is safe anywhere but at the start of a line."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", summary.one_line(text)), quote=False)


def _block(text: str) -> str:
    return f"\n\n{text}"


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return _block(f"{fence}{language}\n{summary.printable(code).rstrip()}\n{fence}")


def _bullets(items: Iterable[str]) -> Iterator[str]:
    for position, item in enumerate(items):
        yield f"\n- {item}" if position else _block(f"- {item}")


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield _block(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
        yield from (f"\n| {' | '.join(row)} |" for row in rows)

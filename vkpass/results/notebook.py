"""A report as a fragment of HTML. It has no script and no style sheet, as notebooks strip those."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

from vkpass.results.text import preface_lines, remark_lines, step_lines, title_line
from vkpass.results.verdict import Verdict

if TYPE_CHECKING:
    from vkpass.results.report import Report, Step

_RED, _AMBER, _GREEN = "#d1242f", "#b07d00", "#1f9143"  # legible on white and on black
_COLOURS = {
    Verdict.REFUTED: _RED,
    Verdict.CRASHED: _RED,
    Verdict.UNKNOWN: _AMBER,
    Verdict.TESTED: _GREEN,
    Verdict.PROVED: _GREEN,
    Verdict.UNCHANGED: "gray",
}
_MOST_IDLE = 8


def report_html(report: Report) -> str:
    """Each step folds out to its diff and its runs. A step with a finding starts open."""
    colour, result = {0: (_GREEN, "ok"), 1: (_RED, "failed")}.get(
        report.exit_code, (_AMBER, "not verified")
    )
    parts = [f'<p><b style="color:{colour}">{result}</b> {escape(title_line(report))}</p>']
    parts.append(_code(preface_lines(report)))
    idle = [s for s in report.steps if s.verdict == Verdict.UNCHANGED and not s.findings]
    hidden = {id(step) for step in idle if len(idle) > _MOST_IDLE and not step.notes}
    parts += [_step(step) for step in report.steps if id(step) not in hidden]
    if hidden:
        names = (step.name for step in idle if id(step) in hidden)
        parts.append(_folded(Verdict.UNCHANGED, f"{len(hidden)} more steps", names, opened=False))
    return f'<div style="text-align:left">{"".join(parts)}{_code(remark_lines(report))}</div>'


def _step(step: Step) -> str:
    title, *lines = step_lines(step, verbose=True)
    title = title.removeprefix(step.verdict).strip()
    return _folded(step.verdict, title, lines, opened=bool(step.findings or step.notes))


def _folded(verdict: Verdict, title: str, lines: Iterable[str], *, opened: bool) -> str:
    summary = f'<b style="color:{_COLOURS[verdict]}">{verdict}</b> {escape(title)}'
    return f"<details{' open' * opened}><summary>{summary}</summary>{_code(lines)}</details>"


def _code(lines: Iterable[str]) -> str:
    text = escape("\n".join(lines))
    return f'<pre style="white-space:pre-wrap">{text}</pre>' if text else ""

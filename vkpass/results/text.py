"""Reports as plain text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from vkpass.results.cost import byte_change
from vkpass.results.kinds import Kind
from vkpass.results.verdict import Verdict

if TYPE_CHECKING:
    from vkpass.results.diff import Diff
    from vkpass.results.finding import Counterexample, Finding
    from vkpass.results.report import Report, Step

SHOWN_INPUTS = 6
SHOWN_HUNKS = 3
SHOWN_NODES = 12


def report_lines(report: Report, *, verbose: bool = False) -> Iterator[str]:
    """The whole report. `verbose` adds every run, assumption and diff."""
    yield title_line(report)
    yield from _indent(_body(report, verbose))


def title_line(report: Report) -> str:
    options = [f"{key}={value}" for key, value in report.options.items()]
    title = " ".join(filter(None, [report.check, report.name]))
    return f"{title}: {report.verdict} ({', '.join([*options, f'seed={report.seed}'])})"


def _body(report: Report, verbose: bool) -> Iterator[str]:
    yield from preface_lines(report)
    # Most of the passes of a watched compile do nothing, and would bury the rest.
    idle = [s for s in report.steps if s.verdict == Verdict.UNCHANGED and not s.findings]
    hidden = {id(s) for s in idle if not verbose and len(idle) > 8 and not s.notes}
    for step in report.steps:
        if id(step) not in hidden:
            yield from step_lines(step, verbose=verbose)
    if hidden:
        yield f"{Verdict.UNCHANGED:10}{len(hidden)} more steps"
    yield from remark_lines(report, verbose=verbose)


def preface_lines(report: Report) -> Iterator[str]:
    if report.skipped:
        yield f"skipped: {report.skipped}"
    if report.known_failure:
        yield f"known failure: {report.known_failure}"


def remark_lines(report: Report, *, verbose: bool = False) -> Iterator[str]:
    """The findings and notes that belong to no single step."""
    for finding in report.findings:
        yield from finding_lines(finding)
    for expectation in report.expectations:
        if verbose or not expectation.met:
            state = "met" if expectation.met else "unmet"
            yield f"{state} expectation: {expectation.text}; found {expectation.found}"
    for name in report.never_fired:
        yield f"not verified: {name} never fired (allow_unchanged accepts that)"
    if report.figures:
        yield ", ".join(f"{name}: {figure}" for name, figure in report.figures.items())
    yield from (f"declared: {declaration}" for declaration in report.declarations)
    yield from (f"note: {note}" for note in report.notes)


def step_lines(step: Step, *, verbose: bool = False) -> Iterator[str]:
    where = f" on {step.graph}" if step.graph else ""
    facts = ["equal over the reals"] if step.equal_over_reals else []
    if step.diff is not None and step.verdict != Verdict.UNCHANGED:
        facts.append(f"{sum(step.diff.before.values())} -> {sum(step.diff.after.values())} ops")
    if step.runs and step.verdict.clean:
        facts.append(f"{len(step.runs)} run{'s' * (len(step.runs) > 1)}")
    if step.device:
        facts.append(step.device)
    yield f"{step.verdict:10}{step.name}{where}" + (f" ({', '.join(facts)})" if facts else "")
    for finding in step.findings:
        yield from _indent(finding_lines(finding))
    yield from _indent(f"{label}: {text}" for label, text in measures(step))
    yield from _indent(f"note: {note}" for note in step.notes)
    if verbose:
        yield from _indent(f"assumes: {assumption}" for assumption in step.assumptions)
        yield from _indent(f"ran: {run}" for run in step.runs)
    if step.diff and (verbose or not step.verdict.clean):
        yield from _indent(hunk_lines(step.diff, whole=verbose))


def measures(step: Step) -> Iterator[tuple[str, str]]:
    """What was measured about a step, whatever its verdict, each with its label."""
    if step.error is not None:
        layers = ", ".join(f"{layer} ({part:.0%})" for layer, part in step.error_by_layer.items())
        yield "error", f"{step.error:.3g}" + (f", added mostly by {layers}" if layers else "")
    if step.cost_before and step.cost_after and step.verdict != Verdict.UNCHANGED:
        old, new = step.cost_before.figures(), step.cost_after.figures()
        yield "cost", ", ".join(f"{name} {byte_change(old[name], new[name])}" for name in old)


def finding_lines(finding: Finding) -> Iterator[str]:
    label = "" if finding.verdict or finding.kind == Kind.REGRESSION else "warning: "
    if finding.waived is not None:
        label = f"waived ({finding.waived}): "
    yield f"{label}[{finding.kind}] {finding.message}"
    yield from _indent(_evidence(finding))


def _evidence(finding: Finding) -> Iterator[str]:
    if finding.node:
        yield f"node:      {finding.node}"
    if finding.source:
        yield f"source:    {finding.source}"
    if finding.counterexample:
        yield from _counterexample_lines(finding.counterexample)
    if finding.reproduce:
        yield f"reproduce: {finding.reproduce}"
    if finding.detail:
        yield from finding.detail.rstrip().splitlines()


def _counterexample_lines(example: Counterexample) -> Iterator[str]:
    if example.expected is not None:
        place = f"{example.where or ''}{example.index or ''}"
        yield f"at:        {place} is {example.actual}, expected {example.expected}"
    shown = example.described[:SHOWN_INPUTS]
    if len(example.described) > SHOWN_INPUTS:
        shown.append(f"{len(example.described) - SHOWN_INPUTS} more")
    yield f"input:     {example.trial}" + (f" ({'; '.join(shown)})" if shown else "")
    if example.program:
        yield from _indent(example.program.rstrip().splitlines())
    if example.reproducer:
        yield f"test file: {example.reproducer}"


def diff_lines(diff: Diff) -> Iterator[str]:
    if not diff and not diff.delta:
        yield "no structural difference"
    for op, change in diff.delta.items():
        yield f"{op}: {diff.before.get(op, 0)} -> {diff.after.get(op, 0)} ({change:+})"
    yield from hunk_lines(diff, whole=True)


def hunk_lines(diff: Diff, *, whole: bool) -> Iterator[str]:
    hunks = diff.hunks if whole else diff.hunks[:SHOWN_HUNKS]
    for hunk in hunks:
        repeats = f" and {hunk.repeats - 1} more" if hunk.repeats > 1 else ""
        yield f"@@ {hunk.places[0] if hunk.places else 'change'}{repeats}"
        for sign, nodes in (("-", hunk.before), ("+", hunk.after)):
            shown = nodes if whole else nodes[:SHOWN_NODES]
            yield from (f"{sign} {node.text}" for node in shown)
            if len(shown) < len(nodes):
                yield f"{sign} ... {len(nodes) - len(shown)} more"
    if len(hunks) < len(diff.hunks):
        yield f"@@ {len(diff.hunks) - len(hunks)} more changes"


def _indent(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {part}" for line in lines for part in line.splitlines() or [""])

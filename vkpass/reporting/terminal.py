"""Coloured reports on stdout, and progress on stderr."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from vkpass.reporting import summary
from vkpass.reporting.summary import Status, one_line, printable, status
from vkpass.results import Diff, Report, Verdict
from vkpass.results.progress import count, heartbeat, listening
from vkpass.results.text import diff_lines, report_lines

_COLOURS: dict[str, str] = {
    Verdict.REFUTED: "bold red",
    Verdict.CRASHED: "bold magenta",
    Verdict.UNKNOWN: "bold yellow",
    Verdict.TESTED: "cyan",
    Verdict.PROVED: "green",
    Verdict.UNCHANGED: "dim",
    Status.FAILED: "bold red",
    Status.NOT_VERIFIED: "bold yellow",
    Status.SKIPPED: "yellow",
    Status.KNOWN_FAILURE: "yellow",
    Status.OK: "bold green",
}
# The first pattern that matches a line of results.text colours what it matched.
_LINE_STYLES = [
    (re.compile(pattern), style)
    for pattern, style in (
        *((rf"  {verdict} ", _COLOURS[verdict]) for verdict in Verdict),
        (r" *- .*", "red"),
        (r" *\+ .*", "green"),
        (r" *@@ .*", "cyan"),
        (r" *\[[a-z-]+\] .*", "bold"),
        (r" *(warning:|waived|skipped:|known failure:|not verified:)", "yellow"),
        (r" *unmet expectation:", "bold red"),
        (r" *(node|source|at|input|reproduce|test file|note|declared|assumes|ran):", "dim"),
    )
]

_bar: ContextVar[Progress | None] = ContextVar("vkpass_bar", default=None)


def show(reports: Report | Sequence[Report], verbose: bool = False) -> None:
    """Print a report. For a suite, print its reports and then how many are ok."""
    if isinstance(reports, Report):
        _print(_coloured_report(reports, verbose))
        return
    for report in reports:
        show(report, verbose)
    show_totals(reports)


def show_totals(reports: Sequence[Report]) -> None:
    """Print the end of a suite: one line for each case that is not ok, then the totals."""
    lines = [
        Text.assemble(
            (f"{status(report):13}", _COLOURS[status(report)]),
            f"{one_line(summary.title(report))}: {summary.reason(report)}",
        )
        for report in summary.worst_first(reports)
        if not report.ok
    ]
    _print([Text(), *lines, Text(summary.tally(reports), _COLOURS[summary.overall(reports)])])


def say(text: str) -> None:
    """Print plain text to stdout, with control characters escaped."""
    _write(printable(text) + "\n")


def show_diff(diff: Diff) -> None:
    _print(map(_coloured, diff_lines(diff)))


def _coloured_report(report: Report, verbose: bool) -> Iterator[Text]:
    first, *rest = report_lines(report, verbose=verbose)
    yield Text(one_line(first), _COLOURS[status(report)])
    yield from map(_coloured, rest)


def _coloured(line: str) -> Text:
    text = Text(printable(line))
    for pattern, style in _LINE_STYLES:
        if match := pattern.match(text.plain):
            text.stylize(style, 0, match.end())
            break
    return text


def _print(lines: Iterable[Text]) -> None:
    console = Console(soft_wrap=True)
    with console.capture() as captured:
        console.print(Text("\n").join(lines))
    _write(captured.get())


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    bar = _bar.get()
    if bar:  # stdout may share the bar's terminal
        bar.stop()
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    if bar:
        bar.start()


def progress_bar() -> AbstractContextManager[None]:
    """Show what the checks announce: as a bar on a terminal, else as a line now and then."""
    console = Console(stderr=True)
    # FORCE_COLOR makes rich call a CI log a terminal, but a log cannot redraw a line.
    return _live_bar(console) if sys.stderr.isatty() and console.is_interactive else heartbeat()


@contextmanager
def _live_bar(console: Console) -> Iterator[None]:
    bar = Progress(
        SpinnerColumn("dots" if console.encoding.startswith("utf") else "line"),
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TextColumn("{task.fields[count]}"),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("starting", total=None, count="")
    owner = os.getpid()

    def update(activity: str, done: int, total: int | None) -> None:
        if os.getpid() != owner:  # a forked worker may have inherited the bar's lock, held
            return
        bar.tasks[0].total = total  # `update` cannot go back to an unknown total
        label = summary.shorten(one_line(activity), max(console.width - 50, 20))
        completed = min(done, total - 0.01) if total else 0  # a full bar would stop the clock
        bar.update(task, description=label, completed=completed, count=count(done, total))

    token = _bar.set(bar)
    try:
        with bar, listening(update):
            yield
    finally:
        _bar.reset(token)

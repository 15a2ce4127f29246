"""The report formats by name, and where their text goes."""

import os
import sys
from collections.abc import Callable, Sequence

from vkpass.reporting.documents import render_json
from vkpass.reporting.files import MIB, StrPath, write_atomically
from vkpass.reporting.junit import render_junit
from vkpass.reporting.markdown import render_markdown
from vkpass.reporting.page import render_html
from vkpass.results import Report, UsageError

FORMATS: dict[str, Callable[[Report | Sequence[Report]], str]] = {
    "json": render_json,
    "junit": render_junit,
    "markdown": render_markdown,
    "html": render_html,
}

STEP_SUMMARY_LIMIT = MIB
"""GitHub drops the whole summary of a step that writes more."""


def render(reports: Report | Sequence[Report], format: str) -> str:
    """One report, or a list of them as a suite, in one of `FORMATS`."""
    if format not in FORMATS:
        raise UsageError(f"unknown report format {format!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[format](reports)


def write(reports: Report | Sequence[Report], format: str, path: StrPath) -> None:
    """Render to `path`, or to stdout for "-". Markdown also goes to GitHub's step summary."""
    text = render(reports, format) + "\n"
    step_summary = os.environ.get("GITHUB_STEP_SUMMARY") if format == "markdown" else None
    if os.fspath(path) == "-":
        _print_as_utf8(text)
    elif not step_summary or os.path.realpath(path) != os.path.realpath(step_summary):
        write_atomically(path, text)
    if step_summary:
        _append_summary(reports, step_summary)


def _print_as_utf8(text: str) -> None:
    """The formats are UTF-8 whatever the locale is."""
    sys.stdout.flush()
    if buffer := getattr(sys.stdout, "buffer", None):
        buffer.write(text.encode())
    else:
        sys.stdout.write(text)
    sys.stdout.flush()


def _append_summary(reports: Report | Sequence[Report], path: str) -> None:
    try:
        with open(path, "ab") as file:
            room = STEP_SUMMARY_LIMIT - file.tell() - len("\n\n")
            if text := render_markdown(reports, room):
                file.write(f"\n{text}\n".encode())
    except OSError as error:  # the run's own result matters more than this copy of it
        print(f"vkpass: cannot add to the step summary {path}: {error.strerror}", file=sys.stderr)

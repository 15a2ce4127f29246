"""Where results go: text to the terminal, reports to files, and nothing else to stdout."""

import atexit
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stdout,
    suppress,
)
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from vkpass import reporting
from vkpass.integrations.cli.flags import flags
from vkpass.reporting.files import write_atomically
from vkpass.reporting.summary import printable
from vkpass.results import Finding, Kind, Report, UsageError, Verdict

INTERRUPTED = 130

_HELP = {
    "json": "Write the report as JSON. Any PATH may be - for stdout.",
    "junit": "Write it as JUnit XML.",
    "markdown": "Write it as Markdown, also to GitHub's step summary.",
    "html": "Write it as one HTML file.",
}


@dataclass
class Output:
    paths: dict[str, str]
    """By format."""
    verbose: bool
    quiet_if_ok: bool = False

    def __post_init__(self) -> None:
        formats: dict[str, str] = {}
        for format, path in self.paths.items():
            other = formats.setdefault(path if path == "-" else os.path.realpath(path), format)
            if other != format:
                raise UsageError(f"--{other} and --{format} would both write to {path}")
            if path != "-":
                check_writable(path)

    @property
    def takes_stdout(self) -> bool:
        return "-" in self.paths.values()

    def spare(self, inputs: Iterable[Path]) -> None:
        """Refuse to write a report over a file that the run reads."""
        protected = {os.path.realpath(path) for path in inputs}
        for format, path in self.paths.items():
            if os.path.realpath(path) in protected:
                raise UsageError(f"--{format} would overwrite {path}, which this run reads")

    def withdraw_old_reports(self, check: str) -> None:
        """If this run dies, the report of an earlier one must not pass for its result."""
        finding = Finding(Kind.NOT_CHECKED, "this run has not finished", Verdict.UNKNOWN)
        unfinished = Report(check, findings=[finding])
        for format, path in self.paths.items():
            if _is_old_output(path):
                write_atomically(path, reporting.render(unfinished, format) + "\n")

    def text(self) -> AbstractContextManager[object]:
        """Print text for people inside this. It moves to stderr when a report has stdout."""
        return redirect_stdout(sys.stderr) if self.takes_stdout else nullcontext()

    def show(self, report: Report) -> None:
        if not (self.quiet_if_ok and report.ok):
            with self.text():
                reporting.show(report, self.verbose)

    def write(self, reports: Report | Sequence[Report]) -> None:
        for format, path in self.paths.items():
            reporting.write(reports, format, path)
        if self.takes_stdout:  # the user's exit handlers may print too, and they run after this
            atexit.register(os.dup2, 2, 1)


def remove_old_output(path: str | Path) -> None:
    """For a file that has no way to say that the run has not finished."""
    if _is_old_output(str(path)):
        Path(path).resolve().unlink()


def _is_old_output(path: str) -> bool:
    """False for a stream, and for GitHub's step summary, which other steps write to as well."""
    if path == "-" or not os.path.isfile(path) or path.startswith(("/dev/std", "/dev/fd/")):
        return False
    return os.path.realpath(path) != os.path.realpath(os.environ.get("GITHUB_STEP_SUMMARY", ""))


def say(text: str) -> None:
    """Print to stdout, whatever its encoding and whatever a user put in a name."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def check_writable(path: str | Path) -> None:
    """Say so now, not after a long run."""
    target = Path(path).absolute()
    if target.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    nearest = next(place for place in (target, *target.parents) if os.path.exists(place))
    if nearest != target and not nearest.is_dir():
        raise UsageError(f"cannot write {path}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def reported(command: Callable[..., int]) -> Callable[..., int]:
    """Add the flags for output to a command, which gets them as `output`."""

    @functools.wraps(command)
    def with_output(verbose: bool, **values: Any) -> int:
        paths = {format: values.pop(format) for format in _HELP}
        output = Output({f: path for f, path in paths.items() if path is not None}, verbose)
        return command(output=output, **values)

    return flags(
        *(click.option(f"--{format}", metavar="PATH", help=text) for format, text in _HELP.items()),
        click.option("-v", "--verbose", is_flag=True, help="Show every run, assumption and diff."),
    )(with_output)


@contextmanager
def folder_kept() -> Iterator[None]:
    """The paths on the command line are relative to it, and the user's code may leave it."""
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints out of the results: from Python, C or a child process."""
    _flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(saved, 1)
        os.close(saved)


def _flush() -> None:
    sys.stdout.flush()
    with suppress(OSError, TypeError):  # no C library by that route
        ctypes.CDLL(None).fflush(None)

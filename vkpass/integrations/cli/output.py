"""Send results to the terminal and to report files, and keep everything else off stdout."""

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
from vkpass.results import Report, UsageError, not_checked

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
    """The file to write for each format."""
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

    def refuse_to_overwrite(self, inputs: Iterable[Path]) -> None:
        """Refuse to write a report over a file that the run reads."""
        protected = {os.path.realpath(path) for path in inputs}
        for format, path in self.paths.items():
            if os.path.realpath(path) in protected:
                raise UsageError(f"--{format} would overwrite {path}, which this run reads")

    def withdraw_old_reports(self, check: str) -> None:
        """Overwrite earlier reports now, so that they cannot be taken for this run's if it dies."""
        finding = not_checked("this run has not finished")
        unfinished = Report(check, findings=[finding])
        for format, path in self.paths.items():
            if _is_old_output(path):
                write_atomically(path, reporting.render(unfinished, format) + "\n")

    def text(self) -> AbstractContextManager[object]:
        """A context for printing text. The text goes to stderr if a report is sent to stdout."""
        return redirect_stdout(sys.stderr) if self.takes_stdout else nullcontext()

    def show(self, report: Report) -> None:
        if not (self.quiet_if_ok and report.ok):
            with self.text():
                reporting.show(report, self.verbose)

    def write(self, reports: Report | Sequence[Report]) -> None:
        for format, path in self.paths.items():
            reporting.write(reports, format, path)
        if self.takes_stdout:  # The user's exit handlers run later, and may print.
            atexit.register(os.dup2, 2, 1)


def remove_old_output(path: str | Path) -> None:
    """Delete an earlier run's output, if its format cannot say that a run is unfinished."""
    if _is_old_output(str(path)):
        Path(path).resolve().unlink()


def _is_old_output(path: str) -> bool:
    """False for a stream, and for GitHub's step summary, which other steps write to as well."""
    if path == "-" or not os.path.isfile(path) or path.startswith(("/dev/std", "/dev/fd/")):
        return False
    return os.path.realpath(path) != os.path.realpath(os.environ.get("GITHUB_STEP_SUMMARY", ""))


def check_writable(path: str | Path) -> None:
    """Raise `UsageError` for a path that cannot be written, before a long run is wasted."""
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
def working_directory_restored() -> Iterator[None]:
    """Restore the working directory afterwards, because report paths are relative to it."""
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Send what the user's code prints to stderr, also from C code and child processes."""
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
    with suppress(OSError, TypeError):  # Some platforms cannot load the C library this way.
        ctypes.CDLL(None).fflush(None)

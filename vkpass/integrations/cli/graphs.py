"""`vkpass dump` and `vkpass diff`. They show graphs and give no verdict."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import vkpass
from vkpass.integrations.cli import flags
from vkpass.integrations.cli.output import (
    Output,
    check_writable,
    prints_to_stderr,
    remove_old_output,
    working_directory_restored,
)
from vkpass.integrations.suite.case import Case
from vkpass.integrations.suite.running import load_torch
from vkpass.reporting import progress_bar
from vkpass.reporting.files import write_atomically
from vkpass.reporting.summary import one_line
from vkpass.reporting.terminal import say, show_diff
from vkpass.results import Diff, Expectation, UsageError
from vkpass.results.serial import to_plain

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from vkpass.capture.editing import History

_COMMENTS = {"code": "#", "table": "#", "dot": "//", "json": None}
"""The comment prefix that starts a heading in each format."""


@click.command(short_help="Print or save the graph before and after each pass.")
@click.argument("model")
@flags.tracing
@click.option("--format", type=click.Choice(list(_COMMENTS)), help="Default: code.")
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    help="A folder, to save each graph in a file, or a .json file, to save only the last graph.",
)
def dump(model: str, format: str | None, output: str | None, **values: Any) -> int:
    """Show the graph of MODEL before the passes, and after each.

    \b
      vkpass dump model.py:build --pass passes.py:fuse --format table
      vkpass dump model.py:build --pass passes.py:fuse -o after.json
    """
    case = flags.case_from("verify", model, values)
    path = None if output in (None, "-") else Path(output or ".")
    one_file = path is not None and path.suffix == ".json" and not path.is_dir()
    if one_file and format not in (None, "json"):
        raise UsageError(f"{path} would hold JSON; for --format {format}, name a folder")
    if path:
        check_writable(path if one_file else path / "graph")
        remove_old_output(path)
    tops, _ = _capture(case)
    if path and one_file:
        _save_last(tops, path)
    elif path:
        _save_each(tops, format or "code", path)
    else:
        _print_each(tops, format or "code")
    return 1 if _report_crashes(tops) else 0


def _capture(case: Case) -> tuple[list[History], list[Expectation]]:
    """The history of each top-level graph, and the results of the case's expectations."""
    with working_directory_restored(), prints_to_stderr(), progress_bar():
        load_torch()
        from vkpass.integrations.suite.execution import prepared
        from vkpass.judging.trace import captured
        from vkpass.options import Options

        with prepared(case) as call:
            expect, kwargs = call.options.pop("expect", ()), call.options.pop("kwargs", None)
            model, args, passes = call.args
            options = Options.checked(model=call.args[0], **{"backward": False, **call.options})
            with captured(model, args, passes, options, kwargs=kwargs) as capture:
                tops = [graph.history for graph in capture.graphs]
    if not tops:
        raise UsageError(f"{case.model} makes no graph: it has no tensor operation to compile")
    before, after = [top.untouched for top in tops], [top.final for top in tops]
    return tops, [expectation.check(before, after) for expectation in expect]


def _walk(histories: list[History]) -> Iterator[History]:
    """Yield the histories in the order in which the passes ran, which is subgraphs first."""
    for history in histories:
        yield from _walk(list(history.children.values()))
        yield history


def _versions(tops: list[History]) -> Iterator[tuple[str, int, str | None, GraphModule]]:
    """Yield (graph name, number of passes run, last pass, graph) for each version of a graph."""
    for history in _walk(tops):
        yield history.name, 0, None, history.untouched
        for number, edit in enumerate(history.edits, 1):
            if edit.after is not None:
                yield history.name, number, edit.name, edit.after


def _print_each(tops: list[History], format: str) -> None:
    from vkpass.reporting.graphs import render_graph

    texts = [(graph, name, render_graph(gm, format)) for graph, _, name, gm in _versions(tops)]
    if format != "json":
        for graph, name, text in texts:
            heading = f"{graph}, after {name}" if name else f"{graph}, before the passes"
            say(f"{_COMMENTS[format]} {one_line(heading)}\n{text}")
    elif len(texts) == 1:
        say(texts[0][2].rstrip())
    else:
        graphs = [{"graph": g, "after": name, "saved": json.loads(text)} for g, name, text in texts]
        say(json.dumps({"format": "vkpass-dump", "version": 1, "graphs": graphs}))


def _save_each(tops: list[History], format: str, folder: Path) -> None:
    from vkpass.reporting.graphs import GRAPH_FORMATS, render_graph

    for graph, number, name, gm in _versions(tops):
        stem = re.sub(r"[^\w-]+", "_", f"{graph}-{number:02}-{name or 'before'}")[:120]
        path = folder / f"{stem}{GRAPH_FORMATS[format]}"
        write_atomically(path, render_graph(gm, format))
        say(str(path))


def _save_last(tops: list[History], path: Path) -> None:
    from vkpass.reporting.graphs import render_graph

    if len(tops) > 1:
        names = ", ".join(top.name for top in tops)
        raise UsageError(f"there are {len(tops)} graphs ({names}); give --format json and a folder")
    if not any(edit.crash for history in _walk(tops) for edit in history.edits):
        write_atomically(path, render_graph(tops[0].final, "json"))
        say(str(path))


def _report_crashes(tops: list[History]) -> bool:
    crashed = [edit for history in _walk(tops) for edit in history.edits if edit.crash]
    for edit in crashed:
        click.echo(f"crashed: {edit.name} on {edit.graph}\n{edit.crash}", err=True)
    return bool(crashed)


@click.command(short_help="Show what each pass changes, or how two saved graphs differ.")
@click.argument("subjects", metavar="MODEL | BEFORE AFTER", nargs=-1, required=True)
@flags.flags(flags.tracing, flags.expectations)
@click.option("--json", "json_path", metavar="PATH", help="Write it as JSON; - for stdout.")
def diff(subjects: tuple[str, ...], json_path: str | None, **values: Any) -> int:
    """Show op counts and the structural difference: of each pass on MODEL, or of two graphs that
    `vkpass dump` saved as JSON. A difference is no failure; `vkpass verify` judges it.

    \b
      vkpass diff model.py:build --pass passes.py:fuse
      vkpass diff before.json after.json
    """
    output = Output({} if json_path is None else {"json": json_path}, verbose=False)
    tops: list[History] = []
    expectations: list[Expectation] = []
    if len(subjects) == 2 and not flags.given(values):
        output.refuse_to_overwrite(map(Path, subjects))
        diffs = [(f"{subjects[0]} -> {subjects[1]}", _diff_saved(*subjects))]
    elif len(subjects) == 1 and values["passes"]:
        case = flags.case_from("verify", subjects[0], values)
        output.refuse_to_overwrite(case.files)
        remove_old_output(json_path or "-")
        tops, expectations = _capture(case)
        diffs = [
            (f"{edit.name} on {edit.graph}", vkpass.diff(edit.before, edit.after))
            for history in _walk(tops)
            for edit in history.edits
            if edit.after is not None
        ]
    else:
        raise UsageError("diff takes a MODEL with --pass, or two saved graphs and no other flags")
    unmet = [expectation for expectation in expectations if not expectation.met]
    with output.text():
        for title, difference in diffs:
            before, after = sum(difference.before.values()), sum(difference.after.values())
            say(f"# {one_line(title)}: {before} -> {after} ops")
            show_diff(difference)
        for expectation in unmet:
            say(f"unmet expectation: {expectation.text}; found {expectation.found}")
    if json_path is not None:
        named = [{"name": title, **to_plain(difference)} for title, difference in diffs]
        document = {"diffs": named, "expectations": to_plain(expectations)}
        text = json.dumps({"format": "vkpass-diff", "version": 1, **document}, indent=1)
        if json_path == "-":
            say(text)
        else:
            write_atomically(json_path, text + "\n")
    return 1 if _report_crashes(tops) or unmet else 0


def _diff_saved(before: str, after: str) -> Diff:
    for path in (before, after):
        if not Path(path).exists():  # Check this before the slow import of torch.
            raise UsageError(f"no such file: {path}")
    from vkpass.reporting.graphs import load_graph

    return vkpass.diff(load_graph(before), load_graph(after))

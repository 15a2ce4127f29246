"""`vkpass verify` and `vkpass fuzz`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

from vkpass.capture import registry
from vkpass.integrations.cli import flags
from vkpass.integrations.cli.output import Output, reported
from vkpass.integrations.cli.runs import finish_suite, run_one, run_suite
from vkpass.integrations.suite.case import Case
from vkpass.integrations.suite.config import read_suite, select
from vkpass.reporting.summary import all_findings, overall, plural, step_tally
from vkpass.reporting.terminal import say
from vkpass.results import Report, UsageError

_SUITE_FLAGS = {"device", "seed", "dynamic", "exact", "require_proof", "reproducers"}


@click.command(short_help="Judge each pass on a model, or run the shipped suite.")
@click.argument("model", required=False)
@flags.flags(flags.require_proof, flags.tracing, flags.judging, flags.max_error, flags.ranks)
@click.option("--no-shrink", is_flag=True, help="Do not look for a smaller counterexample.")
@flags.flags(flags.only, flags.jobs)
@reported
def verify(
    model: str | None, only: tuple[str, ...], jobs: int | None, output: Output, **values: Any
) -> int:
    """Trace MODEL, run each pass, and judge each.

    With no MODEL, run the shipped suite and print a table. With a shipped MODEL and no pass,
    run the suite's cases for that model. -k and -j apply to these two forms.

    \b
      vkpass verify model.py:build --pass passes.py:fuse --stage post_grad
    """
    given = flags.given(values)
    for_one_model = given.keys() - _SUITE_FLAGS
    if model is None and for_one_model:
        command = click.get_current_context().command
        flag = next(p.opts[-1] for p in command.params if p.name in for_one_model)
        raise UsageError(f"{flag} needs a MODEL; the shipped suite has its own settings")
    cases = [] if for_one_model or ":" in (model or "") else _shipped_cases(model)
    if cases or model is None:
        cases = [case.overridden(**given) for case in select(cases, only)]
        if model or only or output.verbose:
            return finish_suite(run_suite(cases, output, jobs=jobs), output)
        return _run_as_table(cases, output, jobs)
    if only:
        raise UsageError("-k chooses among the cases of the shipped suite; leave out MODEL")
    values["no_shrink"] &= "world_size" not in given  # Nothing is shrunk there.
    return _run_passes(_check_for(given), model, values, output)


def _check_for(given: dict[str, Any]) -> str:
    if "world_size" not in given:
        if given.keys() & {"replicated", "per_rank"}:
            raise UsageError("--replicated and --per-rank need --world-size")
        return "verify"
    if "reproducers" in given:
        raise UsageError("--reproducers cannot go with --world-size, as a reproducer has one rank")
    return "ranks"


def _run_as_table(cases: list[Case], output: Output, jobs: int | None) -> int:
    """Print a row for all the variants of each case, and a full report only if it is not ok."""
    reports = run_suite(cases, replace(output, quiet_if_ok=True), jobs=jobs)
    groups: dict[str, list[Report]] = {}
    for case, report in zip(cases, reports, strict=True):
        groups.setdefault(case.group, []).append(report)
    rows = [(name, len(group), overall(group), _verdicts(group)) for name, group in groups.items()]
    with output.text():
        say(tabulate(rows, ("Case", "Variants", "Result", "Verdicts of its steps")))
        say("\nFor full reports, add -k CASE or -v.")
    return finish_suite(reports, output)


def _verdicts(reports: list[Report]) -> str:
    steps = [step for report in reports for step in report.steps]
    warnings = sum(f.verdict is None for report in reports for f in all_findings(report))
    return step_tally(steps) + (f" ({plural(warnings, 'warning')})" if warnings else "")


def _run_passes(check: str, model: str, values: dict[str, Any], output: Output) -> int:
    case = flags.case_from(check, model, values)
    if not case.passes:
        command = click.get_current_context().command.name
        raise UsageError(f"name the pass to {command}, with --pass NAME or --pass file.py:name")
    return run_one(case, output)


def _shipped_cases(model: str | None) -> list[Case]:
    cases = read_suite(Path(registry.load("vkpass.suites", "shipped"))).cases
    return [case for case in cases if model in (None, case.model)]


@click.command(short_help="Search for a program that a pass gets wrong.")
@click.argument("model")
@flags.flags(flags.tracing, flags.judging)
@click.option("--programs", type=click.IntRange(1), metavar="N", help="Default: 300.")
@click.option("--seconds", type=flags.positive, metavar="S", help="Stop after this long.")
@click.option("--timeout", type=flags.positive, metavar="S", help="The limit for one program.")
@click.option("--keep-going", is_flag=True, help="Do not stop at the first miscompile.")
@flags.jobs
@reported
def fuzz(model: str, output: Output, **values: Any) -> int:
    """Search the programs near MODEL for one that a pass gets wrong, and shrink it.

    \b
      vkpass fuzz model.py:build --pass passes.py:fuse --reproducers found/
    """
    return _run_passes("fuzz", model, values, output)

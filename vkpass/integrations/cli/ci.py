"""`vkpass ci`: run a suite and compare it with its baseline."""

from dataclasses import replace
from pathlib import Path

import click

from vkpass.integrations.cli import flags
from vkpass.integrations.cli.output import Output, check_writable, reported
from vkpass.integrations.cli.runs import finish_suite, run_suite, was_interrupted
from vkpass.integrations.suite import shards
from vkpass.integrations.suite.baseline import Baseline, Update, blocks_update, forgive_regressions
from vkpass.integrations.suite.config import find_suite, read_suite, select
from vkpass.reporting.summary import plural
from vkpass.results import Report, UsageError


@click.command(short_help="Run a suite, and compare it with its baseline.")
@click.argument("files", metavar="[SUITE] [REPORT]...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--update", is_flag=True, help="Write the baseline, unless a case fails.")
@click.option(
    "--baseline",
    "baseline_path",
    metavar="PATH",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Use this baseline file in place of the one that the suite names.",
)
@flags.flags(flags.only, flags.jobs)
@click.option("--shard", metavar="I/N", help="Run part I of N, counting from 1.")
@click.option("--merge", is_flag=True, help="Run nothing; join each shard's JSON REPORT.")
@click.option("--timeout", type=flags.positive, metavar="S", help="The limit for each case.")
@click.option("--memory", type=flags.positive, metavar="GIB", help="The limit for each worker.")
@flags.flags(flags.device, flags.seed)
@reported
def ci(
    files: tuple[Path, ...],
    update: bool,
    baseline_path: Path | None,
    only: tuple[str, ...],
    jobs: int | None,
    shard: str | None,
    merge: bool,
    timeout: float | None,
    memory: float | None,
    device: str | None,
    seed: int | None,
    output: Output,
) -> int:
    """Run the cases of SUITE, and fail if one is wrong or worse than its baseline.

    SUITE is a TOML file or its folder. The default is the nearest vkpass.toml, or [tool.vkpass]
    in pyproject.toml.

    \b
      vkpass ci --update
      vkpass ci -j 4 --shard 1/2 --json 1.json
      vkpass ci --merge 1.json 2.json --html report.html
    """
    if merge and shard:
        raise UsageError("--merge joins every shard, so it takes no --shard")
    if merge and (device or seed is not None):
        raise UsageError("--merge runs nothing, so give --device and --seed to the shards")
    part = None if shard is None else shards.Shard.parse(shard)
    place, report_paths = _split(files, merge)
    suite = read_suite(find_suite(place))
    path = baseline_path or suite.baseline
    output.refuse_to_overwrite([suite.path, path, *report_paths])
    baseline = Baseline.read(path)
    if update:
        check_writable(path)
    elif baseline_path and baseline is None:  # A mistyped path must not switch the check off.
        raise UsageError(f"no such baseline: {path}; --update writes it")

    def annotate(report: Report) -> None:
        if baseline:
            baseline.judge(report, report.name)
        if update:
            forgive_regressions(report)
        if part:
            part.mark(report)

    cases = select(suite.cases, only)
    if merge:
        output.withdraw_old_reports("verify")
        reports = shards.merge(cases, report_paths)
        for report in reports:
            if baseline and baseline_path:  # The shards may have used another baseline.
                baseline.judge_again(report)
            if update:
                forgive_regressions(report)
            output.show(report)
    else:
        cases = [
            replace(case.overridden(device, seed=seed), timeout=timeout or case.timeout)
            for case in (part.cases(cases) if part else cases)
        ]
        limit = int(memory * 2**30) if memory else None
        reports = run_suite(cases, output, jobs=jobs, memory=limit, annotate=annotate)

    vanished = baseline.vanished(suite.cases) if baseline else []
    notes = [f"vanished case: {name} is in the baseline but not in the suite" for name in vanished]
    if update:
        notes.append(_update(path, reports, vanished))
    elif baseline is None:
        notes.append(f"no baseline at {path}, so no regression can show; --update writes it")
    elif baseline.version_note:
        notes.append(baseline.version_note)
    return finish_suite(reports, output, notes)


def _split(files: tuple[Path, ...], merge: bool) -> tuple[Path | None, list[Path]]:
    """The suite, if it was named, and the reports to merge."""
    suites = [file for file in files if not merge or file.suffix == ".toml" or file.is_dir()]
    reports = [file for file in files if file not in suites]
    if len(suites) > 1:
        raise UsageError("ci takes one suite; to join reports, add --merge")
    if merge and not reports:
        raise UsageError("--merge needs the JSON report of each shard")
    return suites[0] if suites else None, reports


def _update(path: Path, reports: list[Report], vanished: list[str]) -> str:
    """Write the baseline if no case failed. Returns a note that says what happened."""
    if was_interrupted(reports):
        return f"{path} was not updated: the run was interrupted"
    if failed := [report.name for report in reports if blocks_update(report)]:
        return (
            f"{path} was not updated: {plural(len(failed), 'case')} failed or did not run. "
            'To accept a failure, give its case known_failure = "the reason".'
        )
    update = Update(dropped=set(vanished))
    for report in reports:
        update.add(report.name, report)
    update.apply(path)
    return f"wrote {plural(len(update.records), 'case')} to {path}"

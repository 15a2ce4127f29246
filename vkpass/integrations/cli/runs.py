"""Run one case or a suite for a command, and print and write the results."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from vkpass.integrations.cli.output import (
    INTERRUPTED,
    Output,
    prints_to_stderr,
    working_directory_restored,
)
from vkpass.integrations.suite.case import Case
from vkpass.integrations.suite.running import case_pool, exit_code, load_torch, not_run, run_cases
from vkpass.reporting import progress_bar
from vkpass.reporting.terminal import say, show_totals
from vkpass.results import Report
from vkpass.results.progress import INTERRUPTION, announce


def run_one(case: Case, output: Output) -> int:
    """Run the case in this process, so that a breakpoint in the pass works."""
    output.refuse_to_overwrite(case.files)
    output.withdraw_old_reports(case.check)
    with working_directory_restored(), prints_to_stderr(), progress_bar():
        load_torch()
        from vkpass.integrations.suite.execution import run_case

        report = run_case(case)
    return finish_one(report, output)


def finish_one(report: Report, output: Output) -> int:
    output.show(report)
    output.write(report)
    return INTERRUPTED if was_interrupted([report]) else exit_code([report])


def run_suite(
    cases: Sequence[Case],
    output: Output,
    *,
    jobs: int | None,
    memory: int | None = None,
    annotate: Callable[[Report], None] = lambda report: None,
) -> list[Report]:
    """Return a report for every case, even after Ctrl-C. Reports print in the suite's order."""
    done: dict[str, Report] = {}
    shown = 0
    if not cases:
        return []
    output.refuse_to_overwrite({file for case in cases for file in case.files})
    output.withdraw_old_reports(cases[0].check)
    with (
        suppress(KeyboardInterrupt),
        progress_bar(),
        case_pool(cases, jobs=jobs or 1, memory=memory) as pool,
    ):
        announce(cases[0].name, 0, len(cases))
        for report in run_cases(pool, cases):
            annotate(report)
            done[report.name] = report
            while shown < len(cases) and cases[shown].name in done:
                output.show(done[cases[shown].name])
                shown += 1
            announce(cases[min(shown, len(cases) - 1)].name, len(done), len(cases))
    for case in cases[shown:]:
        if case.name in done:
            output.show(done[case.name])
    return [done.get(case.name) or _interrupted(case) for case in cases]


def _interrupted(case: Case) -> Report:
    report = not_run(case, "the run was interrupted before this case finished")
    report.options.update(INTERRUPTION)
    return report


def was_interrupted(reports: Sequence[Report]) -> bool:
    return any(report.options.items() >= INTERRUPTION.items() for report in reports)


def finish_suite(reports: list[Report], output: Output, notes: Sequence[str] = ()) -> int:
    """Print the totals and write the files. `notes` on the suite are stored in its first report."""
    with output.text():
        show_totals(reports)
        for note in notes:
            say(note)
    for report in reports[:1]:
        report.notes += [note for note in notes if note not in report.notes]
    output.write(reports)
    return INTERRUPTED if was_interrupted(reports) else exit_code(reports)

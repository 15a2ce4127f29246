"""The results of a suite as a table, with one row for all the variants of a case."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from vkpass.integrations.suite.case import Case
from vkpass.reporting.summary import overall, plural, step_tally
from vkpass.results import Report


def suite_table(cases: Iterable[Case], reports: Sequence[Report]) -> str:
    groups: dict[str, list[Report]] = defaultdict(list)
    for case, report in zip(cases, reports, strict=True):
        groups[case.group].append(report)
    rows = [(name, len(group), overall(group), _verdicts(group)) for name, group in groups.items()]
    return tabulate(rows, ("Case", "Variants", "Result", "Verdicts of its steps"))


def _verdicts(reports: list[Report]) -> str:
    steps = [step for report in reports for step in report.steps]
    findings = [
        finding for owner in (reports, steps) for each in owner for finding in each.findings
    ]
    warnings = sum(finding.verdict is None for finding in findings)
    return step_tally(steps) + (f" ({plural(warnings, 'warning')})" if warnings else "")

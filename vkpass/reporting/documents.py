"""The JSON form of a report and of a suite. report.schema.json describes both."""

import json
from collections.abc import Sequence
from typing import Any

from vkpass.reporting.files import MIB, StrPath, errors_located_at, read_json
from vkpass.reporting.summary import Status, overall
from vkpass.results import Report, UsageError, worst
from vkpass.results.serial import check_format

SUITE_FORMAT = "vkpass-suite"
SUITE_VERSION = 1
SIZE_LIMIT = 256 * MIB


def render_json(reports: Report | Sequence[Report]) -> str:
    if isinstance(reports, Report):
        return reports.to_json()
    document = {
        "format": SUITE_FORMAT,
        "version": SUITE_VERSION,
        "verdict": worst(report.verdict for report in reports).value,
        "ok": overall(reports) == Status.OK,
        "reports": [report.to_dict() for report in reports],
    }
    return json.dumps(document, indent=1, allow_nan=False)


def _reports_in(document: Any) -> list[Report]:
    """The reports of a parsed suite document, or the one of a report document."""
    if not isinstance(document, dict) or document.get("format") != SUITE_FORMAT:
        return [_report(document)]
    check_format(document, SUITE_FORMAT, SUITE_VERSION)
    members = document.get("reports")
    if not isinstance(members, list):
        raise UsageError(f"reports should be a list, not {type(members).__name__}")
    reports = []
    for index, member in enumerate(members):
        with errors_located_at(f"reports[{index}]"):
            reports.append(_report(member))
    return reports


def _report(document: Any) -> Report:
    report = Report.from_dict(document)
    if report.ok and document.get("ok") is not True:  # a damaged failure must not become a pass
        raise UsageError("the report is not marked ok, but holds no cause; part of it is missing")
    return report


def read_reports(path: StrPath) -> list[Report]:
    """The reports in a file that `write(..., "json", path)` or `Report.to_json` made."""
    document = read_json(path, SIZE_LIMIT)
    with errors_located_at(path):
        return _reports_in(document)

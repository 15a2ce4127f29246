"""JUnit XML: one test case for each report, so that a case keeps its identity across runs."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from vkpass.reporting.summary import Status, as_list, printable, reason, status, title
from vkpass.results import Report
from vkpass.results.text import report_lines

JUNIT_VERSION = 1

# `unknown` and a pass that never fired are errors: most viewers show a skip as a success.
_ELEMENTS = {
    Status.FAILED: "failure",
    Status.NOT_VERIFIED: "error",
    Status.SKIPPED: "skipped",
    Status.KNOWN_FAILURE: "skipped",  # as pytest reports an expected failure
}


def render_junit(reports: Report | Sequence[Report]) -> str:
    reports = as_list(reports)
    counts = Counter(_ELEMENTS.get(status(report)) for report in reports)
    totals = {
        "name": "vkpass",
        "tests": str(len(reports)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped=str(counts["skipped"]))
    properties = SubElement(suite, "properties")
    SubElement(properties, "property", name="vkpass-junit-version", value=str(JUNIT_VERSION))
    suite.extend([_test_case(report) for report in reports])
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}'


def _test_case(report: Report) -> Element:
    case = Element(
        "testcase", classname=printable(f"vkpass.{report.check}"), name=printable(title(report))
    )
    if tag := _ELEMENTS.get(status(report)):
        body = SubElement(case, tag, type=report.verdict.value, message=reason(report))
    else:
        body = SubElement(case, "system-out")
    body.text = printable("\n".join(report_lines(report)))
    return case

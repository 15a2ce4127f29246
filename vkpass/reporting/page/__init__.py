"""The HTML report: one file that works offline, and can be read with scripts turned off."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from vkpass.reporting import summary
from vkpass.reporting.page import changes, error_map, pipeline
from vkpass.results import Report, Verdict
from vkpass.results.text import measures

HTML_VERSION = 1

MEANINGS = {
    Verdict.REFUTED: "A concrete run shows a difference.",
    Verdict.CRASHED: "The pass raised, or left an invalid graph.",
    Verdict.UNKNOWN: "vkpass could not decide. This does not count as a success.",
    Verdict.TESTED: "No difference in the listed runs.",
    Verdict.PROVED: "Equal for all values, under the listed assumptions.",
    Verdict.UNCHANGED: "The pass did not fire.",
}


def render_html(reports: Report | Sequence[Report]) -> str:
    cases = summary.worst_first(summary.as_list(reports))
    script = _asset("page.js")
    page = _templates().get_template("page.html.j2")
    text = page.render(
        reports=cases,
        is_suite=not isinstance(reports, Report),
        changes_of=changes.present(step for report in cases for step in report.steps),
        versions=dict.fromkeys(pair for report in cases for pair in report.versions.items()),
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )
    return summary.printable(text)


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers: dict[str, Any] = {
        "summary": summary,
        "pipeline": pipeline,
        "measures": measures,
        "picture": error_map.picture,
        "MEANINGS": MEANINGS,
        "HTML_VERSION": HTML_VERSION,
    }
    environment.globals.update(helpers)
    environment.filters["number"] = "{:,}".format
    return environment

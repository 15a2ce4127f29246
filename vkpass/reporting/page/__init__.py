"""The HTML report: one file that works offline."""

import html
from collections.abc import Sequence

from vkpass.reporting.summary import as_list, printable
from vkpass.results import Report


def render_html(reports: Report | Sequence[Report]) -> str:
    text = html.escape(printable("\n\n".join(map(str, as_list(reports)))))
    return f'<!doctype html><meta charset="utf-8"><title>vkpass</title><pre>{text}</pre>'

"""The error and the cost of a step, in each format and in a notebook."""

from xml.etree import ElementTree

import pytest

from tests.reporting import examples
from vkpass import Report, Step, Verdict, reporting
from vkpass.results import Cost
from vkpass.results.cost import byte_change

MARKUP = "<script>&"


def measured():
    step = Step(MARKUP, Verdict.TESTED, error=0.0125, error_by_layer={MARKUP: 0.75})
    step.cost_before, step.cost_after = Cost(1024, 5), Cost(3 << 20, 6)
    return Report("verify", MARKUP, [step], notes=[MARKUP])


@pytest.mark.parametrize("form", ["junit", "markdown", "html", "notebook"])
def test_each_format_gives_them(form):
    text = measured()._repr_html_() if form == "notebook" else reporting.render(measured(), form)
    assert "peak live bytes 1 KiB -&gt; 3 MiB, bytes written 5 B -&gt; 6 B" in text
    assert "0.0125, added mostly by &lt;script&gt;&amp; (75%)" in text
    assert MARKUP not in text


def test_a_small_growth_is_not_rounded_away():
    assert byte_change(1 << 20, (1 << 20) + 4) == "1,048,576 B -> 1,048,580 B"


@pytest.mark.parametrize("report", examples.one_of_each(), ids=lambda report: report.name)
def test_a_notebook_shows_all_that_the_text_does(report):
    page = ElementTree.fromstring(report._repr_html_().replace("<details open", "<details"))
    shown = " ".join("".join(page.itertext()).split())
    assert (page.find("p/b").text == "ok") == report.ok
    for line in str(report).splitlines():
        assert " ".join(line.split()) in shown

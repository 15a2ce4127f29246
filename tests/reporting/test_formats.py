"""JUnit and Markdown, each read by a real parser, and where their text goes."""

import io
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.reporting import examples
from vkpass import UsageError, reporting
from vkpass.reporting.formats import STEP_SUMMARY_LIMIT
from vkpass.reporting.markdown import render_markdown

SAMPLES = Path(__file__).parent / "samples" / "v1"
GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(autouse=True)
def outside_github(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


def junit(reports):
    return ElementTree.fromstring(reporting.render(reports, "junit").encode())


def markdown(text):
    return ElementTree.fromstring(f"<body>{GITHUB.render(text)}</body>")


def rows(table):
    return [["".join(cell.itertext()) for cell in row] for row in table.iter("tr")]


def test_junit_passes_only_what_is_ok():
    root = junit(examples.one_of_each())
    assert {case.get("name"): case[0].tag for case in root.iter("testcase")} == {
        "silu-mul": "system-out",
        "norm-fusion": "failure",
        "crash": "failure",
        "undecided": "error",
        "idle": "error",
        "unmet": "failure",
        "gpu-only": "skipped",
    }
    totals = [root[0].get(key) for key in ("tests", "failures", "errors", "skipped")]
    assert totals == ["7", "3", "2", "1"]
    assert root.find(".//*[@name='idle']/error").get("message") == "fuse never fired"
    assert root.find(".//failure").text == str(examples.refuted())


def test_a_known_failure_is_shown_but_fails_nothing_unless_it_regresses():
    known, regressed = examples.known_failure(), examples.regressed()
    assert [(case[0].tag, case[0].get("message")) for case in junit([known, regressed])[0][1:]] == [
        ("skipped", "fixed upstream"),
        ("failure", "[regression] fuse-norm fires less"),
    ]
    assert "✅ vkpass, 1 case: 1 known failure" in reporting.render([known], "markdown")
    assert "**Failed** (`regression`)" in reporting.render(regressed, "markdown")
    for format in reporting.FORMATS:
        assert "fixed upstream" in reporting.render(known, format)
        assert "+ mul = aten.mul(x, r)" in reporting.render(regressed, format)


@pytest.mark.parametrize("name", examples.HOSTILE)
def test_junit_keeps_names_as_text(name):
    [case] = junit(examples.saturated(name)).iter("testcase")
    assert case.get("name") == name
    assert [element.tag for element in case.iter()] == ["testcase", "failure"]


def test_junit_spells_out_characters_that_xml_forbids():
    [case] = junit(examples.saturated("a\x00\x1b[31m\ud800\uffff")).iter("testcase")
    assert case.get("name") == r"a\x00\x1b[31m\ud800\uffff"


def test_markdown_lists_the_worst_cases_first_with_their_causes():
    page = markdown(reporting.render(examples.one_of_each(), "markdown"))
    assert "7 cases: 3 failed, 2 not verified, 1 skipped, 1 ok" in page.find("h2").text
    assert [row[1:] for row in rows(page.find("table"))[1:]] == [
        ["norm-fusion", "refuted", "fuse-norm: [value] output 0 differs"],
        ["crash", "crashed", "fuse: [pass-raised] KeyError: 'val'"],
        ["unmet", "proved", "expected aten.clone absent; found 2"],
        ["undecided", "unknown", "fuse: [not-checked] the kernel uses inline assembly"],
        ["idle", "unchanged", "fuse never fired"],
        ["gpu-only", "unknown", "needs a CUDA device"],
        ["silu-mul", "tested", "1 tested"],
    ]
    text = "".join(page.itertext())
    for fact in ("x is donated", "callers copy it", "model.py:12", "+ norm = engine.rms_norm("):
        assert fact in text


@pytest.mark.parametrize("name", [*examples.HOSTILE, "a\n\n# b\n```\n- c", "a\\", "```"])
def test_markdown_keeps_names_as_text(name):
    def page(text):
        return markdown(reporting.render([examples.saturated(text)], "markdown"))

    assert rows(page(name).find("table"))[1][1] == name.replace("\n", " ")
    assert [e.tag for e in page(name).iter()] == [e.tag for e in page("plain").iter()]


def test_markdown_folds_the_idle_steps_of_a_watch():
    table = rows(markdown(reporting.render(examples.long_watch(), "markdown")).find("table"))
    assert len(table) == 39
    assert table[-1][0] == "563 more steps"


def test_markdown_is_cut_between_blocks_at_any_limit():
    suite = examples.one_of_each()
    whole = render_markdown(suite)
    assert render_markdown(suite, len(whole.encode())) == whole
    for limit in range(100, len(whole.encode()), 37):
        text = render_markdown(suite, limit)
        assert len(text.encode()) <= limit
        assert markdown(text)[-1].find("em").text.startswith("Cut short")


def test_markdown_joins_the_step_summary_within_its_limit(tmp_path, monkeypatch):
    summary = tmp_path / "summary"
    earlier = "x" * (STEP_SUMMARY_LIMIT - 1000)
    summary.write_text(earlier)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    reporting.write(examples.one_of_each(), "junit", tmp_path / "out.xml")
    assert summary.read_text() == earlier
    for _ in range(3):
        reporting.write(examples.one_of_each(), "markdown", tmp_path / "out.md")
    assert summary.stat().st_size <= STEP_SUMMARY_LIMIT
    assert re.match(r"\n<!--.*3 failed.*Cut short", summary.read_text()[len(earlier) :], re.S)
    assert "Cut short" not in (tmp_path / "out.md").read_text()


def test_naming_the_step_summary_itself_appends_once(tmp_path, monkeypatch):
    summary = tmp_path / "summary"
    summary.write_text("earlier")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    reporting.write(examples.passing(), "markdown", summary)
    assert summary.read_text() == f"earlier\n{reporting.render(examples.passing(), 'markdown')}\n"


def test_an_unwritable_step_summary_costs_only_a_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    reporting.write(examples.passing(), "markdown", tmp_path / "out.md")
    assert "silu-mul" in (tmp_path / "out.md").read_text()
    assert "cannot add to the step summary" in capsys.readouterr().err


@pytest.mark.parametrize("format", reporting.FORMATS)
def test_a_dash_is_stdout_in_utf8_whatever_the_locale(monkeypatch, format):
    report = examples.saturated("größe\ud800")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    reporting.write(report, format, "-")
    assert sys.stdout.buffer.getvalue().decode() == reporting.render(report, format) + "\n"


def test_an_unknown_format_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UsageError, match="choose from json, junit"):
        reporting.write(examples.passing(), "pdf", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_version_1_junit_and_markdown_keep_what_tools_read():
    def cases(root):
        return [(e.tag, e.attrib) for e in root.iter()]

    suite = reporting.read_reports(SAMPLES / "suite.json")
    assert cases(junit(suite)) == cases(ElementTree.parse(SAMPLES / "suite.xml").getroot())
    stored, fresh = (SAMPLES / "suite.md").read_text("utf-8"), reporting.render(suite, "markdown")
    assert fresh.splitlines()[0] == stored.splitlines()[0]
    assert rows(markdown(fresh).find("table")) == rows(markdown(stored).find("table"))

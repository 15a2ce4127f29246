import codecs
import json
import unicodedata

import pytest

from vkpass import Finding, Report, Step, UsageError, Verdict
from vkpass.integrations.suite.baseline import Baseline, Update, blocks_update, torch_version
from vkpass.integrations.suite.records import record_of
from vkpass.results import Diff, Hunk, Kind, NodeView


def step(verdict="proved", copies=0, graph="forward", **fused):
    """A pass that replaces some of the graph's five `add` and five `mul`."""
    fused = {} if verdict == "unchanged" else fused or {"add": 2}
    before = {"add": 5, "mul": 5}
    after = {op: count - fused.get(op, 0) for op, count in before.items()}
    hunks = [
        Hunk([NodeView("n", op, f"n = {op}(x)")], [NodeView("n", "fused", "n = fused(x)")], count)
        for op, count in fused.items()
    ]
    diff = Diff(before, {**after, "fused": sum(fused.values())}, hunks, 0, copies)
    return Step("fuse", Verdict(verdict), graph=graph, diff=diff)


def judged(old, new, torch=None):
    report = Report("verify", "c", new)
    record = record_of(Report("verify", "c", old))
    Baseline(torch or torch_version(), {"c": record}).judge(report, "c")
    return report


@pytest.mark.parametrize(
    ("new", "text"),
    [
        ([step(add=1)], "fires less (2 -> 1 nodes rewritten)"),
        ([step(add=1, mul=4)], "fires less (it now leaves add)"),
        ([step("unchanged")], "no longer fires"),
        ([step("tested")], "drops from proved to tested"),
        ([step("tested", add=5)], "drops from proved to tested"),
        ([step("unknown")], "drops from proved to unknown"),
        ([step("crashed")], "was proved and is crashed"),
        ([step(copies=1)], "leaves more copies (0 -> 1)"),
        ([step(graph="other")], "fuse on forward is in the baseline but did not run"),
        ([], "did not run"),
    ],
)
def test_a_regression_fails_the_report(new, text):
    report = judged([step()], new)
    assert report.exit_code == 1
    assert [text in finding.message for finding in report.findings] == [True]


@pytest.mark.parametrize(
    ("old", "text"),
    [
        (step(add=1), "fires more"),
        (step("unchanged"), "now fires"),
        (step("tested"), "rises from tested to proved"),
        (step("refuted"), "rises from refuted to proved"),
        (step(copies=2), "leaves fewer copies"),
    ],
)
def test_an_improvement_is_reported_and_passes(old, text):
    report = judged([old], [step()])
    assert report.ok
    assert f"improved: fuse on forward {text}" in str(report)


def test_the_same_run_has_nothing_to_say():
    twice = [step(), step("unchanged")]
    report = judged(twice, twice, torch="1.0")
    assert report.ok
    assert not report.notes


def test_a_regression_shows_the_graph_diff_and_a_change_of_torch():
    report = judged([step()], [step(add=1)], torch="1.0")
    lines = report.findings[0].detail.splitlines()
    assert {"- 2 x (add => fused)", "+ 1 x (add => fused)", "- add: 3", "+ add: 4"} <= set(lines)
    assert "+ n = fused(x)" in lines
    assert "written with torch 1.0" in str(report)


def test_a_known_failure_hides_no_further_regression():
    report = judged([step("refuted")], [step("refuted", copies=1)])
    report.known_failure = "why"
    assert report.exit_code == 1


@pytest.fixture
def saved(tmp_path):
    update = Update()
    update.add("größe", Report("verify", "größe", [step()]))
    update.apply(tmp_path / "baseline.json")
    return tmp_path / "baseline.json"


def test_a_case_that_did_not_run_never_loses_its_record(saved):
    before = saved.read_bytes()
    skipped = Report("verify", skipped="no checkpoint")
    broken = Report("verify", findings=[Finding(Kind.INTERNAL, "fault", Verdict.UNKNOWN)])
    update = Update()
    update.add("größe", skipped)
    update.apply(saved)
    assert saved.read_bytes() == before
    assert blocks_update(broken)
    assert not blocks_update(skipped)


def test_a_baseline_is_sorted_and_reads_with_a_mark_crlf_and_split_accents(saved):
    clean, text = Baseline.read(saved), saved.read_text("utf-8")
    assert list(json.loads(text)) == sorted(json.loads(text))
    text = unicodedata.normalize("NFD", text)
    saved.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert Baseline.read(saved) == clean


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: "", "empty"),
        (lambda text: text[:200], "truncated"),
        (lambda text: "[]", "not a vkpass-baseline"),
        (lambda text: f"<<<<<<< HEAD\n{text}", "merge-conflict"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "newer"),
        (lambda text: text.replace('"copies"', '"copes"'), "did you mean 'copies'"),
        (lambda text: text.replace('"cases"', '"case"'), "did you mean 'cases'"),
        (lambda text: text.replace('"copies": 0,', ""), "copies"),
        (lambda text: text.replace('"copies": 0', '"copies": "0"'), "copies should be"),
        (lambda text: text.replace('"proved"', '"fine"'), "unknown value 'fine'"),
        (lambda text: text.replace('"cases": {', '"cases": {"größe": {},'), "duplicate"),
    ],
)
def test_a_bad_baseline_is_refused_and_left_alone(saved, spoil, cause):
    text = spoil(saved.read_text("utf-8"))
    saved.write_text(text, "utf-8")
    with pytest.raises(UsageError, match=rf"baseline\.json: .*{cause}"):
        Update().apply(saved)
    assert saved.read_text("utf-8") == text

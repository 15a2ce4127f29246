import json
import multiprocessing
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.integrations.project import case
from vkpass.integrations.suite import running
from vkpass.reporting import read_reports

BASELINE = Path("vkpass-baseline.json")

pytestmark = pytest.mark.usefixtures("forked_workers")


def suite(*cases):
    Path("vkpass.toml").write_text("".join(cases), "utf-8")


def recorded():
    return json.loads(BASELINE.read_text("utf-8"))["cases"]


def test_a_pass_is_held_to_its_baseline(cli, monkeypatch):
    suite(case("clones"))
    first = cli("ci")
    assert (first.code, BASELINE.exists()) == (0, False)
    assert "no baseline" in first.out
    assert cli("ci --update").code == 0

    monkeypatch.setenv("CLONES", "1")
    less = cli("ci")
    assert less.code == 1
    assert "fires less" in less.out
    assert "leaves more copies (0 -> 1)" in less.out
    assert "+ aten.clone" in less.out
    monkeypatch.setenv("CLONES", "0")
    assert cli("ci").code == 1

    monkeypatch.setenv("CLONES", "1")
    assert cli("ci --update").code == 0
    monkeypatch.setenv("CLONES", "2")
    better = cli("ci")
    assert better.code == 0
    assert "improved" in better.out


def test_the_baseline_is_the_same_for_any_order_and_number_of_workers(cli):
    cases = case("b", extra="matrix.rows = [1, 3]"), case("ä", extra="dynamic = true")
    suite(*cases)
    assert cli("ci --update").code == 0
    first = BASELINE.read_bytes()
    BASELINE.unlink()
    suite(*cases[::-1])
    assert cli("ci --update -j 2").code == 0
    assert BASELINE.read_bytes() == first


def test_new_and_vanished_cases_are_named(cli):
    suite(case("kept"), case("old"))
    cli("ci --update")
    suite(case("kept"), case("new"))
    run = cli("ci --markdown report.md")
    assert run.code == 0
    assert "vanished case: old" in run.out
    assert "new case" in run.out.partition("verify new")[2]
    assert "vanished" in Path("report.md").read_text("utf-8")
    cli("ci --update -k new")
    assert list(recorded()) == ["kept", "new"]


@pytest.mark.parametrize(
    ("graph_pass", "verdict"), [("subtract", "refuted"), ("raises", "crashed")]
)
def test_an_update_accepts_a_failure_only_with_a_reason(cli, graph_pass, verdict):
    suite(case("good"), case("bad", graph_pass))
    refused = cli("ci --update")
    assert (refused.code, BASELINE.exists()) == (1, False)
    assert "known_failure" in refused.out
    suite(case("good"), case("bad", graph_pass, "known_failure = 'ticket 12'"))
    assert cli("ci --update").code == 0
    assert recorded()["bad"]["verdict"] == verdict
    later = cli("ci")
    assert later.code == 0
    assert "ticket 12" in later.out
    suite(case("good"), case("bad", graph_pass))
    assert cli("ci").code == 1


def test_each_faulty_case_fails_alone(cli):
    faults = case("hang", "hangs", "timeout = 2"), case("segfault", "segfaults")
    suite(*faults, case("exit", "exits"), case("error", model="raises"), case("good"))
    run = cli("ci -j 2 --json -")
    reports = {report["name"]: report for report in json.loads(run.out)["reports"]}
    assert run.code == 1
    assert [name for name, report in reports.items() if report["ok"]] == ["good"]
    assert reports["hang"]["findings"][0]["kind"] == "hang"
    assert "in segfaults" in reports["segfault"]["findings"][0]["detail"]
    assert "my_models.py:" in reports["error"]["findings"][0]["message"]
    assert not multiprocessing.active_children()


def test_a_known_failure_hides_no_error_in_the_case_itself(cli):
    suite(case("error", extra="known_failure = 'why'", model="raises"))
    assert cli("ci --update").code == 2
    assert not BASELINE.exists()


def test_an_interrupted_run_keeps_its_results_and_the_old_baseline(cli):
    suite(case("done"), case("cut", "interrupts"))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert cli("ci --update --json report.json").code == 130
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [report.ok for report in read_reports("report.json")] == [True, False]
    assert not BASELINE.exists()
    assert not multiprocessing.active_children()


def test_shards_merge_into_one_report_and_one_baseline(cli):
    suite(case("<script>"), case("a|b"), case("c"))
    assert [cli(f"ci --shard {n}/2 --json {n}.json").code for n in (1, 2)] == [0, 0]
    partial = cli("ci --merge 1.json --update")
    assert (partial.code, BASELINE.exists()) == (5, False)
    assert "shard 2/2 is missing" in partial.out
    assert cli("ci vkpass.toml --merge 2.json 1.json --update --junit all.xml").code == 0
    assert list(recorded()) == ["<script>", "a|b", "c"]
    assert "<script>" in {
        value for e in ElementTree.parse("all.xml").iter() for value in e.attrib.values()
    }
    assert cli("ci --shard 9/9").code == 0


def test_a_case_carries_options_settings_and_other_checks(cli, project):
    (project / "more.py").write_text(
        "import torch, my_models\n"
        "def build():\n"
        "    assert torch._inductor.config.triton.cudagraphs\n"
        "    torch._inductor.config.fallback_random = True\n"
        "    torch.set_default_dtype(torch.float64)\n"
        "    model, args = my_models.build()\n"
        "    return (lambda x, y, *, a, b: model(x * a, y * b)), args, {'a': 2}\n"
        "def plain():\n"
        "    config = torch._inductor.config\n"
        "    assert not config.triton.cudagraphs and not config.fallback_random\n"
        "    assert torch.get_default_dtype() == torch.float32\n"
        "    return my_models.build()\n"
    )
    options = """
        inductor = { triton.cudagraphs = true }
        kwargs = { b = 3 }
        domains = { 0 = [0, 1] }
        count = [{ op = "aten.clone", before = 2, after = 0 }]
    """
    suite(
        case("options", extra=options).replace("my_models", "more"),
        "[[case]]\nname = 'memory'\ncheck = 'memory'\nmodel = 'more.py:plain'\n",
    )
    run = cli("ci --json report.json")
    assert run.code == 0, run.out
    first, second = read_reports("report.json")
    assert first.declarations
    assert [expectation.met for expectation in first.expectations] == [True]
    assert "memory" in second.check


def test_a_suite_runs_where_it_cannot_fork(cli, monkeypatch):
    monkeypatch.setattr(running, "fork_is_safe", lambda: False)
    suite(case("good"))
    assert cli("ci").code == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ci gone.toml", "cannot read gone.toml"),
        ("ci --baseline gone.json", "no such baseline"),
        ("ci --json vkpass.toml", "would overwrite"),
        ("ci --json vkpass-baseline.json", "would overwrite"),
        ("ci --html my_passes.py", "would overwrite"),
        ("ci --merge", "needs the JSON report"),
        ("ci --merge 1.json --shard 1/2", "no --shard"),
        ("ci vkpass.toml 1.json", "add --merge"),
        ("ci -k other", "no case matches"),
        ("ci -j 0", "--jobs"),
        ("ci --memory inf", "not a positive number"),
        ("ci --baseline my_models.py --update", "my_models.py: not valid JSON"),
    ],
)
def test_a_bad_request_changes_nothing(cli, project, line, cause):
    suite(case("good"))
    before = {path: path.read_bytes() for path in project.iterdir()}
    run = cli(line)
    assert run.code == 2
    assert cause in run.err
    assert {path: path.read_bytes() for path in project.iterdir()} == before

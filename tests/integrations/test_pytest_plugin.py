import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.integrations.project import case

TESTS = """
import pytest
import my_models, my_passes

def test_sound(verify_pass, request):
    report = verify_pass(*my_models.build(), [my_passes.drop_clones])
    request.node.user_properties.append(("seed", report.seed))

class TestTwice:
    @pytest.mark.parametrize("rows", [1])
    def test_it(self, verify_pass, rows):
        verify_pass(*my_models.build(rows), [my_passes.drop_clones])
        verify_pass(*my_models.build(rows), [my_passes.idle], allow_unchanged=True)

def test_faulty(verify_pass):
    verify_pass(*my_models.build(), [my_passes.subtract])
"""
SNAPSHOT = Path("__vkpass__/test_mine.json")


def test_the_fixture_fails_a_test_that_never_looks_at_the_report(run_pytest):
    Path("test_mine.py").write_text(TESTS)
    result = run_pytest("--vkpass-seed", "7")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["vkpass: seed 7", "*refuted*seed=7*"])
    assert not SNAPSHOT.exists()


def test_snapshots_are_written_held_to_and_pruned(run_pytest, monkeypatch):
    Path("test_mine.py").write_text(TESTS)
    run_pytest("--vkpass-update").assert_outcomes(passed=2, failed=1)
    names = ["TestTwice::test_it[1]", "TestTwice::test_it[1] #2", "test_sound"]
    assert list(json.loads(SNAPSHOT.read_text())["cases"]) == names

    monkeypatch.setenv("CLONES", "1")
    result = run_pytest("-k", "sound")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*fires less*"])

    Path("test_mine.py").write_text(TESTS.replace("test_sound", "test_renamed"))
    run_pytest("-k", "renamed", "--vkpass-update").assert_outcomes(passed=1)
    assert list(json.loads(SNAPSHOT.read_text())["cases"]) == [*names[:2], "test_renamed"]

    SNAPSHOT.write_text("{")
    result = run_pytest("-k", "renamed", "--vkpass-update")
    result.stdout.fnmatch_lines(["*test_mine.json: truncated*"])
    assert SNAPSHOT.read_text() == "{"


def test_a_suite_is_collected_and_each_case_fails_alone(run_pytest, monkeypatch):
    cases = case("good"), case("dies", "segfaults"), case("skips", model="skipped")
    Path("vkpass.toml").write_text("".join(cases))
    result = run_pytest("--vkpass-update")
    result.assert_outcomes(passed=1, failed=1, skipped=1)
    result.stdout.fnmatch_lines(["*SIGSEGV*"])
    assert list(json.loads(Path("vkpass-baseline.json").read_text())["cases"]) == ["good"]
    monkeypatch.setenv("CLONES", "1")
    result = run_pytest("vkpass.toml::good")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*fires less*", "*new case: dies*"])


def test_a_bad_suite_is_a_collection_error_and_other_toml_is_ignored(run_pytest):
    Path("pyproject.toml").write_text("[project]\nname = 'mine'")
    Path("other.toml").write_text("[[case]]")
    assert run_pytest().ret == pytest.ExitCode.NO_TESTS_COLLECTED
    Path("pyproject.toml").write_text("[[tool.vkpass.case]]\nnmae = 'c'")
    result = run_pytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*pyproject.toml: *did you mean 'name'*"])


@pytest.mark.parametrize("option", ["--vkpass-seed=x", "--vkpass-pass=p"])
def test_a_bad_option_is_a_usage_error(run_pytest, option):
    assert run_pytest(option).ret == pytest.ExitCode.USAGE_ERROR


def test_the_deterministic_fixture_switches_the_mode_on(deterministic):
    assert torch.are_deterministic_algorithms_enabled()


def test_xdist_workers_share_the_seed_and_lose_no_record(project):
    pytest.importorskip("xdist")
    Path("test_mine.py").write_text(TESTS)
    Path("vkpass.toml").write_text(case("c", extra="matrix.rows = [1, 2, 3]"))
    options = "-n 2 -q --vkpass-update --vkpass-seed=random --junitxml=r.xml -o junit_family=legacy"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", *options.split()]
    out = subprocess.run(command, capture_output=True, text=True, env=environment).stdout
    assert "1 failed, 5 passed" in out
    [seed] = re.findall(r"--vkpass-seed=(\d+)", out)
    assert f'name="seed" value="{seed}"' in Path("r.xml").read_text()
    assert f"seed={seed})" in out
    for path in (SNAPSHOT, Path("vkpass-baseline.json")):
        assert len(json.loads(path.read_text())["cases"]) == 3


def test_a_failure_shows_neither_our_frames_nor_torchs_trace_log(run_pytest):
    Path("test_bad.py").write_text(
        "import my_models, my_passes\n"
        "def test_usage(verify_pass): verify_pass(3, (), [my_passes.idle])\n"
        "def test_idle(verify_pass): verify_pass(*my_models.build(), [my_passes.idle])\n"
    )
    result = run_pytest("test_bad.py")
    result.assert_outcomes(failed=2)
    text = result.stdout.str()
    assert "should be a module or a function" in text
    assert "invocation.py" not in text and "torch.__trace" not in text


def test_a_suite_without_a_baseline_says_so(run_pytest):
    Path("vkpass.toml").write_text(case("clones"))
    assert "no baseline" in run_pytest("--collect-only").stdout.str()


def test_the_hooks_that_every_run_loads_need_no_recent_pluggy(pytestconfig):
    """pluggy 1.0 raises at the import of a plugin that passes `wrapper=True`."""
    manager = pytestconfig.pluginmanager
    hooks = manager.get_plugin("vkpass.integrations.pytest.hooks")
    own = [
        implementation
        for caller in manager.get_hookcallers(hooks)
        for implementation in caller.get_hookimpls()
        if implementation.plugin is hooks
    ]
    assert own and not any(implementation.wrapper for implementation in own)


def test_watching_under_an_old_pluggy_is_refused(run_pytest, monkeypatch):
    monkeypatch.setattr("pluggy.__version__", "1.0.0")
    assert run_pytest("--vkpass-watch").ret == pytest.ExitCode.USAGE_ERROR

import json
import sys
from pathlib import Path

import pytest

from vkpass.reporting import read_reports

COMPILE = """
import torch

def compile_with(graph_pass):
    torch._dynamo.reset()
    with torch._inductor.config.patch(post_grad_custom_post_pass=graph_pass):
        # The extern kernel needs no C++ compiler, which would take seconds.
        torch.compile(lambda x: torch.addmm(x, x, x))(torch.randn(4, 4))

def drop_bias(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default):
        node.target, node.args = torch.ops.aten.mm.default, node.args[1:]
"""

SCRIPT = """
import os, sys
import my_compile

if __name__ == "__main__":
    print(sys.argv[1:])
    os.chdir("..")
    my_compile.compile_with(my_compile.drop_bias if "wrong" in sys.argv else None)
"""

TESTS = """
import pytest
from my_compile import compile_with, drop_bias

def test_sound():
    compile_with(None)

def test_faulty():
    compile_with(drop_bias)

def test_no_compile():
    pass

def test_own_failure():
    assert 1 == 2

@pytest.fixture
def compiled():
    compile_with(drop_bias)

def test_faulty_fixture(compiled):
    pass
"""


@pytest.fixture
def script(project):
    Path("my_compile.py").write_text(COMPILE)
    Path("train.py").write_text(SCRIPT)


def test_a_script_keeps_its_arguments_and_its_stdout(cli, script):
    argv = sys.argv[:]
    run = cli("watch --seed 2 --donated z train.py -v --seed 7 --json report.json -- --html theirs")
    assert run.code == 0, run.out
    assert run.out.startswith("['-v', '--seed', '7', '--html', 'theirs']")
    [report] = read_reports("report.json")
    assert (report.seed, report.declarations) == (2, ["input 'z' is donated"])
    assert sys.argv == argv


def test_dynamo_is_judged_only_with_the_flag(cli, script):
    for flag in ("", "--eager"):
        run = cli(f"watch {flag} --json - train.py")
        names = {step["name"] for step in json.loads(run.out)["steps"]}
        assert (run.code, "codegen" in names, "dynamo" in names) == (0, True, bool(flag))


def test_a_refuted_pass_fails_the_run(cli, script):
    run = cli("watch --json - train.py wrong --pass drop_bias")
    assert run.code == 1
    [step] = json.loads(run.out)["steps"]
    assert ("drop_bias" in step["name"], step["verdict"]) == (True, "refuted")


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ("raise SystemExit(0)", 5, "not-checked"),
        ("raise SystemExit(4)", 1, "SystemExit: 4"),
        ("{}['key']", 1, "{}['key']"),
        ("raise KeyboardInterrupt", 130, "interrupted"),
    ],
)
def test_a_script_that_stops_early_is_never_ok(cli, text, code, message):
    Path("train.py").write_text(text)
    run = cli("watch train.py")
    assert run.code == code
    assert message in run.out


def test_pytest_fails_only_the_tests_whose_compile_is_refuted(run_pytest):
    Path("my_compile.py").write_text(COMPILE)
    Path("test_mine.py").write_text(TESTS)
    result = run_pytest("--vkpass-watch")
    result.assert_outcomes(passed=2, failed=2, errors=1)
    result.stdout.fnmatch_lines(["*refuted*drop_bias*", "vkpass: watched steps: 2 refuted*"])


def test_pytest_shows_a_fault_of_vkpass_that_belongs_to_no_step(run_pytest, monkeypatch):
    monkeypatch.setattr("vkpass.watching.watcher.GraphSteps", None)
    Path("my_compile.py").write_text(COMPILE)
    Path("test_mine.py").write_text(TESTS)
    result = run_pytest("--vkpass-watch")
    assert result.parseoutcomes()["failed"] > 2
    result.stdout.fnmatch_lines(["vkpass: unknown: *a fault inside vkpass*"])

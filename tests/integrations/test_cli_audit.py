import json
from pathlib import Path

import pytest

from vkpass.reporting import read_reports

PASSES = """
from tests.auditing.patterns import products

wrong, sound = products(sound=False), products(sound=True)
"""


@pytest.fixture
def audit(cli):
    Path("matchers.py").write_text(PASSES)

    def run(name, flags=""):
        result = cli(f"audit --pass matchers.py:{name} --programs 0 --json - {flags}")
        return result.code, [step["verdict"] for step in json.loads(result.out)["steps"]]

    return run


def test_a_baseline_leaves_only_what_changed(audit):
    assert audit("wrong", "--baseline known.json --update") == (0, ["refuted"])
    assert audit("wrong", "--baseline known.json") == (0, [])
    assert audit("sound", "--baseline known.json") == (0, ["tested"])
    assert audit("sound", "--baseline known.json --update") == (0, ["tested"])
    assert audit("wrong", "--baseline known.json") == (1, ["refuted"])


def test_a_suite_can_hold_an_audit(audit, cli, forked_workers):
    case = 'name = "a"\ncheck = "audit"\npasses = ["matchers.py:wrong"]\nprograms = 0\n'
    Path("vkpass.toml").write_text(f"[[case]]\n{case}")
    assert cli("ci --json report.json").code == 1
    assert [report.verdict for report in read_reports("report.json")] == ["refuted"]


@pytest.mark.parametrize("line", ["audit", "audit inductor -p my_passes.py:idle", "audit tvm"])
def test_it_needs_exactly_one_subject(cli, line):
    assert cli(line).code == 2

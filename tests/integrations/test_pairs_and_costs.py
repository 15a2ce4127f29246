"""`check rewrite`, `max_error` and costs, from the command line and in a suite."""

import json
from pathlib import Path

import pytest

from tests.integrations.project import case

pytestmark = pytest.mark.usefixtures("forked_workers")

PAIRS = """
import os

import torch


def rounded():
    return (lambda x: x * 2), (lambda x: x.half().float() * 2), (torch.randn(8, 8),)


def expanded():
    def before(x):
        return x.expand(512, -1).amax(0)

    def after(x):
        return x.repeat(int(os.environ.get("ROWS", 2)), 1).amax(0)

    return {"before": before, "after": after, "args": (torch.randn(64),), "exact": True}


def negate_in_half(graph):
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default)
    with graph.inserting_before(node):
        half = graph.call_method("half", node.args)
        node.args = (graph.call_method("float", (half,)),)
"""


@pytest.fixture(autouse=True)
def pairs(project):
    Path("pairs.py").write_text(PAIRS)


@pytest.mark.parametrize(
    "command",
    [
        "check rewrite pairs.py:rounded",
        "check compare pairs.py:rounded",
        "verify my_models.py:build --pass pairs.py:negate_in_half",
    ],
)
def test_the_bound_decides(cli, command):
    within = cli(command, "--max-error", 0.001)
    assert within.code == 0 and "error: 0.000" in within.out
    assert [cli(command, "--max-error", bound).code for bound in (1e-6, 2)] == [1, 2]


def rewrite(model, extra=""):
    text = f'[[case]]\nname = "pair"\ncheck = "rewrite"\nmodel = "pairs.py:{model}"\n{extra}'
    Path("vkpass.toml").write_text(text)


def test_a_suite_takes_the_bound(cli):
    rewrite("rounded", "max_error = 0.001")
    assert cli("ci").code == 0
    rewrite("rounded", "max_error = 1e-6")
    assert cli("ci").code == 1
    Path("vkpass.toml").write_text(case("lossy", extra="max_error = 0.1\nfuzz = 5"))
    assert cli("ci").code == 2


def test_a_baseline_holds_the_cost_unless_it_is_of_version_1(cli, monkeypatch):
    rewrite("expanded")
    assert cli("ci --update").code == 0
    monkeypatch.setenv("ROWS", "3")
    grown = cli("ci")
    assert grown.code == 1
    assert "raises peak live bytes (768 B -> 1 KiB)" in grown.out
    assert "raises bytes written" in grown.out

    path = Path("vkpass-baseline.json")
    stored = json.loads(path.read_text())
    del stored["cases"]["pair"]["passes"][0]["cost"]
    path.write_text(json.dumps({**stored, "version": 1}))
    old = cli("ci")
    assert old.code == 0 and "note:" not in old.out

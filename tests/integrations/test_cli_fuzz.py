import json
from pathlib import Path

import pytest

from tests.integrations.project import case
from vkpass.reporting import read_reports
from vkpass.results import Report

NEAR_MISS = """
import torch

def build():
    return (lambda x, y: torch.add(x, y).relu()), (torch.randn(3, 4), torch.randn(3, 4))

def swap_operands(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        node.args = node.args[::-1]  # wrong once there is an alpha
"""
LINE = "near_miss.py:build --pass near_miss.py:swap_operands"


def test_fuzz_finds_what_verify_cannot(cli):
    Path("near_miss.py").write_text(NEAR_MISS)
    assert cli(f"verify {LINE}").code == 0
    run = cli(f"fuzz {LINE} --programs 100 --timeout 60 --reproducers found --json -")
    assert (run.code, json.loads(run.out)["verdict"]) == (1, "refuted")
    assert list(Path("found").glob("test_*.py"))


@pytest.mark.parametrize("flags", ["verify --no-shrink", "fuzz --keep-going --programs 2 -j 2"])
def test_the_flags_for_searching_and_shrinking_are_taken(cli, flags):
    assert cli(f"{flags} my_models.py:build --pass my_passes.py:subtract").code == 1


def test_a_case_with_a_fuzz_budget_searches_too(cli, forked_workers):
    Path("near_miss.py").write_text(NEAR_MISS)
    text = case("c", "swap_operands", "fuzz = 100")
    Path("vkpass.toml").write_text(
        text.replace("my_models", "near_miss").replace("my_passes", "near_miss")
    )
    assert cli("ci --json report.json").code == 1
    assert [(r.name, r.ok) for r in read_reports("report.json")] == [
        ("c", True),
        ("c[fuzz]", False),
    ]


STATEFUL = """
import torch

CACHES = {}

def build():
    CACHES["keys"] = torch.zeros(2)
    return torch.sin, (torch.randn(2),)

def comparison():
    return {"reference": torch.sin, "candidate": torch.sin, "args": build()[1]}
"""


@pytest.mark.parametrize(
    "line",
    [
        "verify stateful.py:build --pass cleanup --allow-unchanged",
        "fuzz stateful.py:build --pass cleanup --allow-unchanged --programs 2",
        "check compare stateful.py:comparison",
    ],
)
def test_state_is_named_by_a_spec_and_read_once_the_model_is_built(cli, line):
    Path("stateful.py").write_text(STATEFUL)
    run = cli(f"{line} --state stateful.py:CACHES --json -")
    assert run.code == 0 and "CACHES['keys']" in json.loads(run.out)["declarations"][0]
    assert cli(f"{line} --state stateful.py:build").code == 2


@pytest.mark.parametrize("check", ["memory", "triton", "determinism"])
def test_backward_is_passed_on_only_if_it_is_given(cli, monkeypatch, check):
    seen = []

    def spy(*_, **options):
        seen.append(options)
        return Report(check)

    monkeypatch.setattr(f"vkpass.check_{check}", spy)
    for flag in ("", "--backward", "--no-backward"):
        cli(f"check {check} my_models.py:build {flag}")
    assert seen == [{}, {"backward": True}, {"backward": False}]

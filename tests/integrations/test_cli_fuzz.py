import json
from pathlib import Path

import pytest

from tests.integrations.project import case
from vkpass.reporting import read_reports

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

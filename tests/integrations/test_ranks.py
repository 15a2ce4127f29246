"""`verify_ranks` from the command line and in a suite."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("forked_workers")

PARALLEL = """
import torch
import torch.distributed as dist

from tests.ranks.test_inputs import biased, folded


def build(rank, world_size, rows=6):
    return biased, (torch.randn(rows, 4), torch.zeros(4))
"""
COMMAND = "verify parallel.py:build --pass parallel.py:folded"
CASE = '[[case]]\nname = "tp"\nmodel = "parallel.py:build"\npasses = ["parallel.py:folded"]\n'


@pytest.fixture(autouse=True)
def parallel(project):
    Path("parallel.py").write_text(PARALLEL)


def test_the_command_line_judges_all_ranks(cli):
    assert cli(f"{COMMAND} --world-size 3 --arg rows=2 --json report.json").code == 0
    assert '"world_size": "3"' in Path("report.json").read_text()
    assert cli(f"{COMMAND} --world-size 2 --per-rank bias --html report.html").code == 1


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{COMMAND} --world-size 1000", "128"),
        (COMMAND, "--world-size"),
        (f"{COMMAND} --per-rank bias", "--world-size"),
        (f"{COMMAND} --world-size 2 --reproducers found", "--reproducers"),
        ("verify silu-mul --pass cleanup --world-size 2", "(rank, world_size)"),
    ],
)
def test_a_bad_command_names_its_cause(cli, line, named):
    result = cli(line)
    assert result.code == 2 and named in result.err


def test_a_case_is_held_to_its_baseline(cli):
    Path("vkpass.toml").write_text(CASE + "world_size = 2\n")
    assert cli("ci --update").code == 0
    assert "reduce" in json.dumps(json.loads(Path("vkpass-baseline.json").read_text()))
    Path("vkpass.toml").write_text(CASE + 'world_size = 2\nper_rank = ["bias"]\n')
    assert cli("ci").code == 1


@pytest.mark.parametrize(
    "keys", ["world_size = 0", "world_size = 2\nfuzz = 5", 'replicated = ["x"]']
)
def test_a_bad_case_stops_the_suite(cli, keys):
    Path("vkpass.toml").write_text(CASE + keys)
    result = cli("ci")
    assert result.code == 2 and keys.partition(" ")[0] in result.err

"""Tensor-parallel models with no weights, and models whose ranks repeat a layer."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import vkpass
from tests.cases.ranks import sequence_parallel_keeps_first_rows as sharding
from tests.ranks.programs import all_reduce, aten, calls
from vkpass.models import decoder
from vkpass.passes.sequence_parallel import SequenceParallel

# The vocabulary makes the graph too large to run whole.
LARGE = partial(decoder.llama_70b, layers=2, width=512, mlp_width=1024, heads=8, tokens=8)


def spoilt(edit):
    def sequence_parallel(graph):
        SequenceParallel()(graph)
        edit(graph)

    return sequence_parallel


def first_rows(graph):
    (own_rows,) = calls(graph, aten.narrow)
    own_rows.update_arg(2, 0)


def late_epsilon(graph):
    if dist.get_rank() == 1:
        [node for node in graph.nodes if "eps" in node.kwargs][-2].update_kwarg("eps", 1e-2)


@pytest.mark.parametrize("stage", ["aten", "functional"])
def test_a_residual_that_stays_sharded_is_cut_into_regions(stage):
    report = vkpass.verify_ranks(LARGE, ["sequence-parallel"], stage=stage)
    assert report.ok and report.steps[0].notes[0].startswith("regions: 4 changed")


@pytest.mark.parametrize(("fault", "stage"), [(first_rows, "aten"), (late_epsilon, "functional")])
def test_a_fault_is_refuted_with_no_weights(fault, stage):
    assert vkpass.verify_ranks(LARGE, [spoilt(fault)], stage=stage).verdict == "refuted"


class Residual(nn.Module):
    """Every rank computes the same residual, through a linear layer of its own."""

    def __init__(self, rank, depth):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(*(m for _ in range(depth) for m in (nn.Tanh(), nn.Linear(6, 6))))
        self.weight = nn.Parameter(torch.randn(2, 6, 6)[rank].clone())

    def forward(self, x):
        return (all_reduce(x @ self.weight) + self.stem(x)).sin()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_ranks_copies_of_a_layer_are_not_taken_for_independent(device):
    def build(rank, world_size):
        return Residual(rank, 6).to(device), (torch.randn(8, 6).to(device),)

    vkpass.verify_ranks(build, [sharding.sound]).assert_ok()
    assert vkpass.verify_ranks(build, [sharding.faulty]).verdict == "refuted"

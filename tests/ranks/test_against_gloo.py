"""Each collective means in the joined graph what it does between real gloo processes."""

import warnings

import pytest
import torch

from tests.ranks import collectives
from vkpass.compat.core import pytree
from vkpass.ranks.check import captured_ranks
from vkpass.ranks.rounds import rounds
from vkpass.results import Report


@pytest.fixture(scope="module")
def folder(launch):
    return launch("tests.ranks.collectives", 3)


def simulated(names, size):
    """For each rank, the tensors that these programs return."""

    def build(rank, world_size):
        programs = collectives.programs()
        return lambda x: [programs[name](x) for name in names], (collectives.example(rank),)

    with captured_ranks(build, size, (), Report("test")) as (members, options):
        next(rounds(members, options)).answer()
    return [member.answers[0].returned for member in members]


@pytest.mark.parametrize("size", [2, 3])
def test_every_collective_gives_what_gloo_gives(folder, size):
    real = [torch.load(folder / f"{rank} of {size}.pt") for rank in range(size)]
    names = list(real[0])
    assert len(names) >= 30
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated some of these names
        found = simulated(names, size)
    for rank, (expected, actual) in enumerate(zip(real, found, strict=True)):
        leaves = [(name, t) for name in names for t in pytree.tree_leaves(expected[name])]
        for (name, tensor), other in zip(leaves, actual, strict=True):
            assert tensor.dtype == other.dtype and torch.equal(tensor, other), (name, rank)
            assert not tensor.numel() or tensor.stride() == other.stride(), (name, rank)

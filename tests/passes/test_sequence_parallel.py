"""The shipped `sequence-parallel` pass and the tensor-parallel decoder."""

from functools import partial

import pytest
import torch

import vkpass
from tests.ranks.programs import all_reduce, c10d
from vkpass.models import decoder, ops
from vkpass.ranks.check import captured_ranks
from vkpass.ranks.rounds import rounds
from vkpass.results import Report

norm = ops.op("fused_add_rms_norm", "torch")


def chained(x, residual, weight):
    residual = residual * 2
    for _ in range(2):
        norm(x := all_reduce(x.sin()), residual, weight, 1e-5)
    return x


def residual_returned(x, residual, weight):
    norm(x := all_reduce(x), residual, weight, 1e-5)
    return x, residual


def residual_viewed(x, residual, weight):
    first = (residual := residual * 2)[0]
    norm(x := all_reduce(x), residual, weight, 1e-5)
    return x + first


def sum_read_first(x, residual, weight):
    read = (x := all_reduce(x)).sin()
    norm(x, residual, weight, 1e-5)
    return x + read


def verify(model, tokens=6, **options):
    def build(rank, world_size):
        x = torch.randn(tokens, 8)
        torch.manual_seed(0)
        return model, (x, torch.randn(tokens, 8), torch.randn(8))

    return vkpass.verify_ranks(build, ["sequence-parallel"], world_size=3, **options)


@pytest.mark.parametrize("stage", ["aten", "functional"])
@pytest.mark.parametrize(
    ("model", "tokens", "gathers"),
    [(chained, 6, 2), (residual_returned, 6, 2), (residual_viewed, 2, 2)],
)
def test_the_residual_is_gathered_only_where_it_is_read(model, tokens, gathers, stage):
    expect = [
        vkpass.absent(c10d.all_reduce),
        vkpass.count(c10d.all_gather_into_tensor, after=gathers),
    ]
    verify(model, tokens, stage=stage, expect=expect).assert_ok()


def test_it_holds_at_any_number_of_tokens_and_adds_no_guard():
    report = verify(chained, stage="functional", dynamic=True)
    assert report.ok and not report.all_findings


def test_a_sum_with_another_reader_is_left_alone():
    assert verify(sum_read_first).verdict == "unchanged"


def test_it_needs_the_residual_to_be_equal_on_all_ranks():
    assert verify(chained, per_rank=["residual"]).verdict == "refuted"


@pytest.mark.parametrize("world_size", [2, 4])
def test_the_ranks_of_the_decoder_compute_what_one_rank_does(world_size):
    build = partial(decoder.build, layers=1, dtype="float64")
    model, args = build()
    with captured_ranks(build, world_size, (), Report("test")) as (members, options):
        next(rounds(members, options)).answer()
    for member in members:
        torch.testing.assert_close(member.answers[0].returned[0], model(*args))


def test_the_heads_must_divide_among_the_ranks():
    with pytest.raises(vkpass.UsageError, match="heads"):
        decoder.build(0, 3)

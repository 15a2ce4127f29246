"""Which inputs stay equal on all ranks, and what `verify_ranks` refuses."""

import pytest
import torch
import torch.distributed as dist

import vkpass
from tests.ranks.programs import all_reduce, becomes, dropping, kinds, on_rows, world
from vkpass.ranks.check import MOST_RANKS


def biased(x, bias):
    return all_reduce(x) + bias


folded = becomes(lambda x, bias: all_reduce(x if dist.get_rank() else x + bias))
"""Right only if every rank has the same bias."""


def with_bias(make):
    return lambda rank, world_size: (biased, (torch.randn(6, 4), make(rank)))


def test_an_equal_input_stays_equal_and_is_listed():
    report = vkpass.verify_ranks(with_bias(lambda rank: torch.arange(4.0)), [folded])
    assert report.ok and [line.rpartition(": ")[2] for line in report.declarations] == ["bias"]


def test_an_input_that_differs_is_not_listed():
    report = vkpass.verify_ranks(with_bias(lambda rank: torch.randn(4)), [folded])
    assert kinds(report) == {"value"} and not report.declarations


def test_declarations_overrule_the_example():
    zeros, drawn = with_bias(lambda rank: torch.zeros(4)), with_bias(lambda rank: torch.randn(4))
    assert kinds(vkpass.verify_ranks(zeros, [folded], per_rank=["bias"])) == {"value"}
    vkpass.verify_ranks(drawn, [folded], replicated=[1]).assert_ok()


def test_an_input_may_be_equal_within_a_subgroup():
    report = vkpass.verify_ranks(
        with_bias(lambda rank: torch.full((4,), rank // 2.0)), [folded], world_size=4
    )
    assert kinds(report) == {"value"} and len(report.declarations) == 2


def test_a_broadcast_in_build_makes_a_weight_equal():
    def shared(rank):
        dist.broadcast(bias := torch.randn(4), 0)
        return bias

    vkpass.verify_ranks(with_bias(shared), [folded]).assert_ok()


def test_each_rank_writes_its_own_copy_of_an_equal_input():
    def build(rank, world_size):
        return lambda x, total: total.add_(all_reduce(x)).sin(), (torch.randn(4), torch.ones(4))

    def update(writes):
        def program(x, total):
            new = total + all_reduce(x)
            return (total.copy_(new) if writes() else new).sin()

        return [becomes(program)]

    vkpass.verify_ranks(build, update(lambda: True)).assert_ok()
    assert kinds(vkpass.verify_ranks(build, update(lambda: dist.get_rank() == 0))) == {"mutation"}


def after_a_break(first, make):
    def build(rank, world_size):
        group = world()

        def model(x):
            y = first(x)
            torch._dynamo.graph_break()
            return all_reduce(y, "max", group)

        return model, (make(4),)

    return build


def test_what_an_earlier_graph_computes_is_equal_only_if_it_must_be():
    def found(first, make, **options):
        build = after_a_break(first, make)
        return kinds(vkpass.verify_ranks(build, [dropping("max")], stage="post_grad", **options))

    assert not found(torch.sin, torch.zeros)
    assert found(torch.sin, torch.zeros, per_rank=["x"]) == {"value"}
    assert found(lambda x: x.add_(1), torch.zeros, per_rank=["x"]) == {"value"}
    assert found(lambda x: x.isinf().any().float(), torch.randn) == {"value"}


def test_a_graph_is_judged_again_when_it_gets_inputs_that_differ():
    def build(rank, world_size):
        group = world()

        def largest(x):
            return all_reduce(x, "max", group)

        model = torch.compiler.disable(lambda a, b: (largest(a), largest(b)), recursive=False)
        return model, (torch.arange(4.0), torch.randn(4))

    assert kinds(vkpass.verify_ranks(build, [dropping("max")], stage="post_grad")) == {"value"}


class AveragesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return all_reduce(x)

    @staticmethod
    def backward(ctx, gradient):
        return all_reduce(gradient, "avg")


def test_the_tangents_can_be_declared():
    def build(rank, world_size):
        return lambda x: AveragesItsGradient.apply(x), (torch.randn(4, requires_grad=True),)

    def found(**options):
        return kinds(vkpass.verify_ranks(build, [dropping("avg")], backward=True, **options))

    assert not found()
    assert found(per_rank=["tangents"]) == {"gradient"}


def test_with_no_weights_what_is_reduced_is_not_guessed_to_be_equal():
    def build(rank, world_size):
        return lambda x: all_reduce(x, "max") + x, (torch.empty(4, device="meta"),)

    assert kinds(vkpass.verify_ranks(build, [dropping("max")])) == {"value"}


def test_the_report_says_if_no_input_differs():
    def notes(make):
        return vkpass.verify_ranks(lambda *_: (all_reduce, (make(4),)), [dropping("max")]).notes

    assert "per_rank=" in notes(torch.ones)[0] and not notes(torch.randn)


@pytest.mark.parametrize("world_size", [0, -1, 2.0, True, MOST_RANKS + 1, 10**9])
def test_a_bad_world_size_is_refused_before_anything_is_built(world_size):
    with pytest.raises(vkpass.UsageError, match=str(MOST_RANKS)):
        vkpass.verify_ranks(pytest.fail, [folded], world_size=world_size)


@pytest.mark.parametrize(
    ("build", "options", "named"),
    [
        (torch.nn.ReLU(), {}, "world_size"),
        (lambda: None, {}, "world_size"),
        (lambda rank, world_size: torch.nn.ReLU(), {}, "model, args"),
        (on_rows(all_reduce), {"replicated": ["y"]}, "'y'"),
        (on_rows(all_reduce), {"replicated": ["x"], "per_rank": [0]}, "both"),
    ],
)
def test_a_bad_request_names_its_cause(build, options, named):
    with pytest.raises(vkpass.UsageError, match=named):
        vkpass.verify_ranks(build, [folded], **options)
    assert not dist.is_initialized()


def test_a_model_that_hangs_without_the_pass_is_unknown():
    model = on_rows(lambda x: all_reduce(x) if dist.get_rank() else x + 1)
    assert vkpass.verify_ranks(model, [becomes(lambda x: x * 2)]).verdict == "unknown"

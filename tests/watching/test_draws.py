"""The compiled result of a graph that draws random numbers."""

import pytest
import torch
import torch.nn.functional as F

import vkpass
from tests.watching.compiling import (
    aten,
    lowered_as,
    named,
    refutation,
    watched,
    waves,
    wrong_softplus,
)


def test_a_fault_beside_a_random_draw_is_refuted():
    def model(x, y):
        return F.dropout(x), y.sin()

    with lowered_as(aten.sin.default, aten.cos.default), vkpass.watch(["codegen"]) as watcher:
        torch.compile(model)(*waves())
    assert named(watcher.report, "refuted") == ["codegen"]


def test_a_fault_behind_dropout_is_refuted_and_its_script_draws_alike():
    def model(x, y):
        return F.dropout(F.softplus(F.dropout(x.T, 0.2)) * y.T, 0.2)

    for settings in ({}, {"fallback_random": True}):
        report = watched(model, waves(grad=True), settings, backward=True)
        assert report.ok and "not compared" not in str(report), str(report)
    with wrong_softplus():
        step, finding = refutation(watched(model, waves(grad=True)))
        assert step.name == "decomposition" and "softplus" in finding.node_name


def test_a_wrong_kernel_behind_dropout_is_refuted():
    with lowered_as(aten.sin.default, aten.cos.default), vkpass.watch() as watcher:
        torch.compile(lambda x: F.dropout(x).sin())(waves(grad=True)[0])
    assert named(watcher.report, "refuted") == ["codegen"]


def test_the_first_line_says_that_other_draws_were_not_compared():
    report = watched(lambda x, y: x * torch.randint_like(y, 9), waves())
    assert report.ok and "not compared" in str(report).splitlines()[0]


def test_the_first_line_says_that_a_written_input_was_not_compared():
    def model(x, y):
        x.add_(torch.randint_like(y, 9))
        return y + 1

    report = watched(model, waves())
    assert report.ok and "not compared" in str(report).splitlines()[0]


def test_the_numbers_of_a_cpu_kernel_are_repeated():
    def run(function):
        with vkpass.watch() as watcher:
            torch.compile(function)(*waves())
        return watcher.report

    report = run(lambda x, y: F.dropout(x, 0.3) * torch.rand_like(y) + torch.randn(8))
    assert report.ok and "not compared" not in str(report), str(report)
    with lowered_as(aten.sin.default, aten.cos.default):
        assert named(run(lambda x, y: (x + torch.randn_like(y)).sin()), "refuted") == ["codegen"]


@pytest.mark.parametrize("draw", [F.dropout, lambda x: x * torch.randint_like(x, 9)])
def test_a_fault_behind_the_draws_of_eager_mode_is_refuted(draw):
    def run():
        return watched(lambda x: draw(F.softplus(x)), waves()[:1], {"fallback_random": True})

    assert run().ok
    with wrong_softplus():
        assert named(run(), "refuted") == ["decomposition"]


def test_a_draw_in_backward_raises_no_alarm():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad + torch.randn_like(grad)

    report = watched(lambda x: Noisy.apply(x), waves(grad=True)[:1], backward=True)
    assert report.ok and "not compared" in str(report).splitlines()[0]


def test_an_unknown_draw_does_not_hide_a_fault_behind_a_known_mask():
    def model(x, y):
        return F.dropout(F.softplus(x)), torch.rand_like(y, dtype=torch.bfloat16)

    assert watched(model, waves(grad=True)).ok
    with wrong_softplus():
        assert named(watched(model, waves(grad=True)), "refuted") == ["decomposition"]

"""A watch is ok only about the calls that the user made, at their own sizes."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import vkpass
from tests.regions.region_models import blocked_silu, replacing
from tests.watching.compiling import (
    POST,
    aten,
    commute,
    decomposed,
    no_code_generation,
    watched,
    wrong_softplus,
)
from vkpass.watching import budgets


def fusing(skips):
    def fuse(graph):
        for node in list(graph.nodes):
            if node.target is F.silu:
                node.target, node.args, node.kwargs = blocked_silu, (node.args[0], skips), {}
            elif node.target is aten.mul.Tensor:
                node.target, node.args = blocked_silu, (node.args[0], skips)
        graph.eliminate_dead_code()

    return fuse


def gate(x):
    return x * x.sigmoid()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("skips", "verdict"), [(False, "tested"), (True, "refuted")])
def test_the_last_row_of_a_large_call_is_compared(skips, verdict):
    report = watched(gate, [noise(1025, 2048)], {POST: fusing(skips)}, passes=["fuse"])
    assert report.verdict == verdict


@pytest.mark.parametrize(("skips", "verdict"), [(False, "tested"), (True, "refuted")])
@pytest.mark.parametrize("hook", [POST, "joint_custom_post_pass", "pre_grad_custom_pass"])
@pytest.mark.parametrize("deep", [False, True])
def test_a_later_call_at_other_sizes_is_judged(monkeypatch, deep, hook, skips, verdict):
    if deep:
        monkeypatch.setattr(budgets, "BUDGET", replace(budgets.BUDGET, input_bytes=0))
    compiled = torch.compile(F.silu if hook.startswith("pre") else gate, dynamic=True)
    settings = config.patch({hook: fusing(skips)})
    with no_code_generation(), settings, vkpass.watch(passes=["fuse"]) as watcher:
        compiled(noise(4, 8))
        assert watcher.report.ok
        compiled(noise(257, 8))
    assert watcher.report.verdict == verdict


def test_generated_code_reports_its_later_calls_too():
    compiled = torch.compile(gate, dynamic=True)
    with config.patch({POST: fusing(skips=True)}), vkpass.watch(passes=["fuse"]) as watcher:
        results = [compiled(noise(rows, 8)) for rows in (4, 257)]
    assert not results[1][-1].any()
    assert watcher.report.verdict == "refuted"


@pytest.mark.parametrize("hook", [POST, "joint_custom_post_pass"])
def test_training_at_several_sizes_raises_no_alarm(hook):
    compiled = torch.compile(
        torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU()), dynamic=True
    )
    with no_code_generation(), config.patch({hook: commute}), vkpass.watch() as watcher:
        for rows in (4, 9, 33, 9):
            compiled(noise(rows, 8)).sum().backward()
    assert watcher.report.ok, watcher.report
    tested = [step for step in watcher.report.steps if step.verdict == "tested"]
    assert {sum("later call" in run for run in step.runs) for step in tested} == {2}


@pytest.mark.parametrize("wrong", [False, True])
def test_the_call_after_one_that_raised_is_judged(wrong):
    compiled = torch.compile(lambda x, rows: F.softplus(x[rows]))
    with wrong_softplus() if wrong else no_code_generation(), vkpass.watch() as watcher:
        with pytest.raises(IndexError):
            compiled(noise(4, 8), torch.tensor([99]))
        compiled(noise(4, 8), torch.tensor([1]))
    assert watcher.report.verdict == ("refuted" if wrong else "tested")


@pytest.mark.parametrize("wrong", [False, True])
def test_the_call_after_a_warm_up_on_zeros_is_judged(wrong):
    compiled = torch.compile(lambda x: x.tanh())
    compiling = decomposed(aten.tanh.default, torch.sin) if wrong else no_code_generation()
    with compiling, vkpass.watch() as watcher:
        for x in (torch.zeros(4, 8), torch.zeros(4, 8), noise(4, 8), noise(4, 8) + 1):
            compiled(x)
    assert watcher.report.verdict == ("refuted" if wrong else "tested")
    (codegen,) = [step for step in watcher.report.steps if step.name == "codegen"]
    assert codegen.runs.count("a later call") == (0 if wrong else 1)


CACHE = torch.zeros(8)


@torch.library.custom_op("watch_test::remember", mutates_args=())
def remember(x: torch.Tensor, row: int) -> torch.Tensor:
    CACHE.copy_(x[row])
    return x.clone()


remember.register_fake(lambda x, row: torch.empty_like(x))


@pytest.mark.parametrize(("row", "verdict"), [(-4, "tested"), (1, "refuted")])
def test_state_outside_the_arguments_is_compared_and_left_alone(row, verdict):
    def other_row(graph):
        (node,) = graph.find_nodes(op="call_function", target=torch.ops.watch_test.remember.default)
        node.update_arg(1, row)

    x = noise(4, 8)
    report = watched(lambda x: remember(x, 0), [x], {POST: other_row}, passes=[POST], state=[CACHE])
    assert report.verdict == verdict
    assert torch.equal(CACHE, x[row])


def test_a_backward_graph_that_is_compiled_after_the_block_is_not_ok():
    with no_code_generation():
        with vkpass.watch() as watcher:
            loss = torch.compile(gate)(noise(4, 8).requires_grad_()).sum()
        assert watcher.report.ok
        loss.backward()
    assert watcher.report.verdict == "unknown"


@pytest.mark.parametrize(("flips", "verdict"), [(2, "tested"), (1, "refuted")])
def test_the_indices_of_a_subgraph_are_not_all_alike(flips, verdict):
    def program(x, picks):
        return torch.cond(x.sum() > 0, lambda x, i: x[i], lambda x, i: x[:3].sin(), (x, picks))

    def select(call, x, indices):
        (index,) = indices
        for _ in range(flips):
            index = call(aten.flip.default, index, [0])
        return call(aten.index.Tensor, x, [index])

    args = noise(6, 8), torch.tensor([0, 2, 5])
    report = watched(program, args, {POST: replacing(aten.index.Tensor, select)}, passes=[POST])
    assert report.verdict == verdict, report

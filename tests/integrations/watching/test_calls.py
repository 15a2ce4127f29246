"""A watch is ok only about the calls that the user made, at their own sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import vkpass
from tests.checks.region_models import blocked_silu, replacing
from tests.integrations.compiling import POST, aten, no_code_generation, watched
from vkpass.integrations.watching import judging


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
        monkeypatch.setattr(judging, "LIGHT_BYTES", 0)
    compiled = torch.compile(F.silu if hook.startswith("pre") else gate, dynamic=True)
    settings = config.patch({hook: fusing(skips)})
    with no_code_generation(), settings, vkpass.watch(passes=["fuse"]) as watcher:
        compiled(noise(4, 8))
        assert watcher.report.ok
        compiled(noise(257, 8))
    assert watcher.report.verdict == verdict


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

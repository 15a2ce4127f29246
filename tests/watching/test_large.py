"""Graphs whose inputs are too large to copy."""

import pytest
import torch
from torch._inductor import config, pattern_matcher

import vkpass
from tests.watching.compiling import (
    POST,
    aten,
    commute,
    named,
    sin_to_cos,
    step_named,
    swap,
    watched,
)
from vkpass.numeric.settings import Budget
from vkpass.regions.confirming import Confirmer
from vkpass.watching import steps

WIDTH = 1500


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)


def test_large_inputs_are_neither_copied_nor_left_unchecked(linear, monkeypatch):
    x = torch.randn(2, WIDTH)
    report = watched(lambda x: linear(x).sin() * x, [x], {POST: sin_to_cos})
    assert named(report, "refuted") == [f"{POST}: sin_to_cos"]
    monkeypatch.setattr("vkpass.judging.methods.examine", None)
    assert watched(lambda x: linear(x).sin() * x, [x], {POST: commute}).ok


def test_an_output_that_becomes_an_input_is_refuted(linear):
    def drop_maximum(graph):
        (twice,) = graph.find_nodes(op="call_function", target=aten.maximum.default)
        twice.replace_all_uses_with(twice.args[0])
        graph.erase_node(twice)

    def judged(hook):
        with config.patch({POST: hook}), vkpass.watch() as watcher:
            torch.compile(lambda x: (linear(x), x.maximum(x)))(torch.randn(2, WIDTH))
        return step_named(watcher.report, hook.__name__)

    assert judged(drop_maximum).findings[0].kind == "aliasing"
    assert judged(swap(aten.maximum.default, aten.minimum.default)).verdict.clean


def test_a_lowering_pattern_is_judged_by_its_generated_code(linear):
    def run(handler):
        matcher = pattern_matcher.PatternMatcherPass()
        pattern = pattern_matcher.CallFunction(aten.sin.default, pattern_matcher.Arg())
        pattern_matcher.register_lowering_pattern(pattern, pass_dict=matcher)(handler)
        with config.patch({POST: lambda graph: matcher.apply(graph)}), vkpass.watch() as watcher:
            torch.compile(lambda x: linear(x).sin())(torch.randn(2, WIDTH))
        return step_named(watcher.report, handler.__name__).verdict

    def lower_right(match, x):
        return torch._inductor.lowering.lowerings[aten.sin.default](x)

    def lower_wrong(match, x):
        return x

    assert (run(lower_right), run(lower_wrong)) == ("tested", "refuted")


@pytest.mark.parametrize("region", ["too large", "not confirmed"])
def test_many_16_bit_layers_hide_no_fault_that_regions_leave_open(monkeypatch, region):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 64).bfloat16().requires_grad_(False) for _ in range(8)]

    def model(x):
        for layer in layers:
            x = x + layer(x).sin() * 0.5
        return x

    def scale_a_little(graph):
        graph.find_nodes(op="call_function", target=aten.mul.Tensor)[3].update_arg(1, 0.51)

    def halve_by_division(graph):
        node = graph.find_nodes(op="call_function", target=aten.mul.Tensor)[3]
        node.target, node.args = aten.div.Tensor, (node.args[0], 2)

    limits = {"region_elements": 0} if region == "too large" else {"confirm_bytes": 0}
    monkeypatch.setattr(steps, "budget_for", lambda _: Budget(input_bytes=0, **limits))
    monkeypatch.setattr(Confirmer, "_judge", lambda *_: "its integer inputs are not known")
    args = [torch.randn(8, 64).bfloat16()]
    for hook, verdict in ((scale_a_little, "refuted"), (halve_by_division, "tested")):
        assert watched(model, args, {POST: hook}, passes=[POST]).verdict == verdict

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

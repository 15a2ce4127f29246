"""Each kind of graph is judged, on the inputs of its call."""

import pytest
import torch
from torch._inductor import compile_fx, config

import vkpass
from tests.watching.compiling import (
    POST,
    aten,
    no_code_generation,
    sin_to_cos,
    step_named,
    swap,
    watched,
    wave,
    waves,
)


def test_a_pre_grad_hook_is_judged_with_its_gradients():
    def detach(graph):
        (node,) = graph.find_nodes(op="call_method", target="clone")
        node.target = "detach"

    def program(x, y):
        return x.clone() * y

    settings = {"pre_grad_custom_pass": detach}
    assert watched(program, waves(), settings).ok
    step = step_named(watched(program, waves(grad=True), settings), "detach")
    assert (step.graph, step.findings[0].kind) == ("pre_grad", "gradient")


def test_a_backward_graph_is_judged_on_its_real_tangents():
    report = watched(
        wave, waves(grad=True), {POST: swap(aten.cos.default, aten.sin.default)}, backward=True
    )
    (step,) = [step for step in report.steps if step.verdict == "refuted"]
    assert (step.graph, step.findings[0].kind) == ("backward", "gradient")
    assert step.findings[0].counterexample.inputs[-1].eq(1).all()
    assert step_named(report, "partitioner").verdict.clean


def test_a_fault_that_only_the_real_inputs_reach_is_found():
    def program(x, y):
        return torch.where(x > 1e9, y.sin(), y)

    x, y = waves()
    x[1, 1] = 2e9
    step = step_named(watched(program, (x, y), {POST: sin_to_cos}), "sin_to_cos")
    assert step.verdict == "refuted"
    assert step.findings[0].counterexample.trial == "given inputs"


def test_the_inputs_are_judged_as_they_were_before_the_call():
    def program(x):
        x.sin_()

    x = waves()[0]
    original = x.clone()
    step = step_named(watched(program, (x,), {POST: sin_to_cos}), "sin_to_cos")
    assert torch.equal(step.findings[0].counterexample.inputs[0], original)


def test_a_branch_of_cond_is_a_graph_of_its_own():
    def program(x, y):
        return torch.cond(x.sum() > 1e9, wave, lambda a, b: a + b, (x, y))

    report = watched(program, waves(), {POST: sin_to_cos})
    refuted = [step.graph for step in report.steps if step.verdict == "refuted"]
    assert refuted == ["forward/true_graph_0"]


@pytest.mark.parametrize("prepack", [False, True])
def test_freezing_is_judged_on_the_real_weights_and_raises_no_alarm(prepack):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(2, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.Linear(4, 4)
    settings = {"freezing": True, "cpp.weight_prepack": prepack}
    with torch.no_grad(), config.patch(settings), vkpass.watch() as watcher:
        torch.compile(torch.nn.Sequential(*layers).eval())(torch.randn(1, 2, 4, 4))
    assert watcher.report.ok, watcher.report
    assert "no run gave a finite result" not in str(watcher.report)
    step = step_named(watcher.report, "freezing_passes: binary_folding")
    assert (step.graph, step.verdict) == ("frozen", "tested")


def test_each_compile_numbers_its_graphs():
    def program(x, y):
        x = x.sin()
        torch._dynamo.graph_break()
        return x * y

    graphs = {step.graph for step in watched(program, waves()).steps}
    assert {"joint", "forward", "joint 2", "forward 2"} <= graphs


def test_a_graph_that_is_never_called_is_judged_on_made_up_inputs():
    module = torch.fx.symbolic_trace(lambda x, y: (wave(x, y),))
    with no_code_generation(), vkpass.watch() as watcher:
        compile_fx.compile_fx(module, waves(), config_patches={POST: sin_to_cos})
    step = step_named(watcher.report, "sin_to_cos")
    assert step.verdict == "refuted" and "never called" in step.notes[-1]


def test_a_watch_that_sees_no_compile_is_not_ok():
    assert watched(wave, waves(), compile={"backend": "eager"}).verdict == "unknown"

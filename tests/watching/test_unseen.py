"""Passes that Inductor runs off its usual path."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import compile_fx, config
from torch._inductor.fx_passes import pre_grad
from torch.utils.checkpoint import checkpoint

import vkpass
from tests.watching.compiling import POST, commute, named, sin_to_cos, swap, watched, wave, waves
from vkpass.compat import pipeline

HOOKS = [(sin_to_cos, "refuted"), (commute, "tested")]


@pytest.mark.parametrize(("edit", "verdict"), HOOKS)
@pytest.mark.parametrize("grad", [False, True])
def test_the_joint_pass_of_aot_autograd_is_judged(grad, edit, verdict):
    def hook(module, inputs):
        edit(module.graph)
        module.recompile()
        return module

    with torch._functorch.config.patch(joint_custom_pass=hook):
        report = watched(wave, waves(grad))
    steps = [step for step in report.steps if step.name.startswith("joint_custom_pass")]
    if grad or steps:  # AOTAutograd may skip it for inference
        assert [step.verdict.clean for step in steps] == [verdict == "tested"]
        assert report.verdict == verdict


@pytest.mark.parametrize(("edit", "verdict"), HOOKS)
def test_a_backend_that_calls_the_inner_compile_is_watched(edit, verdict):
    backend = aot_autograd(fw_compiler=compile_fx.compile_fx_inner)
    with config.patch({POST: edit}), vkpass.watch() as watcher:
        torch.compile(wave, backend=backend)(*waves())
    assert watcher.report.verdict == verdict
    assert "codegen" in named(watcher.report, "tested")
    assert "aot_autograd" not in watcher.report.options["judged"]


@pytest.mark.parametrize(("method", "verdict"), [("cos", "refuted"), ("sin_", "tested")])
@pytest.mark.parametrize("take", [lambda module: module, copy.deepcopy], ids=["in place", "copy"])
def test_what_a_backend_does_before_inductor_is_judged(take, method, verdict):
    def editing(module, inputs):
        module = take(module)
        module.graph.find_nodes(op="call_method", target="sin")[0].target = method
        module.recompile()
        return compile_fx.compile_fx(module, inputs)

    report = watched(lambda x, y: (x * y).sin(), waves(), compile={"backend": editing}, eager=True)
    assert report.verdict == verdict and "dynamo" in named(report, "tested")
    assert named(report, "refuted") == ["backend: editing"] * (verdict == "refuted")


def test_a_backend_may_compile_another_graph_inside_a_wrapper():
    def negating_twice(module, inputs):
        module = copy.deepcopy(module)
        module.graph.find_nodes(op="call_function", target=torch.neg)[0].target = torch.clone
        module.recompile()
        compiled = compile_fx.compile_fx(module, inputs)
        return lambda *args: [-result for result in compiled(*args)]

    assert watched(lambda x: torch.neg(x), waves()[:1], compile={"backend": negating_twice}).ok


@pytest.mark.parametrize(
    ("op", "verdict"), [(torch.detach, "refuted"), (torch.alias_copy, "tested")]
)
def test_gradients_are_compared_through_inductors_own_pre_grad_passes(op, verdict):
    def fuse_fx(module, inputs):
        swap(torch.clone, op)(module.graph)
        module.recompile()
        return module

    with mock.patch.object(pre_grad, "fuse_fx", fuse_fx):
        report = watched(lambda x, y: torch.clone(x) * y, waves(grad=True), passes=["fuse_fx"])
    assert report.verdict == verdict
    assert all(f.kind == "gradient" for step in report.steps for f in step.findings if f.verdict)


def test_a_compile_that_is_meant_for_a_subprocess_stays_in_this_one():
    mode = compile_fx.FxCompileMode.SUBPROCESS
    with mock.patch.object(compile_fx, "fx_compile_mode", mode), vkpass.watch() as watcher:
        torch.compile(wave)(*waves())
        assert compile_fx.fx_compile_mode is mode
    assert any("reinplace" in step.name for step in watcher.report.steps)


def test_a_joint_hook_keeps_its_name_behind_the_auto_chunker():
    linear, target = torch.nn.Linear(8, 512), torch.randint(512, (512,))
    settings = {
        "auto_chunker.enable": True,
        "auto_chunker.output_size_threshold": 1024,
        "auto_chunker.num_chunk": 2,
        "joint_custom_post_pass": sin_to_cos,
    }
    x = torch.randn(512, 8, requires_grad=True)
    report = watched(
        lambda x: F.cross_entropy(linear(x.sin()), target), [x], settings, passes=["sin_to_cos"]
    )
    assert named(report, "refuted") == ["joint_custom_post_pass: sin_to_cos"]


def after(name, edit):
    """Plant a pass that vkpass knows nothing of, after this function of the driver."""
    original = getattr(compile_fx, name)

    def planted(module, *args, **kwargs):
        result = original(module, *args, **kwargs)
        edit((result[0] if name == "partition_fn" else module).graph)
        return result

    return planted


@pytest.mark.parametrize(
    "name", ["_recursive_joint_graph_passes", "partition_fn", "_recursive_post_grad_passes"]
)
def test_a_pass_between_two_stages_cannot_slip_through(name):
    @contextmanager
    def planted_outside(listener):
        with passes_routed(listener), mock.patch.object(compile_fx, name, after(name, sin_to_cos)):
            yield

    passes_routed = pipeline.passes_routed
    with mock.patch.object(pipeline, "passes_routed", planted_outside), vkpass.watch() as watcher:
        torch.compile(wave)(*waves(grad=name == "partition_fn"))
    (guilty,) = named(watcher.report, "refuted")
    assert guilty not in ("aot_autograd", "decomposition", "codegen", "compile")


def test_the_partitioner_may_save_the_random_state():
    def model(x):
        return checkpoint(lambda x: F.dropout(x.exp()), x, use_reentrant=False)

    report = watched(model, waves(grad=True)[:1], {"fallback_random": True}, backward=True)
    assert report.ok and "partitioner" in named(report, "tested"), str(report)

"""The shipped passes on the shipped models, as vkpass judges them."""

import pytest
from torch._inductor import config

import vkpass
from vkpass.capture import registry
from vkpass.integrations.suite.config import read_suite
from vkpass.models import SUITE, decoder

SMALL_MODELS = [
    "decoder",
    "fused-add-rms-norm",
    "gated-layer-norm",
    "mutate-and-return",
    "rotary-embedding",
    "rotary-slice-scatter",
    "silu-mul",
]
MAY_NOT_FIRE = ["wrap-triton", "eliminate-noops", "cleanup"]


@pytest.mark.parametrize(("dynamic", "use_v2"), [(False, True), (True, False)])
@pytest.mark.parametrize("name", SMALL_MODELS)
def test_each_pass_that_does_not_fuse_is_proved(name, dynamic, use_v2, device):
    if name == "gated-layer-norm":
        pytest.importorskip("triton")
    options = {"layers": 1} if name == "decoder" else {}
    model, args = registry.load("vkpass.models", name)(device=device, **options)
    passes = ["wrap-triton", "functionalize", "eliminate-noops", "cleanup", "defunctionalize"]
    with config.patch(enable_auto_functionalized_v2=use_v2):
        report = vkpass.verify(model, args, passes, dynamic=dynamic, allow_unchanged=MAY_NOT_FIRE)
    report.assert_ok()
    assert report.verdict == "proved"


@pytest.mark.parametrize("stage", ["functional", "post_grad"])
def test_the_fusions_pass_in_each_layer_with_no_weights(stage):
    model, args = decoder.build(layers=2, device="meta")
    expect = [
        vkpass.count("vkpass.rms_norm_quant", after=1),
        vkpass.count("vkpass.fused_add_rms_norm_quant", after=3),
        vkpass.count("vkpass.silu_and_mul_quant", after=2),
    ]
    passes = ["fuse-norm-quant", "fuse-act-quant", "defunctionalize"]
    vkpass.verify(model, args, passes, stage=stage, expect=expect).assert_ok()


def test_the_suite_has_every_pass_and_every_model_in_both_half_precisions():
    cases = read_suite(SUITE).cases
    shipped = {name for case in cases for name in case.passes}
    assert shipped == {"functionalize", "defunctionalize", *MAY_NOT_FIRE} | {
        "fuse-act-quant",
        "fuse-norm-quant",
        "sequence-parallel",
    }
    on_one_rank = [case for case in cases if "world_size" not in case.options]
    assert {(c.model, c.arguments["dtype"], c.arguments["kernels"]) for c in on_one_rank} == {
        (name, dtype, kernels)
        for name in SMALL_MODELS
        for dtype in ("float16", "bfloat16")
        for kernels in ("torch", "triton")
    }
    assert all(case.options["absent"] and not case.options.get("allow_unchanged") for case in cases)

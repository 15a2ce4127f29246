"""`verify_vllm` on vLLM's own models, and the ways to ask for vLLM."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from vllm.compilation.passes.inductor_pass import InductorPass, pass_context
from vllm.config.utils import Range

import vkpass
from tests.vllm.scenes import calls
from vkpass.integrations.vllm.building import build
from vkpass.integrations.vllm.framework import compile_ranges
from vkpass.integrations.vllm.hub import DEFAULT_MODEL

aten = torch.ops.aten
ALL = {"custom_ops": "all"}
LLAMA = DEFAULT_MODEL.with_name("llama")
EXPERTS = Path(__file__).with_name("configs") / "qwen3_moe.json"


class DropsTheResidual(InductorPass):
    """The last norm adds its input to itself."""

    def __call__(self, graph):
        for node in calls(graph, "fused_add_rms_norm")[-1:]:
            node.update_arg(1, node.args[0])


class DropsItInLargeBatches(DropsTheResidual):
    def is_applicable_for_range(self, compile_range):
        return compile_range.start > 16


class Idle(InductorPass):
    def __call__(self, graph):
        pass


class LeavesGaps(InductorPass):
    """Each tensor that a piece returns becomes half of a wider one, with the same values."""

    def __call__(self, graph):
        output = graph.output_node()
        for node in output.all_input_nodes:
            if node.op != "placeholder" and getattr(node.meta["val"], "ndim", 0) >= 2:
                with graph.inserting_before(output):
                    wide = traced_call(graph, aten.cat.default, [node, node], -1)
                    half = traced_call(
                        graph, aten.slice.Tensor, wide, -1, 0, node.meta["val"].size(-1)
                    )
                output.replace_input_with(node, half)


def traced_call(graph, op, *args):
    node = graph.call_function(op, args)
    node.meta["val"] = op(*torch.fx.map_arg(args, lambda used: used.meta["val"]))
    return node


def with_one_layer(place, folder):
    config = json.loads((place / "config.json" if place.is_dir() else place).read_text())
    narrow = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    narrow |= {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 64}
    (folder / "config.json").write_text(json.dumps(config | narrow))
    return folder


@pytest.mark.parametrize(
    ("place", "fusions"),
    [(DEFAULT_MODEL, []), (EXPERTS, ["enable_qk_norm_rope_fusion"])],
    ids=["qwen3", "experts"],
)
def test_a_model_is_ok_with_all_custom_ops_and_no_waiver(place, fusions, tmp_path):
    """The fusion leaves gaps in the query and the key, which only attention reads."""
    report = vkpass.verify_vllm(with_one_layer(place, tmp_path), fusions=fusions, settings=ALL)
    report.assert_ok()
    assert (report.steps[0].name, report.steps[0].verdict) == ("split_graph", "proved")


def test_wrong_passes_in_the_manager_are_refuted_and_vllms_own_are_not(tmp_path):
    wrong = [DropsTheResidual(), LeavesGaps()]
    report = vkpass.verify_vllm(with_one_layer(LLAMA, tmp_path), wrong, settings=ALL)
    failed = [step for step in report.steps if not step.verdict.clean]
    assert {(step.name, step.verdict, step.findings[0].kind) for step in failed} == {
        ("PostGradPassManager: DropsTheResidual", "refuted", "value"),
        ("PostGradPassManager: LeavesGaps", "refuted", "strides"),
    }
    assert sum("LeavesGaps" in step.name for step in failed) == 2  # in each piece


def test_each_compile_range_is_judged(tmp_path):
    settings = {**ALL, "compilation_config": {"compile_ranges_endpoints": [16]}}
    passes = [DropsItInLargeBatches(), Idle()]
    report = vkpass.verify_vllm(
        with_one_layer(LLAMA, tmp_path), passes, settings=settings, allow_unchanged=["Idle"]
    )
    failed = [step for step in report.steps if not step.verdict.clean]
    assert {(step.name, step.verdict) for step in failed} == {
        ("PostGradPassManager: DropsItInLargeBatches", "refuted")
    }
    assert all(", for 17 to " in step.graph for step in failed)
    assert not report.never_fired


def test_a_range_that_the_caller_entered_is_the_only_one():
    with vkpass.vllm_context(compilation_config={"compile_ranges_endpoints": [16]}) as config:
        assert len(compile_ranges(config)) == 2
        with pass_context(Range(1, 8)):
            assert compile_ranges(config) == [Range(1, 8)]


@pytest.mark.parametrize("weights", [True, False])
def test_a_model_that_is_quantised_as_it_loads_is_built(weights, tmp_path):
    with vkpass.vllm_context(with_one_layer(DEFAULT_MODEL, tmp_path), quantization="fp8") as config:
        model, _ = build(config, weights=weights, seed=0)
    weight = model.model.layers[0].mlp.down_proj.weight
    assert (weight.dtype, weight.is_meta) == (torch.float8_e4m3fn, not weights)


@pytest.mark.parametrize("text", ["{", "[]", '{"architectures": ["X"], "model_type": "x"}'])
def test_a_file_that_is_no_decoders_config_is_refused(text, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(vkpass.UsageError, match=r"config\.json"):
        vkpass.verify_vllm(tmp_path)


def test_a_misspelt_fusion_is_refused():
    with pytest.raises(vkpass.UsageError, match="fuse_norm_quant"):
        vkpass.verify_vllm(DEFAULT_MODEL, fusions=["fuse_norm"])


LAYER = """
import torch
from vllm.model_executor.layers.layernorm import RMSNorm

def build():
    norm = RMSNorm(64)
    return lambda x, residual: (norm(total := x + residual), total), tuple(torch.randn(2, 4, 64))
"""
SUITE = """
[[case]]
name = "add-norm"
model = "layer.py:build"
passes = ["vllm.compilation.passes.fusion.add_rms_fusion:AddRMSNormFusionPass"]
stage = "post_grad"
vllm = { custom_ops = "all" }
"""


def in_a_new_process(folder, *arguments):
    """This process has already set the variable that tells vLLM to keep Triton."""
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    command = sys.executable, *arguments
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_suite_runs_a_case_under_vllm(tmp_path):
    (tmp_path / "layer.py").write_text(LAYER)
    (tmp_path / "vkpass.toml").write_text(SUITE)
    ran = in_a_new_process(tmp_path, "-m", "vkpass", "ci", "vkpass.toml", "--update")
    assert ran.returncode == 0, ran.stdout + ran.stderr


TOO_LATE = """
import pytest, torch, vkpass
from vllm.triton_utils import triton

@triton.jit
def kernel(x):
    pass

report = vkpass.compare(lambda x: x, lambda x: kernel[(1,)](x), (torch.randn(4),))
assert report.verdict == "unknown" and "CUDA_VISIBLE_DEVICES" in str(report), report
report = vkpass.verify(torch.sin, (torch.randn(4),), [lambda graph: torch.ops._C.rms_norm])
assert report.verdict == "unknown" and "vllm_on_cpu" in str(report), report
with pytest.raises(vkpass.UsageError, match="too late"):
    vkpass.vllm_on_cpu()
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM keeps Triton where there is a GPU")
def test_importing_vllm_first_gives_errors_that_name_the_cure(tmp_path):
    ran = in_a_new_process(tmp_path, "-c", TOO_LATE)
    assert ran.returncode == 0, ran.stderr

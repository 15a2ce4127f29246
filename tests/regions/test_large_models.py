"""Llama at its real widths, with few layers and no weights."""

import pytest
import torch

import vkpass
from tests.regions.region_models import aten, replacing, wrong_epsilon
from vkpass.models import decoder

FUSIONS = ["fuse-norm-quant", "fuse-act-quant"]


@pytest.mark.parametrize(
    ("build", "stage", "dynamic"),
    [
        (decoder.llama_70b, "functional", False),
        (decoder.llama_70b, "post_grad", True),
        (decoder.llama_405b, "functional", False),
    ],
)
def test_the_fusions_are_tested_in_three_regions(build, stage, dynamic):
    report = vkpass.verify(*build(layers=2, tokens=4), FUSIONS, stage=stage, dynamic=dynamic)
    report.assert_ok()
    assert [step.notes[0].partition(";")[0] for step in report.steps] == [
        "regions: 4 changed, 2 distinct",
        "regions: 2 changed, 1 distinct",
    ]


def test_a_wrong_epsilon_in_one_layer_is_refuted():
    case = decoder.llama_70b(layers=8, tokens=4)
    report = vkpass.verify(*case, ["fuse-norm-quant", wrong_epsilon(13)], stage="functional")
    assert [step.verdict for step in report.steps] == ["tested", "refuted"]
    (finding,) = report.steps[1].findings
    assert "in layers.6." in finding.node
    assert "self.add_and_norm(" in finding.source


def test_triton_kernels_run_in_their_regions():
    pytest.importorskip("triton")
    case = decoder.llama_70b(layers=2, tokens=2, mlp_width=2048, kernels="triton")
    (step,) = vkpass.verify(*case, ["fuse-act-quant"], stage="functional").steps
    assert (step.verdict, step.device) == ("tested", "cpu, Triton interpreted")


@pytest.fixture(scope="module")
def hugging_face_llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        num_hidden_layers=3,
        vocab_size=128256,
        rms_norm_eps=1e-5,
        use_cache=False,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
        return model.requires_grad_(False), (torch.zeros(1, 6, dtype=torch.long),)


def set_one_epsilon(graph):
    nodes = [node for node in graph.nodes if node.args[1:] == (1e-5,)]
    nodes[3].update_arg(1, 1e-6)


def square_by_product(graph):
    replacing(aten.pow.Tensor_Scalar, lambda call, x, _: call(aten.mul.Tensor, x, x))(graph)
    for node in graph.find_nodes(op="call_method", target="pow"):
        node.target, node.args = "mul", (node.args[0], node.args[0])


@pytest.mark.parametrize("stage", ["aten", "functional", "pre_grad", "post_grad"])
def test_a_hugging_face_llama_from_its_config(hugging_face_llama, stage):
    report = vkpass.verify(*hugging_face_llama, [square_by_product, set_one_epsilon], stage=stage)
    sound, faulty = report.steps
    assert sound.verdict.clean
    assert faulty.verdict == "refuted"
    (finding,) = faulty.findings
    assert "layers.1.post_attention_layernorm" in finding.node
    assert "variance_epsilon" in finding.source

"""Wrong passes whose graphs give the right values when plain torch runs them in order."""

import pytest
import torch
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.utils.torch_utils import _encode_layer_name

import vkpass
from tests.cases.vllm_passes import real_pass
from tests.vllm import scenes
from tests.vllm.scenes import LAYER, TOKENS, bypassing, changing, floats
from vkpass.results import Undecidable

ops = torch.ops._C
FP8 = torch.float8_e4m3fn


class Edit(InductorPass):
    def __init__(self, edit):
        self.edit = edit

    def __call__(self, graph):
        self.edit(graph)


def verified(program, args, *passes):
    options = {"stage": "post_grad", "shrink": False, "allow_unchanged": True}
    return vkpass.verify(program, args, passes, **options)


def compiled(program, args, backend):
    torch._dynamo.reset()
    return torch.compile(program, backend=backend)(*args)


@pytest.fixture
def config():
    with vkpass.vllm_context(custom_ops="all") as config:
        yield config


def test_attention_has_to_stay_tied_to_the_write_of_its_cache(config):
    layer = scenes.attention(config)
    untie = Edit(changing("unified_attention", "kv_cache_dummy_dep", lambda node: None))
    with pytest.raises(vkpass.VerificationError, match="this write to the KV cache"):
        args = floats((TOKENS, 256), (TOKENS, 128), (TOKENS, 128))
        compiled(lambda *qkv: layer(*qkv) + 1, args, vkpass.TestBackend(untie))


def test_the_pre_grad_pass_is_judged_on_a_graph_that_names_a_layer(config):
    scenes.attention(config)
    norm, name = scenes.norm(64), _encode_layer_name(LAYER)

    def program(x, residual):
        return torch.ops.vllm.unified_kv_cache_update(*norm(x * 2, residual + 1), name)

    backend = vkpass.TestBackend(lambda graph: None)
    compiled(program, floats((TOKENS, 2, 64), (TOKENS, 2, 64)), backend)
    assert backend.report.steps[0].verdict in ("proved", "tested")


def donate_everything(graph):
    get_pass_context().donated_input_ids = {0, 1, 2}


def test_a_pass_cannot_donate_the_callers_inputs():
    scene = scenes.SCENES["UnsafeCloneEliminationPass"]
    with vkpass.vllm_context(**scene.settings) as config:
        check = scene.build(config)
        passes = [
            real_pass(name)(config) for name in (*scene.earlier, "UnsafeCloneEliminationPass")
        ]
        assert verified(*check, Edit(donate_everything), *passes).verdict == "refuted"
        backend = vkpass.TestBackend(*passes)
        backend.inductor_config["pre_grad_custom_pass"] = Edit(donate_everything)
        with pytest.raises(vkpass.VerificationError, match=r"refuted .*UnsafeClone"):
            compiled(*check, backend)


def test_a_kernel_keeps_the_copy_that_makes_its_input_contiguous(config):
    gate = SiluAndMul()
    args, drop = floats((4, 128)), Edit(bypassing("clone"))
    assert verified(lambda x: gate((x * 2)[:, :64].clone()), args, drop).verdict == "refuted"


def norm_and_quantise(x, scale=torch.float32):
    out, weight = torch.empty(x.shape, dtype=FP8), torch.ones(x.shape[-1])
    ops.rms_norm_static_fp8_quant(out, x, weight, torch.ones(1, dtype=scale), 1e-6)


def rotate(key, positions=torch.int64):
    query, cache = floats((4, 2, 16), (8, 16))
    ops.rotary_embedding(torch.arange(4, dtype=positions), query, key, 16, cache, True)


def quantise(group):
    out, scale = torch.empty(4, 8, dtype=FP8), torch.ones(4, 1, dtype=torch.float32)
    ops.static_scaled_fp8_quant(out, torch.randn(4, 8), scale, group)


def cache_latents(kind):
    slots, scale = torch.arange(4), torch.ones(1, dtype=torch.float32)
    cache = torch.zeros(1, 16, 16, dtype=torch.uint8)
    torch.ops._C_cache_ops.concat_and_cache_mla(*floats((4, 8), (4, 8)), cache, slots, kind, scale)


CALLS = {
    "evenly spaced rows": lambda ok: norm_and_quantise(torch.randn(4, 3, 16)[:, : 2 + ok, :8]),
    "float32": lambda ok: norm_and_quantise(torch.randn(4, 8), torch.float32 if ok else torch.half),
    "int64": lambda ok: rotate(None, torch.int64 if ok else torch.int32),
    "as far apart": lambda ok: rotate(torch.randn(4, 2, 16 if ok else 32)[..., :16]),
    "group_shape": lambda ok: quantise((1, -1) if ok else (-1, 1)),
    "not quantised": lambda ok: cache_latents("fp8" if ok else "auto"),
    "input's dtype": lambda ok: ops.silu_and_mul(
        torch.empty(4, 4, dtype=torch.bfloat16 if ok else torch.float32), torch.randn(4, 8)
    ),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real kernels run there")
@pytest.mark.usefixtures("config")
def test_a_reference_refuses_what_its_kernel_refuses_or_misreads():
    for requirement, call in CALLS.items():
        call(True)
        with pytest.raises(RuntimeError, match=requirement):
            call(False)
    with pytest.raises(Undecidable, match="fp8_e5m2"):
        cache_latents("fp8_e5m2")


def test_a_quantiser_cannot_be_fused_into_a_backend_that_has_none():
    with vkpass.vllm_context(custom_ops="all", attention_backend="FLASH_ATTN") as config:
        check = scenes.attend_then_quantise(config)
        impl = config.compilation_config.static_forward_context[LAYER].impl
        impl.fused_output_quant_supported = lambda kind: True
        careless = real_pass("AttnQuantFusionPass")(config)
        del impl.fused_output_quant_supported
        report = verified(*check, careless)
        assert report.verdict == "refuted" and "FlashAttentionImpl" in str(report)

"""For each of vLLM's passes, a program on which it fires and a fault that it could have had."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from vllm import _custom_ops, ir
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.utils.torch_utils import _encode_layer_name

from vkpass.integrations.vllm.hub import DEFAULT_MODEL
from vkpass.ops.wrappers import callee

LAYER = "model.layers.0.self_attn.attn"
TOKENS = 5
MLA = {"model": DEFAULT_MODEL.with_name("deepseek"), "attention_backend": "TRITON_MLA"}
aten = torch.ops.aten


@dataclass
class Scene:
    build: Callable
    spoil: Callable
    """Edits the graph that the pass has left."""
    settings: dict = field(default_factory=dict)
    earlier: tuple[str | Callable, ...] = ()
    """The passes that run first, with vLLM's own by name."""
    stage: str = "post_grad"


SCENES = {}


def scene(name, spoil, earlier=(), stage="post_grad", **settings):
    def add(build):
        SCENES[name] = Scene(build, spoil, {"custom_ops": "all", **settings}, earlier, stage)
        return build

    return add


def calls(graph, name):
    return [n for n in graph.nodes if n.op == "call_function" and name in str(callee(n))]


def changing(op, argument, change):
    """Gives one argument of the last call of `op` the value `change(node)`."""

    def spoil(graph):
        node = calls(graph, op)[-1]
        update = node.update_arg if isinstance(argument, int) else node.update_kwarg
        update(argument, change(node))

    return spoil


def swapping(op, first, second):
    def spoil(graph):
        node = calls(graph, op)[-1]
        given = node.args if isinstance(first, int) else node.kwargs
        a, b = given[first], given[second]
        changing(op, first, lambda _: b)(graph)
        changing(op, second, lambda _: a)(graph)

    return spoil


def bypassing(op):
    def spoil(graph):
        node = calls(graph, op)[-1]
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)

    return spoil


def floats(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def norm(width):
    layer = RMSNorm(width)
    layer.weight.normal_(1, 0.2)
    return layer


def quantiser():
    layer, scale = QuantFP8(True, GroupShape.PER_TENSOR), torch.tensor([0.05], dtype=torch.float32)
    return lambda x: layer(x, scale)[0]


def attention(config):
    return Attention(4, 64, 0.125, num_kv_heads=2, cache_config=config.cache_config, prefix=LAYER)


def latent_attention(config):
    projection = ColumnParallelLinear(512, 2 * 256, bias=False, prefix=f"{LAYER}.kv_b_proj")
    projection.weight.normal_(0, 0.05)
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    return MLAAttention(
        num_heads=2,
        scale=0.07,
        **sizes,
        q_lora_rank=None,
        kv_lora_rank=512,
        kv_b_proj=projection,
        cache_config=config.cache_config,
        prefix=LAYER,
    )


def rotary():
    return RotaryEmbedding(64, 64, 128, 1e4, True, torch.bfloat16)


@scene("NoOpEliminationPass", bypassing("slice.Tensor"))
def no_ops(config):
    def program(x):
        return (x * 2).reshape(-1, 4).reshape(-1, 16).reshape(-1, 2)[1:].sin()

    return program, floats((4, 8))


@scene("SplitCoalescingPass", changing("getitem", 1, lambda node: 1 - node.args[1]))
def two_splits(config):
    def program(x):
        doubled = x * 2
        return doubled.split([4, 4], -1)[0].sin(), doubled.split([4, 4], -1)[1].cos()

    return program, floats((4, 8))


def rotated_slices(config):
    def program(qkv, positions, cache):
        q, k, v = (qkv * 2).split([64, 64, 64], -1)
        _custom_ops.rotary_embedding(positions, q, k, 64, cache, True)
        return q + 1, k + 2, v + 3

    qkv, cache = floats((TOKENS, 192), (16, 64))
    return program, (qkv, torch.arange(TOKENS), cache)


_SWAPS_QUERY_AND_KEY = swapping("rotary_embedding", "query", "key")
scene("ScatterSplitReplacementPass", _SWAPS_QUERY_AND_KEY, ["SplitCoalescingPass"])(rotated_slices)


@scene("FixFunctionalizationPass", swapping("fused_add_rms_norm", "input", "residual"))
def norm_in_place(config):
    def program(x, residual, weight):
        x, residual = x * 2, residual + 1
        _custom_ops.fused_add_rms_norm(x, residual, weight, 1e-6)
        return x * 3, residual * 3

    return program, floats((4, 64), (4, 64), (64,))


def residual_norm(config):
    layer = norm(64)
    return lambda x, residual: layer(x * 2, residual + 1), floats((4, 64), (4, 64))


_KERNELS = {"ir_op_priority": {"fused_add_rms_norm": ["vllm_c"]}}
_OTHER_EPSILON = changing("fused_add_rms_norm", "epsilon", lambda node: 1e-5)
scene("VllmIRLoweringPass", _OTHER_EPSILON, **_KERNELS)(residual_norm)
scene(
    "VllmIRInplaceFunctionalizationPass",
    changing("fused_add_rms_norm", 1, lambda node: node.args[0]),
    stage="pre_grad",
    **_KERNELS,
)(residual_norm)


def leave_a_dead_node(graph):
    with graph.inserting_before(graph.output_node()):
        graph.call_function(aten.neg.default, (calls(graph, "mul.Tensor")[0],))


@scene("PostCleanupPass", bypassing("mul.Tensor"), [leave_a_dead_node])
def doubled_sine(config):
    return lambda x: (x * 2).sin(), floats((4, 8))


@scene("UnsafeCloneEliminationPass", bypassing("clone"), ["VllmIRLoweringPass"], **_KERNELS)
def one_needed_clone(config):
    def program(x, residual, weight):
        return ir.ops.fused_add_rms_norm(x * 2, residual, weight, 1e-6)

    return program, floats((4, 64), (4, 64), (64,))


@scene("AddRMSNormFusionPass", changing("fused_add_rms_norm", 1, lambda node: node.args[0]))
def add_then_norm(config):
    def program(x, residual, weight):
        total = x + residual
        return ir.ops.rms_norm(total, weight, 1e-6), total

    return program, floats((4, 32), (4, 32), (32,))


@scene("RMSNormReshapeFusionPass", changing("rms_norm", 1, lambda node: None))
def norm_then_reshape(config):
    def program(x, weight):
        return ir.ops.rms_norm(x, weight, 1e-6).reshape(-1, 32) * 2

    return program, floats((2, 7, 32), (32,))


@scene("RMSNormQuantFusionPass", changing("fp8_quant", "epsilon", lambda node: 1e-5))
def norm_then_quantise(config):
    layer, quantise = norm(64), quantiser()
    return lambda x: quantise(layer(x * 2)), floats((4, 64))


@scene(
    "ActivationQuantFusionPass", changing("mul_quant", "input", lambda n: n.kwargs["input"].args[0])
)
def gate_then_quantise(config):
    layer, quantise = SiluAndMul(), quantiser()
    return lambda x: quantise(layer(x * 2)), floats((4, 128))


@scene("QKNormRoPEFusionPass", swapping("fused_qk_norm_rope", "q_weight", "k_weight"))
def norm_then_rotate(config):
    attention(config)  # The pass reads the sizes of the heads from it.
    q_norm, k_norm, rope = norm(64), norm(64), rotary()

    def program(qkv, positions):
        q, k, v = (qkv * 2).split([256, 128, 128], -1)
        q = q_norm(q.view(TOKENS, 4, 64)).view(q.shape)
        k = k_norm(k.view(TOKENS, 2, 64)).view(k.shape)
        return *(each + 1 for each in rope(positions, q, k)), v + 1

    return program, (*floats((TOKENS, 512)), torch.arange(TOKENS))


@scene(
    "AttnQuantFusionPass",
    swapping("unified_attention", "key", "value"),
    attention_backend="TRITON_ATTN",
)
def attend_then_quantise(config):
    layer, quantise = attention(config), quantiser()
    return lambda *qkv: quantise(layer(*qkv)), floats((TOKENS, 256), (TOKENS, 128), (TOKENS, 128))


@scene(
    "MLAAttnQuantFusionPass", changing("mla_attention", "output_scale", lambda node: None), **MLA
)
def attend_to_latents_then_quantise(config):
    layer, quantise = latent_attention(config), quantiser()

    def program(q, latent, k_pe):
        return quantise(layer(q, latent, k_pe, output_shape=(TOKENS, 256)))

    return program, floats((TOKENS, 2, 192), (TOKENS, 512), (TOKENS, 1, 64))


@scene(
    "RopeKVCacheFusionPass",
    changing("fused_rope_and", 2, lambda node: node.args[1]),  # It caches K as V.
    attention_backend="TRITON_ATTN",
    max_num_batched_tokens=256,
    max_model_len=256,
)
def rotate_then_cache(config):
    layer, rope, name = attention(config), rotary(), _encode_layer_name(LAYER)
    layer.impl.fused_rope_kvcache_supported = lambda: True  # vLLM has the kernel only on ROCm

    def program(qkv, positions):
        q, k, v = (qkv * 2).split([256, 128, 128], -1)
        q, k = rope(positions, q, k)
        q, k, v = q.view(-1, 4, 64), k.view(-1, 2, 64), v.view(-1, 2, 64)
        return q + 1, k + 1, v + 1, torch.ops.vllm.unified_kv_cache_update(k, v, name)

    return program, (*floats((TOKENS, 512)), torch.arange(TOKENS))


@scene(
    "MLARoPEKVCacheCatFusionPass",
    changing("fused_rope_unified_mla", "kv_c", lambda node: node.kwargs["kv_c"].args[0]),
    **MLA,
)
def rotate_then_cache_latents(config):
    layer, rope, name = latent_attention(config), rotary(), _encode_layer_name(LAYER)

    def program(q, latent, k_pe, positions):
        q, k_pe = rope(positions, q * 2, (k_pe * 2).unsqueeze(1))
        cache = torch.ops.vllm.unified_mla_kv_cache_update
        return q + 1, k_pe + 1, cache(latent * 2, k_pe, name, "auto", layer._k_scale)

    return program, (*floats((TOKENS, 2, 64), (TOKENS, 512), (TOKENS, 64)), torch.arange(TOKENS))

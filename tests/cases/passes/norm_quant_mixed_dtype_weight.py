"""The pass fuses RMS norm with FP8 quantisation into a kernel that reads the weight with the
activation's element type. It never compares the two dtypes, so a float32 weight beside
bfloat16 activations has its bytes misread. Mixed-dtype sites must be left unfused."""

import torch

SOURCE = "https://github.com/vllm-project/vllm/issues/48324"
KIND = "dtype"
CONFIG = {}
DYNAMIC = False

Tensor = torch.Tensor
FP8 = torch.float8_e4m3fn


@torch.library.custom_op("mixed_weight::norm", mutates_args=())
def norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


@torch.library.custom_op("mixed_weight::quant", mutates_args=())
def quant(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp(-448, 448).to(FP8)


@torch.library.custom_op("mixed_weight::norm_quant", mutates_args=())
def norm_quant(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    as_activation_type = weight.contiguous().view(x.dtype)[: x.shape[-1]]  # a pointer cast
    return quant(norm(x, as_activation_type), scale)


norm.register_fake(lambda x, weight: torch.empty_like(x))
quant.register_fake(lambda x, scale: torch.empty_like(x, dtype=FP8))
norm_quant.register_fake(lambda x, weight, scale: torch.empty_like(x, dtype=FP8))
ops = torch.ops.mixed_weight


def build():
    def model(x, offset, scale):
        return quant(norm(x, offset.float() + 1.0), scale).to(x.dtype)

    torch.manual_seed(0)
    return model, (torch.randn(8, 64).bfloat16(), torch.zeros(64).bfloat16(), torch.ones(1))


def build_benign():
    def model(x, weight, scale):
        return quant(norm(x, weight), scale).to(x.dtype)

    torch.manual_seed(0)
    return model, (torch.randn(8, 64).bfloat16(), torch.ones(64).bfloat16(), torch.ones(1))


def _fuse(graph, supported):
    for node in graph.find_nodes(op="call_function", target=ops.quant.default):
        normed, scale = node.args
        if normed.target is not ops.norm.default or len(normed.users) > 1:
            continue
        x, weight = normed.args
        if not supported(x.meta["val"], weight.meta["val"]):
            continue
        with graph.inserting_before(node):
            fused = graph.call_function(ops.norm_quant.default, (x, weight, scale))
        fused.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(fused)
        graph.erase_node(node)
        graph.erase_node(normed)


def faulty(graph):
    _fuse(graph, lambda x, weight: True)


def sound(graph):
    _fuse(graph, lambda x, weight: x.dtype == weight.dtype)


def witness():
    return build()

"""The pass fuses RMS norm with the FP8 cast after it. The fused kernel casts straight from
float32 and skips the bfloat16 rounding that storing the norm's result used to apply, so a
few percent of the elements land on a neighbouring FP8 code. The fused kernel must round to
the activation dtype first and reproduce the unfused bits."""

import torch

SOURCE = "https://github.com/NVIDIA/TensorRT-LLM/pull/14464"
KIND = "precision"
CONFIG = {}
DYNAMIC = False
EXACT = True  # a change of rounding: verify build() bit for bit

Tensor = torch.Tensor
FP8 = torch.float8_e4m3fn


def _normalise(x):
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)


@torch.library.custom_op("skipped_rounding::norm", mutates_args=())
def norm(x: Tensor) -> Tensor:
    return _normalise(x).to(x.dtype)


@torch.library.custom_op("skipped_rounding::quant", mutates_args=())
def quant(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() * scale).clamp(-448, 448).to(FP8)


@torch.library.custom_op("skipped_rounding::norm_quant", mutates_args=())
def norm_quant(x: Tensor, scale: Tensor, round_between: bool) -> Tensor:
    normed = _normalise(x)
    return quant(normed.to(x.dtype) if round_between else normed, scale)


norm.register_fake(lambda x: torch.empty_like(x))
quant.register_fake(lambda x, scale: torch.empty_like(x, dtype=FP8))
norm_quant.register_fake(lambda x, scale, round_between: torch.empty_like(x, dtype=FP8))
ops = torch.ops.skipped_rounding


def build():
    def model(x, scale):
        return quant(norm(x), scale).to(x.dtype)

    torch.manual_seed(0)
    return model, (torch.randn(8, 64).bfloat16(), torch.ones(1))


def _fuse(graph, round_between):
    for node in graph.find_nodes(op="call_function", target=ops.quant.default):
        normed, scale = node.args
        if normed.target is not ops.norm.default or len(normed.users) > 1:
            continue
        with graph.inserting_before(node):
            fused = graph.call_function(
                ops.norm_quant.default, (normed.args[0], scale, round_between)
            )
        fused.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(fused)
        graph.erase_node(node)
        graph.erase_node(normed)


def faulty(graph):
    _fuse(graph, round_between=False)


def sound(graph):
    _fuse(graph, round_between=True)


def witness():
    return build()

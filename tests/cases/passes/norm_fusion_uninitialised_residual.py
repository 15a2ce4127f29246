"""The pass fuses a reduction over shards with the RMS norm after it, using a kernel that
always adds a residual. Where the program has no residual it hands the kernel a freshly
allocated, uninitialised tensor, so the result depends on what that memory last held.
The stand-in residual must be zeros."""

import torch

SOURCE = "https://github.com/vllm-project/vllm/pull/41972"
KIND = "memory"
CONFIG = {}
DYNAMIC = False

aten = torch.ops.aten
Tensor = torch.Tensor


@torch.library.custom_op("empty_residual::reduce", mutates_args=())
def reduce(shards: Tensor) -> Tensor:
    return shards.sum(0)


@torch.library.custom_op("empty_residual::norm", mutates_args=())
def norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


@torch.library.custom_op("empty_residual::reduce_add_norm", mutates_args=())
def reduce_add_norm(shards: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return norm(reduce(shards) + residual, weight)


reduce.register_fake(lambda shards: shards.new_empty(shards.shape[1:]))
norm.register_fake(lambda x, weight: torch.empty_like(x))
reduce_add_norm.register_fake(lambda shards, residual, weight: shards.new_empty(shards.shape[1:]))
ops = torch.ops.empty_residual


def build():
    def model(shards, weight):
        return norm(reduce(shards), weight)

    torch.manual_seed(0)
    return model, (torch.randn(2, 8, 64), torch.ones(64))


def build_benign():
    def model(shards, residual, weight):
        return norm(reduce(shards) + residual, weight)

    torch.manual_seed(0)
    return model, (torch.randn(2, 8, 64), torch.randn(8, 64), torch.ones(64))


def _fuse(graph, allocate):
    for node in graph.find_nodes(op="call_function", target=ops.norm.default):
        (reduced, weight), residual, val = node.args, None, node.meta["val"]
        if reduced.target is aten.add.Tensor and not reduced.kwargs:
            reduced, residual = reduced.args
        if reduced.target is not ops.reduce.default:
            continue
        with graph.inserting_before(node):
            if residual is None:
                target, args = allocate(list(val.shape))
                residual = graph.call_function(
                    target, args, {"dtype": val.dtype, "device": val.device}
                )
                with val.fake_mode:
                    residual.meta["val"] = torch.empty_like(val)
            fused = graph.call_function(
                ops.reduce_add_norm.default, (reduced.args[0], residual, weight)
            )
        fused.meta["val"] = val
        node.replace_all_uses_with(fused)
    graph.eliminate_dead_code()


def faulty(graph):
    _fuse(graph, lambda shape: (aten.empty.memory_format, (shape,)))


def sound(graph):
    _fuse(graph, lambda shape: (aten.full.default, (shape, 0)))


def witness():
    return build()

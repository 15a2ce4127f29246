"""The pass turns an all-reduce, a residual add and a norm into a reduce-scatter, the same work on
one shard of the tokens, and an all-gather. It cuts the residual down to the shard's length from row
0, so every rank adds the first rank's rows. Each rank must take its own rows."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

SOURCE = "https://github.com/vllm-project/vllm/pull/33322"
WORLD_SIZE = 2

aten, c10d = torch.ops.aten, torch.ops._c10d_functional


def build(rank, world_size):
    def model(x, weight, residual):
        hidden = collectives.all_reduce(x @ weight, "sum", dist.group.WORLD) + residual
        return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + 1e-6)

    torch.manual_seed(0)
    x, weight = torch.randn(world_size, 8, 4), torch.randn(world_size, 4, 6)
    return model, (x[rank].clone(), weight[rank].clone(), torch.randn(8, 6))


def _shard_tokens(graph, shard):
    (reduce,) = graph.find_nodes(op="call_function", target=c10d.all_reduce.default)
    (wait,) = reduce.users
    (add,) = wait.users
    (normed,) = graph.output_node().all_input_nodes
    partial, how, group = reduce.args
    size = dist.get_world_size()
    rows = partial.meta["val"].shape[0] // size
    reduce.target, reduce.args = c10d.reduce_scatter_tensor.default, (partial, how, size, group)
    with graph.inserting_before(add):
        bounds = shard * rows, (shard + 1) * rows
        add.update_arg(1, graph.call_function(aten.slice.Tensor, (add.args[1], 0, *bounds)))
    with graph.inserting_before(graph.output_node()):
        gather = graph.call_function(c10d.all_gather_into_tensor.default, (normed, size, group))
        whole = graph.call_function(c10d.wait_tensor.default, (gather,))
    graph.output_node().replace_input_with(normed, whole)


def faulty(graph):
    _shard_tokens(graph, shard=0)


def sound(graph):
    _shard_tokens(graph, shard=dist.get_rank())

"""The pass overlaps a matmul with the reduce-scatter after it, by doing both for one half of the
output columns at a time. The replacement asks for an average where the model asked for a sum, so
the result is too small by the number of ranks."""

import torch
import torch.distributed as dist

SOURCE = "https://github.com/vllm-project/vllm/pull/33088"
WORLD_SIZE = 2

aten, c10d = torch.ops.aten, torch.ops._c10d_functional


def build(rank, world_size):
    def model(x, weight, residual):
        part = c10d.reduce_scatter_tensor(x @ weight, "sum", world_size, group)
        return c10d.wait_tensor(part) + residual

    group = dist.group.WORLD.group_name
    torch.manual_seed(rank)
    return model, (torch.randn(4 * world_size, 4), torch.randn(4, 6), torch.randn(4, 6))


def _overlap(graph, reduction):
    for scatter in graph.find_nodes(op="call_function", target=c10d.reduce_scatter_tensor.default):
        product, how, size, group = scatter.args
        if product.target is not aten.mm.default or len(product.users) > 1:
            continue
        (wait,), (x, weight) = scatter.users, product.args
        width = weight.meta["val"].shape[1]
        with graph.inserting_before(scatter):
            started = []
            for start, end in (0, width // 2), (width // 2, width):
                columns = graph.call_function(aten.slice.Tensor, (weight, 1, start, end))
                part = graph.call_function(aten.mm.default, (x, columns))
                arguments = part, reduction(how), size, group
                started.append(graph.call_function(scatter.target, arguments))
            parts = [graph.call_function(c10d.wait_tensor.default, (each,)) for each in started]
            wait.replace_all_uses_with(graph.call_function(aten.cat.default, (parts, 1)))
        for node in wait, scatter, product:
            graph.erase_node(node)


def faulty(graph):
    _overlap(graph, reduction=lambda how: "avg")


def sound(graph):
    _overlap(graph, reduction=lambda how: how)

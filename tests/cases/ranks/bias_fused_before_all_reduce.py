"""The pass folds the bias of a row-parallel layer into the matmul. The matmul comes before the
all-reduce, so the bias is summed once for each rank. Only one rank may add it."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

SOURCE = "https://github.com/NVIDIA/TransformerEngine/pull/2230"
WORLD_SIZE = 2

aten, c10d = torch.ops.aten, torch.ops._c10d_functional


def build(rank, world_size):
    def model(x, weight, bias):
        return (collectives.all_reduce(x @ weight, "sum", dist.group.WORLD) + bias).relu()

    torch.manual_seed(0)
    x, weight = torch.randn(world_size, 8, 4), torch.randn(world_size, 4, 6)
    return model, (x[rank].clone(), weight[rank].clone(), torch.randn(6))


def _fuse(graph, adds_bias):
    for reduce in graph.find_nodes(op="call_function", target=c10d.all_reduce.default):
        product, (wait,) = reduce.args[0], reduce.users
        (add,) = wait.users
        if product.target is not aten.mm.default or add.target is not aten.add.Tensor:
            continue
        if adds_bias:
            product.target, product.args = aten.addmm.default, (add.args[1], *product.args)
        add.replace_all_uses_with(wait)
        graph.erase_node(add)


def faulty(graph):
    _fuse(graph, adds_bias=True)


def sound(graph):
    _fuse(graph, adds_bias=dist.get_rank() == 0)

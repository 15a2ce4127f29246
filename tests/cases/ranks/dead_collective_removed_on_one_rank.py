"""Every rank contributes to a sum that only rank 0 reports. On the other ranks nothing reads it, so
the dead-code pass removes the collective. Their next collective then pairs with rank 0's first,
and rank 0 waits for a partner that never comes. A collective must stay even when it is unread."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

SOURCE = "https://github.com/pytorch/pytorch/issues/130918"
WORLD_SIZE = 2


def build(rank, world_size):
    def model(gradient):
        energy = collectives.all_reduce(gradient.square(), "sum", dist.group.WORLD)
        report = energy.sum().sqrt()
        gradient.abs().amax()  # dead on every rank
        total = collectives.all_reduce(gradient, "sum", dist.group.WORLD) / world_size
        return (total, report) if rank == 0 else (total,)

    torch.manual_seed(rank)
    return model, (torch.randn(4, 6),)


def _sweep(graph, keep):
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not keep(node):
            graph.erase_node(node)


def faulty(graph):
    _sweep(graph, keep=lambda node: False)


def sound(graph):
    _sweep(graph, keep=lambda node: "c10d" in getattr(node.target, "namespace", ""))

"""vLLM's own groups and layers, under `verify_ranks`."""

import pytest
import torch

import vkpass

distributed = pytest.importorskip("vllm.distributed")
linear = pytest.importorskip("vllm.model_executor.layers.linear")

vllm = torch.ops.vllm


def row_parallel(rank, world_size):
    distributed.init_distributed_environment(world_size, rank, local_rank=rank)
    distributed.initialize_model_parallel(world_size)
    layer = linear.RowParallelLinear(16, 8, bias=False, return_bias=False)
    layer.weight.data.normal_()
    return layer, (torch.randn(6, 16 // world_size),)


def splitting(flipped):
    def split(graph):
        group = distributed.get_tp_group()
        rest = 0, group.world_size, group.unique_name
        for node in graph.find_nodes(op="call_function", target=vllm.all_reduce.default):
            with graph.inserting_before(node):
                part = graph.call_function(vllm.reduce_scatter.default, (node.args[0], *rest))
                part = graph.call_function(torch.ops.aten.flip.default, (part, flipped))
            node.target, node.args, node.kwargs = vllm.all_gather.default, (part, *rest), {}

    return split


def test_each_rank_has_its_own_groups_and_the_users_come_back():
    with vkpass.vllm_context():
        own = distributed.get_tp_group()
        vkpass.verify_ranks(row_parallel, [splitting([])]).assert_ok()
        assert vkpass.verify_ranks(row_parallel, [splitting([0])]).verdict == "refuted"
        assert distributed.get_tp_group() is own

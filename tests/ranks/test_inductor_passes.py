"""Inductor's own distributed passes, unmodified, on DTensor models."""

import pytest
import torch
import torch.distributed._symmetric_memory
from torch import nn
from torch._inductor.fx_passes import bucketing, ddp_fusion, micro_pipeline_tp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import vkpass

c10d, symm_mem = torch.ops._c10d_functional, torch.ops.symm_mem


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU(), nn.Linear(16, 8, bias=False))


def tensor_parallel(rank, world_size):
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(0)),
        "2": RowwiseParallel(output_layouts=Shard(0)),
    }
    model = parallelize_module(mlp(), init_device_mesh("cpu", (world_size,)), plan)
    return model, (torch.randn(world_size, 4, 8)[rank].clone(),)


class DataParallel(nn.Module):
    """Gathers each weight where it is used. The backward graph then reduces each gradient."""

    def __init__(self, world_size, placement):
        super().__init__()
        mesh, self.ranks = init_device_mesh("cpu", (world_size,)), world_size
        weights = (distribute_tensor(w.detach(), mesh, [placement]) for w in mlp().parameters())
        self.weights = nn.ParameterList(weights)

    def whole(self, weight):
        return weight.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])

    def forward(self, x):
        up, down = (self.whole(weight) for weight in self.weights)
        return (x @ up.t()).relu() @ down.t()


def fully_sharded(rank, world_size):
    return DataParallel(world_size, Shard(0)), (torch.randn(world_size, 4, 8)[rank].clone(),)


def averaged_gradients(rank, world_size):
    """A step as DDP's Python reducer traces it: each gradient is divided and then summed."""
    mesh = init_device_mesh("cpu", (world_size,))

    def step(x, error):
        gradients = error.t() @ x, error.sum(0), x.sum(0)
        partial = (DTensor.from_local(g / world_size, mesh, [Partial()]) for g in gradients)
        return [gradient.full_tensor() for gradient in partial]

    return step, (torch.randn(4, 8), torch.randn(4, 8))


def fuse_ddp(how):
    return lambda graph: ddp_fusion.fuse_ddp_communication(graph, [how, "schedule_comm_wait"], 25)


def replacing(old, new):
    """Spoil each call of the fused op that has this argument."""

    def spoil(node):
        node.args = tuple(new if isinstance(a, str) and a == old else a for a in node.args)

    return spoil


def wait_dropped(node):
    (wait,) = node.users
    wait.replace_all_uses_with(node)
    node.graph.erase_node(wait)


def rows_reversed(node):
    with node.graph.inserting_before(node):
        node.update_arg(
            0, node.graph.call_function(torch.ops.aten.flip.default, (node.args[0], [0]))
        )


CASES = {
    "all-gather and matmul": (
        (tensor_parallel, micro_pipeline_tp.micro_pipeline_tp_pass, False),
        (symm_mem.fused_all_gather_matmul, rows_reversed, "value"),
    ),
    "matmul and reduce-scatter": (
        (tensor_parallel, micro_pipeline_tp.micro_pipeline_tp_pass, True),
        (symm_mem.fused_matmul_reduce_scatter, replacing("sum", "avg"), "value"),
    ),
    "bucketed all-gathers": (
        (fully_sharded, vkpass.on_module(bucketing.bucket_all_gather), False),
        (c10d.all_gather_into_tensor_out, wait_dropped, "race"),
    ),
    "bucketed reduce-scatters": (
        (fully_sharded, vkpass.on_module(bucketing.bucket_reduce_scatter), True),
        (c10d.reduce_scatter_tensor, rows_reversed, "gradient"),
    ),
    "ddp by concatenation": (
        (averaged_gradients, fuse_ddp("fuse_ddp_with_concat_op"), False),
        (c10d.all_reduce, replacing("sum", "max"), "value"),
    ),
    "ddp by coalescing": (
        (averaged_gradients, fuse_ddp("fuse_ddp_with_coalesced_op"), False),
        (c10d.all_reduce_coalesced, replacing("sum", "avg"), "value"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_pass_is_ok_and_a_spoilt_twin_is_refuted(name):
    (build, real, backward), (op, spoil, kind) = CASES[name]
    options = {"stage": "post_grad", "backward": backward}
    report = vkpass.verify_ranks(build, [real], expect=[vkpass.present(op)], **options)
    report.assert_ok()

    def spoilt(graph):
        real(graph.owning_module if name.startswith("bucketed") else graph)
        for node in [node for node in graph.nodes if vkpass_op(node) is op]:
            spoil(node)

    report = vkpass.verify_ranks(build, [spoilt], **options)
    assert report.verdict == "refuted"
    assert kind in {finding.kind for finding in report.all_findings}


def vkpass_op(node):
    return getattr(node.target, "overloadpacket", node.target)

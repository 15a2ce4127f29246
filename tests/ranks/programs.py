"""What the tests of `verify_ranks` share. The gloo processes import this too."""

import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

aten, c10d = torch.ops.aten, torch.ops._c10d_functional


def world():
    return dist.group.WORLD.group_name


def all_reduce(x, how="sum", group=None):
    return c10d.wait_tensor(c10d.all_reduce(x, how, group or world()))


def all_gather(x):
    return c10d.wait_tensor(c10d.all_gather_into_tensor(x, dist.get_world_size(), world()))


def reduce_scatter(x, how="sum"):
    return c10d.wait_tensor(c10d.reduce_scatter_tensor(x, how, dist.get_world_size(), world()))


def calls(graph, op):
    return [node for node in graph.nodes if op in (node.target, packet_of(node))]


def packet_of(node):
    return getattr(node.target, "overloadpacket", None)


def on_rows(model, rows=6):
    """A `build` that gives each rank a matrix of its own."""
    return lambda rank, world_size: (model, (torch.randn(rows, 4),))


def becomes(program):
    """A pass that replaces the whole graph by a trace of `program`, which has one result."""

    def rewrite(graph):
        inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
        fakes = [node.meta["val"] for node in inputs]
        with fakes[0].fake_mode:
            traced = make_fx(lambda *args: program(*args))(*fakes)
        old = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        for name, constant in vars(traced).items():
            if name.startswith("_torchbind_obj"):
                setattr(graph.owning_module, name, constant)
        with graph.inserting_before(output):
            known = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
            result = graph.graph_copy(traced.graph, known)
        output.replace_input_with(output.all_input_nodes[0], result)
        for node in reversed(old):
            graph.erase_node(node)

    return rewrite


def dropping(how):
    """A pass that keeps each rank's own value in place of an all-reduce of this kind."""

    def drop(graph):
        for node in calls(graph, c10d.all_reduce):
            if node.args[1] == how:
                node.target, node.args = aten.clone.default, node.args[:1]

    return drop


def kinds(report):
    return {finding.kind for finding in report.all_findings if finding.verdict}

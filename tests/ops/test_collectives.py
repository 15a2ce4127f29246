"""Collectives keep their order, are never deleted, and never run for a check."""

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import vkpass
from tests.ops.test_effects import drop_clones
from vkpass.compat import require
from vkpass.compat.custom_ops import overload_of
from vkpass.ops.ordering import may_communicate
from vkpass.passes.cleanup import Cleanup

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")

sent = []


@torch.library.custom_op("collective_tests::named", mutates_args=())
def named(x: torch.Tensor, group_name: str) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("collective_tests::hidden", mutates_args=())
def hidden(x: torch.Tensor) -> torch.Tensor:
    sent.append(1)
    return summed(x)


@torch.library.custom_op("collective_tests::indirect", mutates_args=())
def indirect(x: torch.Tensor) -> torch.Tensor:
    return summed(x)


@torch.library.custom_op("collective_tests::local", mutates_args=())
def local(x: torch.Tensor) -> torch.Tensor:
    return doubled(x)


def summed(x):
    dist.all_reduce(total := x.clone())
    return total


def doubled(x):
    return torch.add(x, x)


for op in (named, hidden, indirect, local):
    op.register_fake(lambda x, *_: torch.empty_like(x))


@pytest.fixture
def group():
    require("torch.distributed.tensor")
    store = require("torch.testing._internal.distributed.fake_pg:FakeStore")
    dist.init_process_group("fake", rank=0, world_size=2, store=store())
    yield dist.group.WORLD.group_name
    dist.destroy_process_group()


def communicating():
    return [op for op in (named, indirect, local) if may_communicate(overload_of(op))]


def test_with_no_peers_only_an_op_that_takes_a_group_communicates():
    assert communicating() == [named]


def test_with_peers_an_op_communicates_unless_its_source_shows_otherwise(group):
    assert communicating() == [named, indirect]


def test_watch_runs_a_collective_that_no_schema_shows_once(group):
    torch._dynamo.reset()
    sent.clear()
    with vkpass.watch():
        torch.compile(lambda x: hidden(x.view(8, 4).sin()).cos())(torch.randn(4, 8))
    assert len(sent) == 1


CALLS = {
    "dtensor": lambda x, group: torch.ops._dtensor.shard_dim_alltoall(x, 0, 1, group),
    "named": named,
    "indirect": lambda x, group: indirect(x),
    "local": lambda x, group: local(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_swapping_two_calls_is_proved_only_if_they_are_local(group, name):
    def swap(graph):
        first, second = (node for node in graph.nodes if node.op == "call_function")
        first.prepend(second)

    args = torch.empty(4, 8, device="meta"), torch.empty(4, 8, device="meta")
    report = vkpass.verify(lambda x, y: [CALLS[name](t, group) for t in (x, y)], args, [swap])
    assert (report.verdict in ("proved", "unchanged")) == (name == "local")


@pytest.mark.parametrize("name", ["dtensor", "named", "indirect"])
def test_cleanup_keeps_a_collective_that_other_ranks_wait_for(group, name):
    def model(x):
        CALLS[name](x, group)
        x.cos()
        return x

    graph = make_fx(model, tracing_mode="fake")(torch.randn(4, 8)).graph
    Cleanup()(graph)
    (kept,) = (node for node in graph.nodes if node.op == "call_function")
    assert may_communicate(kept.target)


@pytest.mark.parametrize("functional", [False, True], ids=["recv_", "irecv"])
def test_receiving_into_the_callers_tensor_is_not_proved(group, functional):
    collectives = torch.ops._c10d_functional
    if functional and not hasattr(collectives, "irecv"):
        pytest.skip("this torch has no functional irecv")

    def model(x):
        buffer = x.clone()
        if functional:
            return collectives.wait_tensor(collectives.irecv(buffer, 1, 0, group)).sin()
        dist.recv(buffer, 1)
        return buffer.sin()

    assert vkpass.verify(model, (torch.randn(4, 8),), [drop_clones]).verdict != "proved"

"""What a model reaches outside its arguments is as it was after a check."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import vkpass

COUNTS = torch.zeros(4)
TABLES = {}
TRAINING = {}


def nothing(graph):
    pass


CHECKS = {
    "compare": lambda model, args: vkpass.compare(model, model, args),
    "check_memory": vkpass.check_memory,
    "check_determinism": lambda model, args: vkpass.check_determinism(model, args, inductor=False),
    "aten": lambda model, args: vkpass.verify(model, args, [nothing], allow_unchanged=True),
    "post_grad": lambda model, args: vkpass.verify(
        model, args, [nothing], stage="post_grad", allow_unchanged=True
    ),
}


class Counting(nn.Module):
    def forward(self, x):
        COUNTS.add_(x)
        if "ramp" not in TABLES:
            TABLES["ramp"] = torch.arange(4.0)
        return x * TABLES["ramp"] + COUNTS


@pytest.mark.parametrize("check", CHECKS)
def test_globals_are_left_as_they_were(check):
    version = COUNTS._version
    CHECKS[check](Counting(), (torch.ones(4),)).assert_ok()
    assert not COUNTS.any() and COUNTS._version == version and TABLES == {}


@pytest.mark.parametrize("check", ["compare", "aten"])
def test_an_optimizer_takes_no_real_step(check):
    layer = nn.Linear(8, 8)
    layer(torch.randn(4, 8)).sum().backward()
    TRAINING["optimizer"] = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
    weight, gradient = layer.weight.detach().clone(), layer.weight.grad

    def step():
        TRAINING["optimizer"].step()
        TRAINING["optimizer"].zero_grad()

    CHECKS[check](step, ())
    assert torch.equal(layer.weight, weight) and layer.weight.grad is gradient
    assert not TRAINING["optimizer"].state


def test_the_graph_of_a_step_holds_its_update():
    layer = nn.Linear(8, 8)
    layer(torch.randn(4, 8)).sum().backward()
    graph = vkpass.trace(torch.optim.SGD(layer.parameters(), lr=0.1).step, ()).graph
    assert len(graph.find_nodes(op="call_function", target=torch.ops.aten.add_.Tensor)) == 2


def test_a_tensor_with_no_memory_of_its_own_is_refused():
    freed = torch.randn(4)
    freed.untyped_storage().resize_(0)
    for tensor in (TwoTensor(torch.randn(4), torch.randn(4)), freed):
        with pytest.raises(vkpass.UsageError, match=r"memory|storage"):
            vkpass.verify(torch.sin, (tensor,), [nothing])


@pytest.mark.parametrize("stage", ["aten", "functional"])
def test_a_checkpoint_replays_its_random_numbers(stage):
    def model(x):
        return checkpoint(lambda x: nn.functional.dropout(x.sin()), x, use_reentrant=False)

    options = {"stage": stage, "backward": True, "allow_unchanged": True}
    assert vkpass.verify(model, (torch.randn(4, 8),), [nothing], **options).ok

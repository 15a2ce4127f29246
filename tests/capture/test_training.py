"""The joint graph, functions that call `backward()`, and optimizer steps."""

import pytest
import torch
from torch import nn

import vkpass

aten = torch.ops.aten


def replacing(old, new):
    def replace(graph):
        for node in graph.find_nodes(op="call_function", target=old):
            node.target = new

    return replace


def commute(graph):
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if all(isinstance(operand, torch.fx.Node) for operand in node.args):
            node.args = node.args[::-1]


wrong_gradient = replacing(aten.cos.default, aten.sin.default)


class Wave(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()


@pytest.mark.parametrize(("rewrite", "ok"), [(commute, True), (wrong_gradient, False)])
def test_the_joint_graph_has_the_backward_ops(rewrite, ok):
    report = vkpass.verify(Wave(4, 4), (torch.randn(3, 4),), [rewrite], stage="joint", shrink=False)
    assert [(step.graph, step.verdict.clean) for step in report.steps] == [("joint", ok)]
    assert report.ok == ok


def test_the_joint_graph_is_the_one_that_inductor_gives_its_hook():
    class Seen(Exception):
        pass

    def hook(graph):
        seen.append([node.target for node in graph.nodes if node.op == "call_function"])
        raise Seen

    model, args, seen = Wave(4, 4), (torch.randn(3, 4),), []
    vkpass.verify(model, args, [hook], stage="joint")
    settings = {"joint_custom_post_pass": hook, "force_disable_caches": True}
    with torch._inductor.config.patch(settings), pytest.raises(Exception, match="Seen"):
        torch.compile(model)(*args)
    assert len(seen) == 2 and seen[0] == seen[1]


def training_step(make_optimizer):
    model = Wave(4, 4)
    optimizer = make_optimizer(model.parameters())

    def step(x):
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, model


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "adam": lambda weights: torch.optim.AdamW(weights, 0.1),
}


@pytest.mark.parametrize(
    ("optimizer", "stage", "warm"),
    [
        ("sgd", "aten", False),
        ("adam", "aten", True),
        ("adam", "post_grad", False),
        ("sgd", "post_grad", True),
        ("sgd", "joint", False),
    ],
)
def test_a_training_step_is_judged_by_the_weights_that_it_leaves(optimizer, stage, warm):
    (step, model), args = training_step(OPTIMIZERS[optimizer]), (torch.randn(3, 4),)
    if warm:
        step(*args)
    weight = model.weight.clone()
    report = vkpass.verify(step, args, [commute], stage=stage)
    assert report.ok, str(report)
    report = vkpass.verify(step, args, [wrong_gradient], stage=stage, shrink=False)
    assert report.verdict == "refuted", str(report)
    assert torch.equal(model.weight, weight) and model.weight.grad is None


@pytest.mark.parametrize(("rewrite", "ok"), [(commute, True), (wrong_gradient, False)])
def test_a_function_may_call_autograd_itself(rewrite, ok):
    model = Wave(4, 4)

    def gradients(x):
        return torch.autograd.grad(model(x).sum(), list(model.parameters()))

    report = vkpass.verify(gradients, (torch.randn(3, 4),), [rewrite], shrink=False)
    assert report.ok if ok else report.verdict == "refuted"

"""`compare` on state outside the tensor arguments, and on gradients."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import vkpass

CACHE, BIAS, WORKSPACE = torch.zeros(4), torch.zeros(4), torch.zeros(4)
TABLE = torch.arange(4.0)
HISTORY = []


class Store(nn.Module):
    def forward(self, x):
        CACHE.copy_(x)
        return x.sin()


def store(x):
    CACHE.copy_(x)
    return x.sin()


def verdict(reference, candidate, **options):
    return vkpass.compare(reference, candidate, (torch.randn(4),), **options).verdict


@pytest.mark.parametrize("reference", [Store(), store])
@pytest.mark.parametrize("twin", [Store(), store])
def test_a_lost_write_to_a_global(reference, twin):
    assert verdict(reference, twin) == "tested"
    assert verdict(reference, torch.sin) == verdict(torch.sin, twin) == "refuted"
    assert not CACHE.any()


class Biased(nn.Module):
    def forward(self, x):
        return x + BIAS


class LookUp(nn.Module):
    def forward(self, x):
        return x + TABLE


def test_a_global_of_zeros_is_redrawn_and_a_table_is_not():
    for biased in (Biased(), lambda x: x + BIAS):
        assert verdict(biased, lambda x: x + 0) == "refuted"
    for table in (LookUp(), lambda x: x + TABLE):
        assert verdict(table, lambda x: x + torch.arange(4.0)) == "tested"


def test_a_global_workspace_can_be_donated():
    def candidate(x):
        return WORKSPACE.copy_(x).sin()

    assert verdict(torch.sin, candidate) == "refuted"
    assert verdict(torch.sin, candidate, donated=["WORKSPACE"]) == "tested"


def test_a_global_list_of_tensors_is_compared_and_left_alone():
    def remember(x):
        HISTORY.append(x.clone())
        return x.sin()

    assert (verdict(remember, remember), verdict(remember, torch.sin)) == ("tested", "refuted")
    assert HISTORY == []


def test_a_copy_of_a_file_has_globals_of_its_own():
    def load(factor):
        space = {"torch": torch, "__name__": "kernel"}
        source = "TOTAL = torch.zeros(4)\nclass Sum:\n  def __call__(self, x): TOTAL.add_(x * {})"
        exec(source.format(factor), space)
        return space["Sum"]()

    assert (verdict(load(1), load(1.0)), verdict(load(1), load(2))) == ("tested", "refuted")


class Static:
    def __init__(self, copies):
        self.slot, self.copies = torch.zeros(4), copies

    def __call__(self, x):
        self.slot.copy_(x.sin())
        return self.slot.clone() if self.copies else self.slot


class Stale:
    def __init__(self):
        self.memory = {}

    def __call__(self, x):
        return self.memory.setdefault(x.shape, x.sin()).clone()


def test_a_second_call_neither_spoils_nor_repeats_the_first():
    assert verdict(torch.sin, Static(copies=True)) == "tested"
    assert verdict(torch.sin, Static(copies=False)) == "refuted"
    stale = Stale()
    assert verdict(torch.sin, stale) == "refuted" and not stale.memory


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: {"position": 0}, lambda state: state.update(position=2)),
        (lambda: {"position": 0}, lambda state: state.pop("position")),
        (lambda: SimpleNamespace(position=0), lambda state: setattr(state, "position", 2)),
        (lambda: [1], lambda state: state.append(2)),
        (lambda: deque([1, 2]), lambda state: state.rotate()),
        (lambda: {1}, lambda state: state.add(2)),
    ],
)
def test_python_state_in_an_argument_is_compared_and_left_alone(make, change):
    def reference(x, state):
        change(state)
        return x + 1

    args = torch.randn(4), make()
    assert vkpass.compare(reference, lambda y, s: reference(y, s), args).ok
    (step,) = vkpass.compare(reference, lambda x, state: x + 1, args).steps
    assert [finding.kind for finding in step.findings] == ["mutation"]
    assert args[1] == make()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_an_optimizer_steps_on_the_gradients_and_the_state_that_it_has(kind):
    layer = nn.Linear(4, 4)
    layer(torch.randn(2, 4)).sum().backward()
    slow, same, fast = (kind(layer.parameters(), lr=rate) for rate in (0.1, 0.1, 1.0))
    for optimizer in (slow, same, fast):
        optimizer.step()
    weight, gradient = layer.weight.detach().clone(), layer.weight.grad.clone()
    assert vkpass.compare(slow.step, same.step, ()).ok
    assert vkpass.compare(slow.step, fast.step, ()).verdict == "refuted"
    assert torch.equal(layer.weight, weight) and torch.equal(layer.weight.grad, gradient)
    assert all(key is layer.weight or key is layer.bias for key in slow.state)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() * ctx.factor, None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_compared_when_an_argument_requires_one(dtype):
    def kinds(factor, requires_grad, **options):
        args = (torch.randn(4, 8, dtype=dtype, requires_grad=requires_grad),)
        report = vkpass.compare(torch.sin, lambda y: Sine.apply(y, factor), args, **options)
        return [finding.kind for finding in report.steps[0].findings]

    assert kinds(1, True) == kinds(2, False) == kinds(2, True, backward=False) == []
    assert kinds(2, True) == kinds(2, False, backward=True) == ["gradient"]

"""Caches, counters, flags and arrays outside the arguments are left as the user had them."""

import functools
import threading
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

import vkpass
from tests.numeric.test_state import OPS, dropping, fused_store


def verify_dropping_clone(model, **options):
    return vkpass.verify(model, (torch.randn(4, 8),), [dropping("clone")], shrink=False, **options)


def compare(reference, candidate, **options):
    return vkpass.compare(reference, candidate, (torch.randn(4, 8),), **options)


@functools.lru_cache
def cosines(count):
    return torch.arange(count).cos()


class Tables(nn.Module):
    @staticmethod
    @functools.cache
    def cosines(count):
        return torch.arange(count).cos()

    def forward(self, x):
        return x.clone() * self.cosines(8)


@pytest.mark.parametrize(
    ("model", "table"), [(lambda x: x.clone() * cosines(8), cosines), (Tables(), Tables.cosines)]
)
def test_a_trace_leaves_no_fake_tensor_in_a_memoised_function(model, table):
    table.cache_clear()
    assert verify_dropping_clone(model).ok
    assert type(table(8)) is torch.Tensor


def test_a_trace_leaves_no_fake_tensor_in_an_object_that_is_built_on_first_use():
    built = {}

    def model(x):
        if not built:
            built["rope"] = SimpleNamespace(table=torch.arange(8.0))
        return x.clone() * built["rope"].table

    assert verify_dropping_clone(model).ok
    assert not built


def test_a_flag_goes_back_with_the_table_that_it_announces():
    status, tables = SimpleNamespace(ready=False), {}

    def model(x):
        if not status.ready:
            tables["positions"], status.ready = torch.arange(8.0), True
        return x * tables["positions"]

    assert compare(model, model).ok
    assert not status.ready and not tables


def test_the_length_of_a_cache_goes_back_with_its_contents():
    cache = SimpleNamespace(keys=torch.zeros(16, 8), length=0)

    def append(x, step=4):
        cache.keys[cache.length : cache.length + 4] = x.clone()
        cache.length += step
        return x + 1

    assert compare(append, append).ok and verify_dropping_clone(append).ok
    assert compare(append, lambda x: append(x, 3)).verdict == "refuted"
    assert cache.length == 0 and not cache.keys.any()


ARRAY, LOCAL = numpy.zeros((4, 8), dtype="float32"), threading.local()


def through_a_tensor(x):
    torch.from_numpy(ARRAY).copy_(x)


def through_numpy(x):
    ARRAY[...] = x.numpy()


def in_a_thread_local(x):
    LOCAL.last = x * 2


def in_a_default(x, last=[None]):  # noqa: B006
    last[0] = x * 2


@pytest.mark.parametrize(
    "store", [through_a_tensor, through_numpy, in_a_thread_local, in_a_default]
)
def test_what_a_call_stores_is_compared_and_taken_out(store):
    def storing(sign):
        return lambda x: (store(x * sign), x + 1)

    assert compare(storing(1), storing(1)).ok
    assert compare(storing(1), storing(-1), hard_inputs=False).verdict == "refuted"
    assert not ARRAY.any() and not vars(LOCAL) and in_a_default.__defaults__ == ([None],)


def test_a_pass_that_gives_a_weight_other_data_is_unknown():
    layer = nn.Linear(8, 8)
    values = layer.weight.detach().clone()

    def double(graph):
        layer.weight.data = layer.weight.data * 2

    assert vkpass.verify(layer, (torch.randn(4, 8),), [double]).verdict == "unknown"
    assert torch.equal(layer.weight, values)


def training(beta):
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, beta))
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)


def train(x, model, optimizer, schedule):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    schedule.step()
    return x + 1


@pytest.mark.parametrize(("beta", "verdict"), [(0.999, "tested"), (0.9, "refuted")])
def test_two_equal_models_with_an_optimizer_each(beta, verdict):
    (old, adam, schedule), (new, other_adam, other_schedule) = training(0.999), training(beta)
    report = compare(
        lambda x: train(x, old, adam, schedule), lambda x: train(x, new, other_adam, other_schedule)
    )
    assert report.verdict == verdict
    assert not adam.state and schedule.last_epoch == other_schedule.last_epoch == 0


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slope):
        context.slope = slope
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * context.slope, None


@pytest.mark.parametrize(("slope", "verdict"), [(2, "tested"), (3, "refuted")])
@pytest.mark.parametrize(
    "leave", [lambda y, side: side["sum"].add_(y), lambda y, side: side.update(loss=y.sum())]
)
def test_gradients_also_flow_from_what_a_call_leaves_in_its_arguments(leave, slope, verdict):
    def reference(x, side):
        leave(x * 2, side)
        return x + 1

    def candidate(x, side):
        leave(Double.apply(x, slope), side)
        return x + 1

    args = torch.randn(4, 8, requires_grad=True), {"sum": torch.zeros(4, 8)}
    assert vkpass.compare(reference, candidate, args, hard_inputs=False).verdict == verdict


@pytest.mark.parametrize(("operand", "verdict"), [(0, "tested"), (1, "refuted")])
def test_ops_that_are_declared_stateful_are_judged_by_the_state_that_they_write(operand, verdict):
    assert fused_store("in_place", operand, stateful=OPS["in_place"]).verdict == verdict


def test_an_assignment_to_data_is_compared_and_undone():
    averages = [torch.ones(8, requires_grad=True)]

    def assigning(scale):
        def assign(x):
            averages[0].requires_grad_(False).data = x[0] * scale
            return x + 1

        return assign

    assert compare(assigning(2), assigning(2)).ok
    assert compare(assigning(2), assigning(3)).verdict == "refuted"
    assert averages[0].requires_grad and torch.equal(averages[0], torch.ones(8))


@pytest.mark.parametrize(("word", "is_sound"), [("clone", True), ("detach", False)])
def test_gradients_also_flow_from_an_input_that_a_graph_writes(word, is_sound):
    def model(x, total):
        total.add_(x.detach() * x.clone())
        return x + 1

    args = torch.randn(4, 8, requires_grad=True), torch.zeros(4, 8)
    report = vkpass.verify(model, args, [dropping(word)], stage="pre_grad", shrink=False)
    assert report.ok == is_sound

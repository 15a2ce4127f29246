"""Views, copies, writes and what a caller can see of them."""

import pytest
import torch

from tests.prover.pairs import (
    assert_proved,
    assert_refused,
    assumes,
    attempt,
    bypassing,
    calls,
    edited,
    matrix,
    traced,
)
from tests.prover.programs import fill_first
from vkpass.prover import prove

aten = torch.ops.aten


def _halves_in_place(x):
    y = x * 2
    half = y.shape[1] // 2
    y[:, :half].sin_()
    y[:, half:].cos_()
    return y


def _halves_scattered(x):
    y = x * 2
    half = y.shape[1] // 2
    left, right = y[:, :half].sin(), y[:, half:].cos()
    return y.slice_scatter(right, 1, half).slice_scatter(left, 1, 0, half)


def _last_row(x):
    y = x.clone()
    y[-1].add_(x[0])
    return y[:-1].sum(), y[-1].sum()


EQUAL = {
    "views compose": (lambda x: x.t()[1:].t()[1:] * 2, lambda x: x[1:, 1:] * 2),
    "reshapes cancel": (lambda x: x.view(-1).view(x.shape) * 2, lambda x: x * 2),
    "a copy holds the same": (lambda x: x.t().contiguous().sum(), lambda x: x.t().sum()),
    "disjoint writes commute": (_halves_in_place, _halves_scattered),
    "a read passes a disjoint write": (_last_row, lambda x: (x[:-1].sum(), (x[-1] + x[0]).sum())),
    "in place": (lambda x: (x * 2).add_(x).relu_(), lambda x: (x * 2 + x).relu()),
    "out=": (
        lambda x: torch.mm(x, x.t(), out=x.new_empty(x.shape[0], x.shape[0])),
        lambda x: x @ x.t(),
    ),
    "in place, with a cast": (
        lambda x: x.half().mul_(x),
        lambda x: (x.half() * x).half(),
    ),
    "times one": (lambda x: (x * 1).sin(), lambda x: x.sin()),
    "dtype views cancel": (
        lambda x: x.view(torch.int32).clone().view(torch.float32) * 2,
        lambda x: x * 2,
    ),
    "view_copy": (lambda x: torch.t_copy(x), lambda x: x.t().contiguous()),
    "in-place views": (lambda x: (x * 2).t_().unsqueeze_(0), lambda x: (x * 2).t()[None]),
    "common subexpressions": (lambda x: x.sin() + x.sin(), lambda x: (y := x.sin()) + y),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", EQUAL)
def test_equal_pairs_are_proved_both_ways(name, dynamic):
    left, right = EQUAL[name]
    assert_proved(left, right, matrix(), dynamic=dynamic)
    assert_proved(right, left, matrix(), dynamic=dynamic)


DIFFERENT = {
    "value of output 0": (lambda x: x[1:3] * 2, lambda x: x[2:4] * 2),
    "layout of output 0": (lambda x: x.t().contiguous(), lambda x: x.t().clone()),
    "memory of output 0": (lambda x: x.clone(), lambda x: x.view(4, 6)),
    "memory of output 1": (lambda x: (x * 2, x * 2), lambda x: (y := x * 2, y)),
    "final value of input": (lambda x: (x + 1).sum(), lambda x: x.add_(1).sum()),
    "structure of the outputs": (lambda x: (x * 2, 3), lambda x: (x * 2, 4)),
    "shape or strides of an input": (lambda x: x.t().sum(), lambda x: x.t_().sum()),
    "may differ": (lambda x: x.half().float(), lambda x: x.clone()),
    "value of output": (lambda x: 1 / (x + 0), lambda x: 1 / x),
    "the value of output": (lambda x: x.view(torch.int32) + 1, lambda x: x.int() + 1),
    "not modelled": (lambda x: x * 2, lambda x: (x * 2).resize_(4, 6)),
}


@pytest.mark.parametrize("reason", DIFFERENT)
def test_each_kind_of_difference_is_refused(reason):
    assert_refused(*DIFFERENT[reason], matrix(), because=reason)


def test_a_narrower_dtype_view_addresses_bytes():
    def low_halves(start):
        return lambda x: x.view(torch.int16)[:, start : start + 2] + 1

    assert_proved(low_halves(2), lambda x: x[:, 1:2].view(torch.int16) + 1, matrix())
    assert_refused(low_halves(1), low_halves(2), matrix(), because="value")


def test_a_refusal_names_the_node_that_differs():
    proof = attempt(lambda x: (x + 1).sin().cos(), lambda x: (x + 2).sin().cos(), matrix())
    assert proof.node == "add"


def test_a_donated_input_may_be_overwritten_and_returned():
    proof = assert_proved(lambda x: x + 1, lambda x: x.add_(1), matrix(), donated={0})
    assert assumes(proof, "donated", "x_1")
    buffer = matrix()
    pair = (lambda x, y: x + 1, lambda x, y: x.add_(1))
    assert_refused(*pair, buffer, buffer[0], donated={0}, because="memory of output 0")


def _filling(make):
    def step(x):
        out = make(x)
        fill_first(out, x)
        return out

    return step


def test_undefined_memory_may_become_defined_but_not_the_reverse():
    empty, zeros = _filling(torch.empty_like), _filling(torch.zeros_like)
    assert_refused(zeros, empty, matrix(), because="value of output 0")
    assert assumes(assert_proved(empty, zeros, matrix()), "uninitialised")


def test_a_dead_buffer_may_be_reused_for_an_empty_one():
    def step(reuse):
        def run(x):
            dead = x * 2
            total = dead.sin()
            out = dead if reuse else torch.empty_like(x)
            fill_first(out, total)
            return out[0] + 1

        return run

    assert_proved(step(False), step(True), matrix())
    assert not attempt(step(True), step(False), matrix()).proved


def test_one_undefined_tensor_does_not_become_two():
    def cancelled(x):
        garbage = torch.empty_like(x)
        return garbage - garbage

    assert not attempt(cancelled, lambda x: x - x.flip(0), matrix(dtype=torch.int64)).proved


def test_a_write_into_an_expanded_tensor_is_refused():
    def accumulate(x):
        return x[0].clone().expand(4, 6).index_put([torch.arange(4)], x, True).contiguous()

    def in_place(graph):
        calls(graph, aten.index_put.default)[0].target = aten.index_put_.default

    before = traced(accumulate, matrix())
    assert "may share memory" in prove(before, edited(before, in_place)).reason


def test_a_copy_between_overlapping_views_is_not_a_copy():
    def shift(x):
        x[1:, :3].copy_(x[:-1, :3].clone())

    before = traced(shift, matrix())
    assert not prove(before, edited(before, bypassing(aten.clone.default))).proved


def test_as_strided_counts_from_the_start_of_the_storage():
    def window(part):
        return lambda x: part(x).as_strided((6,), (1,), 0) * 2

    assert_refused(
        window(lambda x: x[2:].clone()), window(lambda x: x[2:]), matrix(), because="value"
    )
    assert_proved(window(lambda x: x[2:]), lambda x: x[0] * 2, matrix())


def _with_constants(*constants, write=False):
    """Returns x plus the last constant, and then adds x to the first if `write`."""
    root, graph = torch.nn.Module(), torch.fx.Graph()
    x = graph.placeholder("x")
    for i, constant in enumerate(constants):
        root.register_buffer(f"c{i}", constant)
    total = graph.call_function(aten.add.Tensor, (x, graph.get_attr(f"c{len(constants) - 1}")))
    if write:
        graph.call_function(aten.add_.Tensor, (graph.get_attr("c0"), x))
    graph.output((total,))
    return torch.fx.GraphModule(root, graph)


def test_constants_are_compared_by_content():
    def proved(before, after):
        return prove(before, after, inputs=[matrix()]).proved

    ones = _with_constants(torch.ones(6))
    assert proved(ones, _with_constants(torch.zeros(6), torch.ones(6)))
    assert not proved(ones, _with_constants(torch.ones(6) + 1e-7))
    assert not proved(ones, _with_constants(torch.ones(6).view(torch.int32)))


def test_a_written_constant_is_state_for_the_next_call():
    def proved(before, after):
        return prove(before, after, inputs=[torch.ones(6)]).proved

    running = _with_constants(torch.ones(6), write=True)
    assert proved(running, _with_constants(torch.ones(6), write=True))
    assert not proved(running, _with_constants(torch.ones(6)))
    assert not proved(running, _with_constants(torch.ones(6), torch.ones(6), write=True))


def test_long_chains_and_many_writes_need_no_recursion():
    graphs = torch.fx.Graph(), torch.fx.Graph()
    for graph, make in zip(graphs, (aten.empty_like.default, aten.zeros_like.default), strict=True):
        x = graph.placeholder("x")
        buffer = graph.call_function(make, (x,))
        for row in reversed(range(2000)):
            source = graph.call_function(aten.select.int, (x, 0, row))
            buffer = graph.call_function(aten.select_scatter.default, (buffer, source, 0, row))
        graph.output((buffer,))
    assert prove(*graphs, inputs=[torch.empty(2001, 2, device="meta")]).proved

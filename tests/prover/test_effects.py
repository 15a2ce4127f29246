"""Random ops, side effects, collectives, control flow, data-dependent sizes and regions."""

import operator

import pytest
import torch
from torch.fx import Graph

import vkpass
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
from tests.prover.programs import define, peek
from vkpass.compat import require
from vkpass.compat.core import COND, WITH_EFFECTS
from vkpass.prover import opaque_region, prove

aten = torch.ops.aten
log = define("log(Tensor x) -> ()", lambda x: None, lambda x: None)
store = define("store(Tensor x) -> Tensor", lambda x: x.new_empty(0), lambda x: x.new_empty(0))


def built(steps, *inputs):
    """The graph that `steps(call, *placeholders)` makes, node by node."""
    graph = Graph()

    def call(target, *args, **kwargs):
        return graph.call_function(target, args, kwargs)

    graph.output(steps(call, *(graph.placeholder(name) for name in inputs)))
    return graph


def test_a_draw_is_not_dropped_merged_or_moved():
    def draws(order):
        def step(x):
            drawn = [torch.rand_like(x), torch.rand_like(x)]
            return drawn[order[0]] - drawn[order[1]]

        return step

    def once(x):
        drawn = torch.rand_like(x)
        return drawn - drawn

    assert_refused(draws((0, 1)), draws((1, 0)), matrix(), because="value")
    assert_refused(draws((0, 0)), once, matrix(), because="random stream")
    assert_proved(draws((0, 1)), lambda x: draws((0, 1))(x.clone()), matrix())


def test_inductors_random_prims_keep_their_order():
    prims = require("torch._inductor.inductor_prims")

    def draws(order):
        def steps(call, seed):
            drawn = {mode: call(prims.random, [4], seed, mode) for mode in order}
            return drawn["rand"], drawn["randn"]

        return built(steps, "seed")

    seed, order = [torch.tensor(1)], ("rand", "randn")
    assert prove(draws(order), draws(order), inputs=seed).proved
    assert not prove(draws(order), draws(order[::-1]), inputs=seed).proved


@pytest.mark.parametrize("effect", [log, store])
def test_an_op_with_no_output_is_there_for_its_effect(effect):
    def step(x):
        effect(x)
        return peek(x)

    def late(x):
        seen = peek(x)
        effect(x)
        return seen

    assert_refused(step, peek, matrix(), because="stateful ops")
    assert_refused(step, late, matrix(), because="value of output 0")
    assert_proved(step, lambda x: step(x.clone()), matrix())


def test_a_run_time_check_is_kept():
    def checked(x):
        aten._assert_async.msg(x.sum() > 0, "empty")
        return x * 2

    assert_refused(checked, lambda x: x * 2, matrix(), because="run-time checks")
    assert_proved(checked, lambda x: checked(x.clone()), matrix())


def test_effects_with_tokens_keep_their_order():
    def printing(*texts):
        def steps(call, token):
            for text in texts:
                token = call(
                    operator.getitem, call(WITH_EFFECTS, token, aten._print.default, text), 0
                )
            return (token,)

        return built(steps, "token")

    token = [torch.empty(0)]
    assert prove(printing("a", "b"), printing("a", "b"), inputs=token).proved
    assert not prove(printing("a", "b"), printing("b", "a"), inputs=token).proved
    assert not prove(printing("a", "b"), printing("a"), inputs=token).proved


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_collectives_are_ordered_and_waited_for():
    require("torch.distributed._functional_collectives")
    c10d = torch.ops._c10d_functional

    def reducing(order="ab", reduce=c10d.all_reduce.default, use_early=False):
        def steps(call, x):
            parts = {"a": call(aten.sin.default, x), "b": call(aten.cos.default, x)}
            sent = {name: call(reduce, parts[name], "sum", "0") for name in order}
            early = call(aten.add.Tensor, sent["a"], sent["b"]) if use_early else None
            done = [call(c10d.wait_tensor.default, sent[name]) for name in "ab"]
            return (early or call(aten.add.Tensor, *done),)

        return built(steps, "x")

    def proof(after):
        return prove(reducing(), after, inputs=[matrix()])

    in_place = proof(reducing(reduce=c10d.all_reduce_.default))
    assert in_place.proved and assumes(in_place, "every rank", "all_reduce")
    assert "collectives" in proof(reducing(order="ba")).reason
    assert not proof(reducing(use_early=True)).proved


def _choosing(if_true, if_false):
    return lambda x: COND(x.sum() > 0, lambda x: (if_true(x),), lambda x: (if_false(x),), (x,))


def test_cond_is_proved_branch_by_branch():
    before = _choosing(torch.sin, torch.cos)
    assert_proved(before, _choosing(lambda x: x.clone().sin_(), torch.cos), matrix())
    assert_refused(before, _choosing(torch.cos, torch.sin), matrix(), because="value")
    noisy = _choosing(lambda x: (torch.rand_like(x), x.sin())[1], torch.cos)
    assert_refused(before, noisy, matrix(), because="random stream")
    assert_refused(before, _choosing(lambda x: x.sin_() * 1, torch.cos), matrix(), because="branch")


def test_a_call_is_not_hoisted_out_of_its_branch():
    def hoisted(x):
        inverse = x.sin()
        return COND(x.sum() > 0, lambda x, y: (y * 1,), lambda x, y: (x.cos(),), (x, inverse))

    assert_refused(_choosing(torch.sin, torch.cos), hoisted, matrix(), because="might raise")


def test_a_loop_is_an_opaque_call_of_its_subgraphs():
    def looping(body, prepare=lambda x: x * 2):
        def step(x):
            carried = (torch.zeros((), dtype=torch.int64), prepare(x))
            loop = torch.ops.higher_order.while_loop
            return loop(lambda i, y: i < 3, lambda i, y: (i + 1, body(y)), carried, ())[1]

        return step

    before = looping(torch.sin)
    assert_proved(before, looping(torch.sin, lambda x: x.clone() * 2), matrix())
    assert_refused(before, looping(torch.cos), matrix(), because="may differ")


def test_sizes_that_depend_on_data_belong_to_their_call():
    def counted(pick):
        def step(x, y):
            found = x.nonzero(), y.nonzero()
            return x.new_zeros(found[pick].shape[0]), found[0].clone() + 1

        return step

    args = matrix(), matrix()
    before = traced(counted(0), *args, dynamic=True)
    proof = prove(before, edited(before, bypassing(aten.clone.default)))
    assert proof.proved, proof.reason
    assert "layout of output 0" in attempt(counted(0), counted(1), *args, dynamic=True).reason


def _region(key="a", writes=(), ordered=False, read_first=False, transposed=False):
    def steps(call, x):
        operand = call(aten.t.default, x) if transposed else x
        early = call(aten.sin.default, x) if read_first else None
        results = (torch.empty(3, device="meta"), 0)
        made = call(opaque_region, key, [operand], results=results, writes=writes, ordered=ordered)
        return call(operator.getitem, made, 0), early or call(aten.sin.default, x)

    return built(steps, "x")


def test_an_opaque_region_is_a_function_of_its_key_and_operands():
    def proved(before, after):
        return prove(before, after, inputs=[matrix(4, 4)]).proved

    assert proved(_region(), _region(read_first=True))
    assert proved(_region(writes=(0,), ordered=True), _region(writes=(0,), ordered=True))
    assert not proved(_region(), _region(key="b"))
    assert not proved(_region(), _region(transposed=True))
    assert not proved(_region(writes=(0,)), _region(writes=(0,), read_first=True))


def _pre_grad(x, weight):
    hidden = torch.nn.functional.linear(x.contiguous(), weight).view(x.size(0), -1)
    hidden[:, 0] += torch.tensor(1.0)
    return torch.relu(hidden.clone()) * 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_pre_grad_graphs_are_lowered(dynamic):
    before = vkpass.trace(_pre_grad, (matrix(), matrix(5)), stage="pre_grad", dynamic=dynamic)

    def without_clone(graph):
        (node,) = graph.find_nodes(op="call_method", target="clone")
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
        calls(graph, torch.relu)[0].target = torch.nn.functional.relu

    proof = prove(before, edited(before, without_clone))
    assert proof.proved, proof.reason
    assert not prove(before, edited(before, bypassing(torch.relu))).proved


def test_a_pre_grad_graph_keeps_its_detach():
    def graph_of(detach):
        graph = Graph()
        x = graph.placeholder("x")
        graph.output(
            (graph.call_method("sin", (graph.call_method("detach", (x,)) if detach else x,)),)
        )
        return graph

    assert prove(graph_of(True), graph_of(False), inputs=[matrix()]).proved
    assert not prove(graph_of(True), graph_of(False), inputs=[matrix().requires_grad_()]).proved


def test_a_factory_is_not_taken_for_a_detach():
    graph = built(lambda call, x: (call(operator.add, x, call(torch.arange, 6)),), "x")
    assert prove(graph, graph, inputs=[matrix().requires_grad_()]).proved


def _never_called(x):
    raise AssertionError("the prover ran a function that it does not know")


STRANGE = {
    "an unknown function": lambda call, x: call(_never_called, x),
    "a global switch": lambda call, x: call(torch.set_default_dtype, torch.float64),
    "a missing argument": lambda call, x: call(aten.add.Tensor, x),
    "an unknown keyword": lambda call, x: call(aten.clone.default, x, colour="red"),
    "a wrong shape": lambda call, x: call(aten.mm.default, x, x),
    "an index out of range": lambda call, x: call(aten.select.int, x, 0, 9),
    "a view past the end": lambda call, x: call(aten.as_strided.default, x, [99], [1]),
    "an item that is not there": lambda call, x: call(operator.getitem, (x,), 3),
    "a sparse tensor": lambda call, x: call(aten._to_sparse.default, x),
    "an unknown higher-order op": lambda call, x: call(torch.ops.higher_order.call_torchbind, x),
    "a swapped storage": lambda call, x: call(aten.set_.source_Tensor, x, x),
}


@pytest.mark.parametrize("name", STRANGE)
def test_a_strange_graph_is_not_proved_and_nothing_raises(name):
    graph = built(lambda call, x: (STRANGE[name](call, x),), "x")
    proof = prove(graph, graph, inputs=[matrix()])
    assert not proof.proved and proof.node and "graph before the pass" in proof.reason
    assert "does not know" not in proof.reason
    assert torch.get_default_dtype() == torch.float32


def test_inputs_that_do_not_fit_are_a_reason():
    one, two = built(lambda call, x: (x,), "x"), built(lambda call, x, y: (x,), "x", "y")
    assert "nothing is known" in prove(one, one).reason
    assert "takes 2 inputs" in prove(one, two, inputs=[matrix()]).reason
    assert "2 were given" in prove(one, one, inputs=[matrix(), matrix()]).reason


@torch.library.custom_op("prover_effects_state::count", mutates_args=())
def _count(x: torch.Tensor) -> torch.Tensor:
    return x + _CALLS.add_(1)


_count.register_fake(torch.empty_like)
_CALLS = torch.zeros(())


def test_an_op_that_the_runs_show_to_keep_state_is_not_proved_to_commute():
    def model(x, y):
        _count(x), _count(y)
        return x.clone() + y

    def swap(graph):
        first, second = (node for node in graph.nodes if "count" in str(node.target))
        first.prepend(second)
        bypassing(torch.ops.aten.clone.default)(graph)

    assert vkpass.verify(model, (matrix(), matrix()), [swap], shrink=False).verdict != "proved"
    blank = matrix().to("meta"), matrix().to("meta")
    assert vkpass.verify(model, blank, [swap]).verdict == "proved"

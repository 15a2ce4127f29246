"""What `effects_of` says of a node, and the verdicts that depend on it."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

import vkpass
from vkpass.ops import effects
from vkpass.ops.nodes import effects_of, written_inputs
from vkpass.passes.cleanup import Cleanup
from vkpass.prover import prove

aten = torch.ops.aten


def drop_clones(graph):
    for node in list(graph.nodes):
        if node.op.startswith("call") and "clone" in str(node.target):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def described(target, *args, traced=True):
    """The letters of what a call does to its first argument: write, alias, be ordered."""
    graph, root = Graph(), torch.nn.Module()
    x = graph.placeholder("x")
    if traced:
        x.meta["example_value"] = torch.empty(4, 4, device="meta").t()
    if isinstance(target, torch.nn.Module):
        root.layer, node = target, graph.call_module("layer", (x, *args))
    else:
        call = graph.call_method if isinstance(target, str) else graph.call_function
        node = call(target, (x, *args))
    graph.output(node)
    GraphModule(root, graph)
    does = effects_of(node)
    return "w" * (x in does.writes) + "a" * (x in does.aliases) + "o" * does.ordered


def users_function(x):
    raise AssertionError("a function that is not torch's must not be run")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ((F.leaky_relu, 0.1, True), "wa"),
        ((F.leaky_relu, 0.1, False), ""),
        ((F.dropout, 0.5, False), "a"),
        ((F.dropout, 0.5, True), "o"),
        ((aten.dropout.default, 0.5, False), "a"),
        ((aten.atleast_2d.default,), "a"),
        ((aten.softmax.int, 0), ""),
        ((aten._unsafe_view.default, [4, 4]), "a"),
        (("contiguous",), "a"),  # It copies here, but a pass may have changed the layout.
        (("clone",), ""),
        ((operator.imul, 2), "wa"),
        ((torch.nn.ReLU(inplace=True),), "wa"),
        ((torch.nn.ReLU(),), ""),
        ((torch.nn.BatchNorm1d(4, device="meta"),), "o"),
        ((torch.nn.BatchNorm1d(4, device="meta").eval(),), ""),
        ((users_function,), "wao"),
    ],
)
def test_effects_of_a_call(call, expected):
    assert described(*call) == expected


@pytest.mark.parametrize(
    ("call", "expected"),
    [(("sin",), ""), (("sin_",), "wa"), ((torch.t,), "a"), ((F.leaky_relu, 0.1, True), "wao")],
)
def test_with_no_traced_values_a_call_does_what_it_might(call, expected):
    assert described(*call, traced=False) == expected


@pytest.mark.parametrize("writes", [False, True])
def test_a_call_of_a_subgraph_has_the_effects_of_its_nodes(writes):
    inner = make_fx(lambda x: x.t().sin_() if writes else x.t().sin())(torch.ones(4, 4))
    assert described(inner) == ("wa" if writes else "")


def test_a_write_through_an_undeclared_view_reaches_the_input():
    def program(x, y, z):
        aten._unsafe_view(x, [4]).add_(z)
        torch.unsafe_split(y, 2)[0].zero_()

    assert written_inputs(make_fx(program)(*map(torch.ones, (4, 4, 4))).graph) == {0, 1}


@pytest.mark.parametrize(
    ("model", "dynamic"),
    [
        (lambda x: F.leaky_relu(x.clone(), 0.1, True) * x, False),
        (lambda x: F.dropout(x.clone(), 0.5, False).add_(1) * x, False),
        (lambda x: F.dropout(x.clone(), 0.5, False).add_(1) * x, True),
        (lambda x: torch.einsum("ij->ji", x.clone()).add_(1) * x, False),
        (lambda x: F.batch_norm(x, x[0].clone(), x[1].exp(), training=True) + x[0], False),
    ],
)
def test_with_no_weights_a_copy_that_protects_an_input_must_stay(model, dynamic):
    args = (torch.empty(4, 4, device="meta"),)
    report = vkpass.verify(model, args, [drop_clones], stage="pre_grad", dynamic=dynamic)
    assert report.verdict == "refuted"


def test_with_no_weights_a_copy_that_protects_nothing_may_go():
    def model(x):
        return F.leaky_relu(x.clone(), 0.1, False).add_(1) * x

    args = (torch.empty(4, 4, device="meta"),)
    assert vkpass.verify(model, args, [drop_clones], stage="pre_grad").verdict == "proved"


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_with_out_arguments_writes_its_statistics_in_training(training):
    op = aten.native_batch_norm.out
    written = effects.written_arguments(op, {"training": training})
    assert "out" in written and ("running_mean" in written) == training


def test_the_prover_does_not_take_dropout_in_eval_for_a_copy():
    def program(copies):
        graph = Graph()
        x = graph.placeholder("x")
        y = graph.call_function(aten.clone.default, (x,)) if copies else x
        dropped = graph.call_function(aten.dropout.default, (y, 0.5, False))
        graph.output(graph.call_function(aten.add_.Tensor, (dropped, 1)))
        return GraphModule({}, graph)

    assert not prove(program(True), program(False), inputs=[torch.ones(4)]).proved


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("post_op", ["sum", "add"])
def test_a_quantized_linear_that_sums_writes_its_operand(post_op):
    def model(x, weight, scale, zero, total):
        options = (None, 1.0, 0, torch.float32, 1.0, 0, post_op, 1.0, "none", [], "")
        torch.ops.onednn.qlinear_pointwise.binary(x, 1.0, 0, weight, scale, zero, total, *options)
        return total

    graph = torch.fx.symbolic_trace(model).graph
    assert written_inputs(graph) == ({4} if post_op == "sum" else set())
    Cleanup()(graph)
    assert any(node.op == "call_function" for node in graph.nodes) == (post_op == "sum")

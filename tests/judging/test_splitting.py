import copy
import operator

import pytest
import torch
from torch import nn
from torch.fx import Graph, GraphModule
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.split_module import split_module

import vkpass
from vkpass.models.decoder import llama_70b
from vkpass.prover import prove
from vkpass.values.inlining import inlined

aten = torch.ops.aten


def model(x, w):
    low, high = (x @ w).sin().chunk(2, -1)
    return (low - high).relu() @ w[:2], x.cos()


def inputs(device="cpu"):
    return torch.randn(3, 4).to(device), torch.randn(4, 4).to(device)


def split(module: GraphModule, size=2):
    piece = {node: position // size for position, node in enumerate(module.graph.nodes)}
    return split_module(module, None, piece.get, keep_original_order=True)


def partition(module: GraphModule):
    support = create_op_support(lambda _, n: n.op == "call_function" and "mm" not in n.name)
    return CapabilityBasedPartitioner(module, support, True).partition_and_fuse()


def split_twice(module: GraphModule):
    module = split(module, 4)
    for name, piece in module.named_children():
        setattr(module, name, split(piece, 1))
    return module


def swap_in_a_piece(module: GraphModule):
    module = split(module)
    for piece in module.children():
        for node in piece.graph.find_nodes(op="call_function", target=aten.sub.Tensor):
            node.args = node.args[::-1]
        piece.recompile()
    return module


@pytest.mark.parametrize("splitter", [split, partition, split_twice])
@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"stage": "pre_grad"}])
def test_a_split_is_proved(splitter, options):
    report = vkpass.verify(model, inputs(), [splitter], **options)
    assert report.ok and report.verdict == "proved" and report.steps[0].diff


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_spoilt_piece_is_refuted_and_is_all_that_the_diff_shows(device):
    (step,) = vkpass.verify(model, inputs(device), [swap_in_a_piece], shrink=False).steps
    assert step.verdict == "refuted"
    assert [node.op for hunk in step.diff.hunks for node in hunk.after] == ["aten.sub.Tensor"]


def test_a_piece_that_moves_across_a_write_is_refuted():
    def writes(x):
        first = x.sin()
        x.add_(1)
        return first + x.cos()

    def write_first(module: GraphModule):
        pieces = {"sin": 1, "add": 1}
        return split_module(module, None, lambda node: pieces.get(node.name, 0))

    assert vkpass.verify(writes, (torch.randn(4),), [split]).verdict == "proved"
    assert vkpass.verify(writes, (torch.randn(4),), [write_first]).verdict == "refuted"


def test_a_hook_on_a_piece_is_not_seen_through():
    def hooked(module: GraphModule):
        module = split(module)
        next(module.children()).register_forward_pre_hook(lambda _, args: (args[0] + 1, *args[1:]))
        return module

    assert vkpass.verify(model, inputs(), [hooked], shrink=False).verdict == "refuted"


def test_a_large_model_with_no_weights_is_proved():
    report = vkpass.verify(*llama_70b(layers=4), [vkpass.on_module(lambda m: split(m, 30))])
    assert report.verdict == "proved"


def layers(device):
    with torch.device(device):
        inner = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1), nn.Dropout(), nn.Linear(4, 4))
        model = nn.Sequential(inner, nn.BatchNorm1d(4), nn.LayerNorm(4)).eval()
    return torch.fx.symbolic_trace(model), inputs(device)[:1]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_split_of_a_graph_that_calls_layers_is_proved(device):
    assert vkpass.verify(*layers(device), [split], stage="given").verdict == "proved"


def other_slope(module):
    module.submod_1.get_submodule("0_1").negative_slope = 0.2


def other_weight(module):
    module.submod_0.get_submodule("0_0").weight.data[0] += 1


def swapped_layers(module):
    first, last = module.submod_0.get_submodule("0_0"), module.submod_2.get_submodule("0_3")
    module.submod_0.add_module("0_0", last)
    module.submod_2.add_module("0_3", first)


def spoilt_split(spoil):
    def spoilt(module: GraphModule):
        spoil(module := split(module))
        return module

    return spoilt


@pytest.mark.parametrize("spoil", [other_slope, other_weight, swapped_layers])
def test_a_changed_layer_is_not_proved(spoil):
    (step,) = vkpass.verify(
        *layers("cpu"), [spoilt_split(spoil)], stage="given", shrink=False
    ).steps
    assert step.verdict == "refuted" and not prove(step.before, inlined(step.after)).proved


@pytest.mark.parametrize("spoil", [other_slope, swapped_layers])
def test_a_changed_layer_with_no_weights_is_refuted(spoil):
    assert vkpass.verify(*layers("meta"), [spoilt_split(spoil)], stage="given").verdict == "refuted"


def caller(function, *args, **kwargs):
    """A graph of `x` and `y` that calls the traced function. Each argument names an input."""
    graph = Graph()
    nodes = {name: graph.placeholder(name) for name in "xy"}
    given = [nodes[name] for name in args], {key: nodes[name] for key, name in kwargs.items()}
    graph.output(graph.call_module("piece", tuple(given[0]), given[1]))
    return GraphModule({"piece": torch.fx.symbolic_trace(function)}, graph)


def is_flat(module):
    return not module.graph.find_nodes(op="call_module")


def test_arguments_are_bound_as_python_binds_them():
    def piece(a, b, c=3):
        return {"sum": a - b * c, "same": a}

    module = caller(piece, b="x", a="y")
    assert is_flat(inlined(module)) and inlined(module)(1, 2) == module(1, 2)
    for args, kwargs in [("x", {}), ("xyxy", {}), ("xy", {"a": "x"}), ("xy", {"d": "x"})]:
        assert not is_flat(inlined(caller(piece, *args, **kwargs)))


def test_a_list_that_is_edited_stays_one_object():
    module = caller(lambda a, b: [a, b], "x", "y")
    x, _, call, output = module.graph.nodes
    with module.graph.inserting_before(output):
        module.graph.call_function(operator.setitem, (call, 1, x))
    assert inlined(module)(1, 2) == [1, 1]


def test_constants_of_one_name_in_two_pieces_stay_apart():
    piece = torch.fx.symbolic_trace(lambda a: a * torch.tensor([2.0]))
    other = copy.deepcopy(piece)
    other._tensor_constant0 += 1
    graph = Graph()
    graph.output(graph.call_module("b", (graph.call_module("a", (graph.placeholder("x"),)),)))
    flat = inlined(GraphModule({"a": piece, "b": other}, graph))
    assert is_flat(flat) and flat(1) == 6

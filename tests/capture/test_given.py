"""The stage `given`, on graphs that call layers."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.quantization import HistogramObserver
from torch.fx import GraphModule, Transformer, symbolic_trace
from torch.fx.experimental.optimization import fuse, remove_dropout

import vkpass
from tools.third_party_programs import conv_norm, of, traced


def given(model, args, *passes, **options):
    return vkpass.verify(model, args, passes, stage="given", **options)


def forgets_the_bias(module: GraphModule):
    fused = fuse(module)
    fused.get_submodule("0").bias.data.zero_()
    return fused


def test_a_fold_of_weights_is_judged_and_the_model_is_left_alone():
    model, args = traced(*conv_norm())
    code, weights = model.code, copy.deepcopy(model.state_dict())

    def in_place(module: GraphModule):
        module.get_submodule("0").weight.data.mul_(2)

    assert given(model, args, fuse, expect=[vkpass.count(nn.BatchNorm2d, 1, 0)]).ok
    assert given(model, args, forgets_the_bias).verdict == "refuted"
    assert given(model, args, in_place).verdict == "refuted"
    assert model.code == code
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_pass_that_tracing_hid_from_its_layers_is_sent_to_the_stage():
    (step,) = vkpass.verify(*traced(*conv_norm()), [fuse]).steps
    assert any('stage="given"' in note for note in step.notes)


def test_a_pass_gets_the_meta_and_the_result_of_the_pass_before():
    model, args = traced(*conv_norm())
    model.meta["mark"], model.graph.output_node().meta["mark"], seen = 1, 2, []

    def look(module):
        seen.append((module.meta.get("mark"), module.graph.output_node().meta.get("mark")))
        seen.append(len(module.graph.find_nodes(op="call_module")))

    def crashes(module):
        module.get_submodule("0").weight.data.zero_()
        raise ValueError

    report = given(model, args, look, crashes, fuse, look, allow_unchanged=True)
    assert [step.verdict for step in report.steps][1:3] == ["crashed", "tested"]
    assert seen[:2] == [(1, 2), 3] and seen[3] == 2


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.range = 2.0, slice(0, 4)
        self.register_buffer("shift", torch.randn(4), persistent=False)

    def forward(self, x):
        return x[self.range] * self.factor + self.shift


@pytest.mark.parametrize(
    ("name", "value", "verdict"),
    [
        ("factor", 2.0, "unchanged"),
        ("factor", 3.0, "refuted"),
        ("range", slice(1, 5), "refuted"),
        ("shift", torch.ones(4), "refuted"),
    ],
)
def test_an_attribute_that_a_layer_does_not_print_counts(name, value, verdict):
    graph = torch.fx.Graph()
    graph.output(graph.call_module("scale", (graph.placeholder("x"),)))
    model = GraphModule({"scale": Scale()}, graph)
    report = given(model, (torch.randn(8),), lambda module: setattr(module.scale, name, value))
    assert report.steps[0].verdict == verdict


@pytest.mark.parametrize(("training", "verdict"), [(False, "proved"), (True, "refuted")])
def test_a_layer_keeps_its_mode(training, verdict):
    model, args = of(lambda m, x: m.drop(x.sin()).cos(), 4, 8, drop=nn.Dropout())
    assert given(*traced(model.train(training), args), remove_dropout).verdict == verdict


def test_running_statistics_are_state():
    model, args = conv_norm()

    def forgets(module):
        module.get_submodule("1").momentum = 0.0

    assert given(*traced(model.train(), args), forgets).verdict == "refuted"
    assert given(*traced(model.eval(), args), forgets).ok


@pytest.mark.parametrize(("method", "ok"), [("clone", True), ("detach", False)])
def test_the_gradients_of_a_layer_count_with_backward(method, ok):
    def rewire(graph):
        first, second, _ = graph.find_nodes(op="call_module")
        with graph.inserting_before(second):
            second.args = (graph.call_method(method, (first,)),)

    assert given(*traced(*conv_norm()), rewire, backward=True).ok == ok


@pytest.mark.parametrize(("target", "ok"), [(torch.Tensor.neg, True), (torch.abs, False)])
def test_a_transformer_is_built_around_the_copy(target, ok):
    class Replace(Transformer):
        def call_function(self, _, args, kwargs):
            return super().call_function(target, args, kwargs)

    model, args = symbolic_trace(lambda x: torch.neg(x)), (torch.rand(4),)
    assert [given(model, args, each).ok for each in (Replace, Replace(model))] == [ok, ok]


@pytest.mark.parametrize(("last", "verdict"), [(nn.Identity(), "tested"), (nn.Tanh(), "refuted")])
def test_a_module_with_no_graph_is_judged_whole(last, verdict):
    def wrap(module):
        wrapper = nn.Sequential(module, last)
        vars(wrapper)["graph_module"] = module
        return wrapper

    assert given(*traced(*conv_norm()), wrap).verdict == verdict


class Clipping(HistogramObserver):
    def forward(self, x):
        return super().forward(x).clamp(-1, 1)


@pytest.mark.parametrize(("observer", "ok"), [(HistogramObserver, True), (Clipping, False)])
def test_an_observer_may_reject_nan_but_may_not_change_values(observer, ok):
    def observe(module):
        module.observer = observer()
        x, sin, _ = module.graph.nodes
        with module.graph.inserting_before(sin):
            sin.args = (module.graph.call_module("observer", (x,)),)

    assert given(symbolic_trace(lambda x: x.sin()), (torch.randn(64),), observe).ok == ok


def test_a_model_with_no_graph_is_refused():
    with pytest.raises(vkpass.UsageError, match="symbolic_trace"):
        given(*conv_norm(), fuse)


class Caches(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("keys", "values", "offset"):
            self.register_buffer(name, torch.zeros(4))

    def forward(self, x):
        self.keys.add_(x)
        self.values.add_(x.clone().sin())
        return self.keys * self.values + self.offset


def without_clone(module):
    (node,) = (node for node in module.graph.nodes if "clone" in str(node.target))
    node.replace_all_uses_with(node.args[0])
    module.graph.erase_node(node)
    return module


@pytest.mark.parametrize(
    ("tied", "name", "value", "verdict"),
    [
        (False, "values", lambda m: m.values.clone(), "proved"),
        (False, "values", lambda m: m.keys, "unknown"),
        (False, "offset", lambda m: m.keys[:1], "unknown"),
        (True, "values", lambda m: m.keys, "proved"),
        (True, "values", lambda m: m.keys.clone(), "unknown"),
    ],
)
def test_written_weights_have_to_share_memory_as_they_did(tied, name, value, verdict):
    def edit(module):
        module = without_clone(copy.deepcopy(module))
        setattr(module, name, value(module))
        return module

    args = (torch.randn(4),)
    model = torch.export.export(Caches(), args).module()
    model.values = model.keys if tied else model.values
    assert given(model, args, edit).verdict == verdict


@pytest.mark.parametrize(
    ("device", "edit", "ok"),
    [
        ("cpu", lambda weight: None, True),
        ("cpu", lambda weight: weight.requires_grad_(False), False),
        ("meta", lambda weight: weight.data * 2, True),
        ("meta", lambda weight: weight.data.mul_(2), False),
        ("meta", nn.init.zeros_, False),
    ],
)
def test_an_edit_that_leaves_the_bits_of_a_weight_still_counts(device, edit, ok):
    def edits(module):
        edit(module.layer.weight)
        return without_clone(module)

    model, (x,) = traced(*of(lambda m, x: m.layer(x.clone()).sin(), 4, 3, layer=nn.Linear(3, 3)))
    assert given(model.to(device), (x.to(device),), edits, backward=device == "cpu").ok == ok

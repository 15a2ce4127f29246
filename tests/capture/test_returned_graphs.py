import copy
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch

import vkpass
from tests.rewriting import aten, kinds, randn, retarget, verify
from vkpass.results import Kind

spoil = retarget(aten.sin.default, aten.cos.default)
Result = namedtuple("Result", "module changed")

WRAPPERS = {
    "module and flag": lambda module: (module, True),
    "graph and flag": lambda module: (module.graph, True),
    "flag first": lambda module: [True, module],
    "named tuple": lambda module: Result(module, True),
    "dataclass": make_dataclass("Result", ["module"]),
    "dict": lambda module: {"module": module, "graph": module.graph},
    "like a PassResult": lambda module: SimpleNamespace(graph_module=module, modified=True),
    "forward": lambda module: module.forward,
}


def judged(wrap, change=lambda graph: None):
    def rewrite(module):
        add = module.graph.find_nodes(op="call_function", target=aten.add.Tensor)[0]
        add.args = add.args[::-1]  # sound, and made in place
        new = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        change(new.graph)
        return wrap(new)

    return verify(lambda x, y: x.sin() + y, (randn(4), randn(4)), [vkpass.on_module(rewrite)])


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_graph_that_a_pass_returns_is_judged_however_it_is_wrapped(wrap):
    assert judged(wrap, spoil).verdict == "refuted"
    assert judged(wrap).ok


@pytest.mark.parametrize(
    "wrap", [lambda module: (module, copy.deepcopy(module)), torch.nn.Sequential]
)
def test_a_result_that_is_not_one_graph_is_unknown(wrap):
    report = judged(wrap)
    assert report.verdict == "unknown" and kinds(report) == [Kind.NOT_CHECKED]


@pytest.mark.parametrize("result", [True, 3, (None, 2), {"fused": ["sin"]}])
def test_a_result_with_no_graph_leaves_the_edits_in_place_to_be_judged(result):
    assert judged(lambda module: result, spoil).ok


class KeepsItsResult(torch.nn.Module):
    result = None

    def forward(self, x):
        self.result = torch.empty_like(x) if self.result is None else self.result
        return self.result.copy_(x.sin())


def test_a_returned_layer_is_not_left_with_fake_tensors():
    def replay(module: torch.fx.GraphModule):
        graph = torch.fx.Graph()
        x = graph.node_copy(module.graph.find_nodes(op="placeholder")[0])
        kept = graph.call_module("layer", (x,))
        graph.output((graph.call_function(torch.ops.aten.clone.default, (kept,)),))
        return torch.fx.GraphModule({"layer": KeepsItsResult()}, graph)

    vkpass.verify(lambda x: x.sin(), (torch.randn(4),), [replay], stage="post_grad").assert_ok()

"""A pass has fired if it changed something live, or added nodes."""

import pytest
import torch
from torch.fx import symbolic_trace

import vkpass
from vkpass.values.snapshot import same_graph

aten = torch.ops.aten


def check(member, model=None):
    model = model or torch.nn.LayerNorm(8)
    return vkpass.verify(model, (torch.linspace(-2, 2, 8),), [member], shrink=False)


def matches_nothing(graph):
    graph.eliminate_dead_code()


def forgets_to_use_its_replacement(graph):
    with graph.inserting_before(graph.output_node()):
        graph.call_function(aten.neg.default, (graph.find_nodes(op="placeholder")[0],))


def test_adding_a_dead_node_is_firing_and_the_report_says_that_nothing_uses_it():
    report = check(forgets_to_use_its_replacement)
    assert report.ok
    assert any(
        "nothing uses the nodes that the pass added" in note for note in report.steps[0].notes
    )


def test_removing_dead_nodes_is_not_firing():
    report = check(matches_nothing)
    assert report.steps[0].diff
    assert report.verdict == "unchanged" and report.never_fired and not report.ok


def test_a_pass_can_say_that_dead_code_is_its_job():
    def sweep(graph):
        graph.eliminate_dead_code()

    sweep.removes_dead_code = True
    assert check(sweep).verdict == check("cleanup").verdict == "proved"


def test_an_unused_write_is_not_dead():
    def model(x):
        x.add_(1)
        return torch.ones(2)

    def sweep(graph):
        graph.erase_node(graph.find_nodes(op="call_function", target=aten.add_.Tensor)[0])

    assert check(sweep, model).verdict == "refuted"


@pytest.mark.parametrize(
    ("call", "same"), [(lambda x, i: x[i], False), (lambda x, i: aten.permute.default(x, i), True)]
)
def test_a_list_is_a_tuple_only_to_an_operator(call, same):
    listed = symbolic_trace(lambda x: call(x, [0, 1]))
    tupled = symbolic_trace(lambda x: call(x, (0, 1)))
    assert same_graph(listed, tupled) == same
    assert bool(vkpass.diff(listed, tupled)) != same

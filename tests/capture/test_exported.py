"""An `ExportedProgram` as the model."""

from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.export import Dim, ExportedProgram, export

import vkpass
from tools.third_party_programs import batched, exported, mlp, of, weight

aten = torch.ops.aten


def decompose(program: ExportedProgram):
    return program.run_decompositions()


def test_a_pass_from_program_to_program_is_judged_at_other_sizes():
    report = vkpass.verify(*batched(*mlp()), [decompose])
    assert report.ok and report.options["stage"] == "given"
    assert any("shape[0] =" in run for run in report.steps[0].runs)


def test_another_stage_traces_the_program_again():
    program, args = exported(*of(lambda m, x: x.view(4, 8) * m.w, 4, 8, w=weight(8)))
    assert vkpass.verify(program, args, ["eliminate-noops"], stage="aten").verdict == "proved"


@pytest.mark.parametrize(("largest", "ok"), [(8, True), (64, False)])
def test_a_pass_has_to_hold_over_the_range_of_a_dynamic_size(largest, ok):
    def first_rows(graph):
        (node,) = graph.find_nodes(op="call_function", target=aten.sin.default)
        with graph.inserting_before(node):
            node.args = (graph.call_function(aten.slice.Tensor, (node.args[0], 0, 0, 8)),)

    model, args = of(lambda m, x: x.sin().sum(0), 4, 3)
    program = export(model, args, dynamic_shapes=({0: Dim("rows", max=largest)},))
    assert vkpass.verify(program, args, [first_rows]).ok == ok


def rows(function, largest=64):
    """The program and its arguments, with a dynamic number of rows unless `largest` is None."""
    shapes = largest and ({0: Dim("rows", max=largest)},)
    return exported(*of(lambda _, x: function(x), 4, 3), dynamic_shapes=shapes)


def refuting(report):
    return [finding.kind for finding in report.all_findings if finding.verdict == "refuted"]


@pytest.mark.parametrize(
    ("largest", "kinds"), [(64, []), (128, []), (8, ["pinned-size"]), (None, ["pinned-size"])]
)
def test_a_program_has_to_keep_taking_its_sizes(largest, kinds):
    (before, args), (after, _) = rows(lambda x: x.clone().sin()), rows(torch.sin, largest)
    report = vkpass.verify(before, args, [lambda program: after, decompose], allow_unchanged=True)
    assert refuting(report) == kinds and report.ok == (not kinds)
    assert refuting(vkpass.verify_rewrite(before, after, args)) == kinds


def test_the_declared_sizes_count_when_a_program_is_traced_again():
    def four_rows(graph):
        (node,) = graph.find_nodes(op="call_function", target=aten.mean.dim)
        with graph.inserting_before(node):
            total = graph.call_function(aten.sum.dim_IntList, node.args)
        node.target, node.args = aten.div.Tensor, (total, 4)

    for largest, kinds in ((None, []), (64, ["value"])):
        program, args = rows(lambda x: x.mean(0), largest)
        report = vkpass.verify(program, args, [four_rows], stage="aten", shrink=False)
        assert refuting(report) == kinds
        assert refuting(vkpass.verify_rewrite(program, lambda x: x.sum(0) / 4, args)) == kinds


def test_a_module_that_keeps_its_graph_is_run_whole_and_has_no_cost():
    (step,) = vkpass.verify(*exported(*mlp()), [torch.export.unflatten]).steps
    assert step.verdict == "tested" and step.cost_after is None


@pytest.mark.parametrize(("factor", "ok"), [(1.0, True), (1.01, False)])
def test_a_pass_may_change_the_signature_and_the_state_dict(factor, ok):
    def fold(program: ExportedProgram):
        folded = nn.Parameter(program.state_dict["a"] * program.state_dict["b"] * factor)
        return exported(*of(lambda m, x: x + m.folded, 4, 8, folded=folded))[0]

    model = of(lambda m, x: x + m.a * m.b, 4, 8, a=weight(8), b=weight(8))
    assert vkpass.verify(*exported(*model), [fold]).ok == ok


def test_a_pass_that_holds_the_program_edits_the_copy():
    program, args = exported(*mlp())
    bias = program.state_dict["0.bias"].clone()

    def edits(graph_module):
        program.state_dict["0.bias"].data.add_(1)

    assert vkpass.verify(program, args, [edits]).verdict == "refuted"
    assert torch.equal(program.state_dict["0.bias"], bias)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.randn(4))

    def forward(self, x, *, scale):
        self.total.add_(x)
        return {"scaled": x * scale}


def test_a_write_to_a_buffer_has_to_stay():
    def drops_the_write(graph):
        (node,) = graph.find_nodes(op="call_function", target=aten.add_.Tensor)
        graph.erase_node(node)

    args, kwargs = (torch.randn(4),), {"scale": torch.randn(4)}
    program = export(Counter(), args, kwargs)
    assert vkpass.verify(program, args, [decompose], kwargs=kwargs).ok
    assert vkpass.verify(program, args, [drops_the_write], kwargs=kwargs).verdict == "refuted"


def test_a_graph_that_does_not_fit_the_signature_is_invalid():
    def adds_an_input(graph):
        with graph.inserting_before():
            graph.placeholder("extra")

    (step,) = vkpass.verify(*exported(*mlp()), [adds_an_input]).steps
    assert [finding.kind for finding in step.findings] == ["invalid-graph"]


def test_arguments_of_other_sizes_are_refused():
    with pytest.raises(vkpass.UsageError):
        vkpass.verify(exported(*mlp())[0], (torch.randn(3, 16),), [decompose])


@pytest.mark.parametrize(("count", "kinds"), [(4, []), (8, ["pinned-size"])])
@pytest.mark.parametrize("largest", [None, 64])
def test_a_program_has_to_keep_taking_the_given_inputs(largest, count, kinds):
    before, args = rows(lambda x: x.clone().sin(), largest)
    shapes = largest and ({0: Dim("rows", min=count - 2, max=largest)},)
    after, _ = exported(*of(lambda _, x: x.sin(), count, 3), dynamic_shapes=shapes)
    assert refuting(vkpass.verify(before, args, [lambda program: after])) == kinds


@pytest.mark.parametrize(("dynamic", "kinds"), [(False, []), (True, ["pinned-size"])])
def test_a_pass_that_exports_a_module_has_to_keep_its_sizes_dynamic(dynamic, kinds):
    after, args = rows(torch.sin, None)
    module = torch.fx.symbolic_trace(lambda x: x.clone().sin())
    report = vkpass.verify(module, args, [lambda module: after], stage="given", dynamic=dynamic)
    assert refuting(report) == kinds


Pair, Swapped = namedtuple("Pair", "a b"), namedtuple("Swapped", "b a")


@pytest.mark.parametrize(
    ("pack", "kinds"), [(Pair, []), (Swapped, ["structure"]), (lambda *ab: ab, ["structure"])]
)
def test_a_named_tuple_has_to_keep_its_fields(pack, kinds):
    before, args = rows(lambda x: Pair(x.clone().sin(), x.cos()), None)
    after, _ = rows(lambda x: pack(x.sin(), x.cos()), None)
    assert refuting(vkpass.verify(before, args, [lambda program: after])) == kinds

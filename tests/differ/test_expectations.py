import pytest
import torch
import torch.nn.functional as F
from torch.fx import symbolic_trace

import vkpass
from tests.differ.programs import aten, scale_into, traced
from vkpass import absent, count, present


def model(x):
    out = torch.empty_like(x)
    scale_into(out, F.silu(x @ x))
    return out @ x


@pytest.fixture(scope="module")
def graphs():
    with torch._inductor.config.patch(enable_auto_functionalized_v2=True):
        return [traced(model)], [traced(model, functional=True)]


@pytest.mark.parametrize(
    "op",
    [
        scale_into,
        torch.ops.differ_test.scale_into,
        torch.ops.differ_test.scale_into.default,
        "differ_test.scale_into",
        "differ_test::scale_into",
        "torch.ops.differ_test.scale_into.default",
    ],
    ids=repr,
)
def test_every_spelling_of_an_op_sees_through_its_wrapper(graphs, op):
    assert count(op, before=1, after=1).check(*graphs).met
    assert count(op, before=0, after=1, wrapped=True).check(*graphs).met
    assert count(op, delta=-1, wrapped=False).check(*graphs).met
    assert present(op).check(*graphs).met
    assert not absent(op).check(*graphs).met


@pytest.mark.parametrize(
    "op",
    [
        torch.ops.higher_order.auto_functionalized_v2,
        "auto_functionalized_v2",
        "auto_functionalized_v2(differ_test.scale_into)",
    ],
    ids=str,
)
def test_a_wrapper_is_counted_too(graphs, op):
    assert count(op, before=0, after=1).check(*graphs).met


def test_an_unmet_expectation_says_what_was_found(graphs):
    result = count(aten.mm, before=2, after=1).check(*graphs)
    assert not result.met
    assert result.text == "aten.mm has count before=2, after=1"
    assert result.found == "2 before, 2 after (2 aten.mm.default)"


def test_an_op_that_exists_but_is_not_there_is_absent(graphs):
    assert absent("aten.slice_scatter").check(*graphs).met
    assert absent("auto_functionalized").check(*graphs).met
    assert not present(aten.bmm).check(*graphs).met


@pytest.mark.parametrize(
    "name", ["aten.mmm", "aten.mm.defualt", "differ_test.scale_in", "mm", "", "torch.sinn", "a(b)"]
)
def test_a_misspelt_name_is_never_absent(graphs, name):
    with pytest.raises(vkpass.UsageError, match="no op, kernel or function is named"):
        absent(name).check(*graphs)


def test_a_misspelling_gets_a_suggestion(graphs):
    with pytest.raises(vkpass.UsageError, match=r"did you mean aten\.silu"):
        absent("aten.sliu").check(*graphs)


@pytest.mark.parametrize("op", [F.silu, aten.silu, "aten.silu", "torch.nn.functional.silu"])
def test_a_torch_function_and_its_op_are_found_at_every_stage(graphs, op):
    early = [symbolic_trace(lambda x: F.silu(x))]
    assert count(op, before=1, after=1).check(early, graphs[1]).met


def test_methods_and_modules_are_counted():
    early = [symbolic_trace(torch.nn.Sequential(torch.nn.ReLU())), symbolic_trace(lambda x: x.t())]
    assert count(torch.nn.ReLU, after=1).check([], early).met
    assert count(torch.Tensor.t, after=1).check([], early).met


def test_counts_add_up_over_graphs_and_branches():
    branching = traced(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    assert count(aten.sin, after=2).check([], [branching, traced(lambda x: x.sin())]).met


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: count(aten.mm), "at least one of"),
        (lambda: count(aten.mm, after=-1), "after should be a count"),
        (lambda: count(aten.mm, before="2"), "before should be a count"),
        (lambda: count(aten.mm, before=1, after=1, delta=1), "contradicts"),
        (lambda: present([aten.mm]), "op should be"),
        (lambda: absent(aten.mm, wrapped="yes"), "wrapped should be"),
    ],
)
def test_an_impossible_request_is_refused(make, message):
    with pytest.raises(vkpass.UsageError, match=message):
        make()

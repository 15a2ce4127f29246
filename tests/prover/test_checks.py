"""A write stays behind the run-time check that guards it."""

import pytest
import torch

import vkpass
from tests.prover.pairs import attempt

aten = torch.ops.aten


def arguments():
    return torch.zeros(4, 8), torch.tensor([0, 1]), torch.ones(2, 8)


def checked_first(cache, slots, rows):
    torch._assert_async((slots < 2).all())
    cache.index_put_((slots,), rows)
    return rows * 2


def written_first(cache, slots, rows):
    cache.index_put_((slots,), rows)
    torch._assert_async((slots < 2).all())
    return rows * 2


def test_a_write_may_move_behind_a_check_and_not_ahead_of_it():
    assert attempt(written_first, checked_first, *arguments()).proved
    assert not attempt(checked_first, written_first, *arguments()).proved
    assert attempt(checked_first, written_first, *arguments(), donated={0}).proved


def sink_checks(graph):
    (check,) = (node for node in graph.nodes if "_assert_async" in str(node.target))
    graph.output_node().prepend(check)


def sink_checks_and_rewrite(graph):
    sink_checks(graph)
    (product,) = graph.find_nodes(op="call_function", target=aten.mul.Tensor)
    product.target, product.args = aten.add.Tensor, (product.args[0],) * 2


@pytest.mark.parametrize(
    ("member", "stage"),
    [(sink_checks, "aten"), (sink_checks_and_rewrite, "aten"), (sink_checks, "pre_grad")],
)
@pytest.mark.parametrize(("model", "ok"), [(checked_first, False), (written_first, True)])
def test_a_check_that_sinks_below_a_write_is_not_ok(member, stage, model, ok):
    report = vkpass.verify(model, arguments(), [member], stage=stage, shrink=False)
    assert report.ok == ok and (ok or report.verdict == "unknown")


@pytest.mark.parametrize("model", [checked_first, written_first])
def test_functionalization_and_its_reverse_are_ok(model):
    passes = ["functionalize", "defunctionalize"]
    vkpass.verify(model, arguments(), passes, allow_unchanged=True).assert_ok()

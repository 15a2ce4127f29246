import pytest
import torch

import vkpass
from vkpass.models.decoder import build
from vkpass.results import Cost

aten = torch.ops.aten
ROW = 4 * 256  # the bytes of 256 floats


def costs(before, after, *args, **options):
    (step,) = vkpass.verify_rewrite(before, after, args, **options).steps
    return step.cost_before, step.cost_after


def materialise(graph):
    """It gives the new node no `meta`, as many passes do."""
    (node,) = graph.find_nodes(op="call_function", target=aten.expand.default)
    with graph.inserting_after(node):
        copy = graph.call_function(aten.clone.default, (node,))
    node.replace_all_uses_with(copy, lambda user: user is not copy)


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"stage": "functional"}])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_materialised_expand_costs_its_size(options, device):
    x = torch.randn(256).to(device)
    report = vkpass.verify(lambda x: x.expand(512, -1).amax(0), (x,), [materialise], **options)
    (step,) = vkpass.Report.from_json(report.to_json()).steps
    assert report.ok
    assert (step.cost_before, step.cost_after) == (Cost(ROW, ROW), Cost(513 * ROW, 513 * ROW))


def test_a_buffer_lives_until_its_last_view_is_used():
    def early(x):
        return x.sin().sum() + x.cos().sum()

    def late(x):
        view = x.sin().view(-1)
        other = x.cos().sum()
        return view.sum() + other

    written = 2 * ROW + 12
    assert costs(early, late, torch.randn(256)) == (
        Cost(ROW + 8, written),
        Cost(2 * ROW + 4, written),
    )


def test_an_unused_member_of_a_result_is_freed():
    before, _ = costs(lambda x: x.cummax(0)[0].repeat(3), lambda x: x.repeat(3), torch.ones(256))
    assert before == Cost(4 * ROW, 6 * ROW)


def test_a_write_in_place_allocates_nothing_and_counts_only_what_it_writes():
    def copying(cache, at, row):
        cache.copy_(cache.index_put((at,), row))

    def in_place(cache, at, row):
        cache.index_put_((at,), row)

    args = torch.zeros(16, 256), torch.tensor([3]), torch.randn(1, 256)
    assert costs(copying, in_place, *args) == (Cost(16 * ROW, 32 * ROW), Cost(0, ROW))


def test_stale_metadata_is_not_believed():
    def widen(graph):
        (node, _) = graph.find_nodes(op="call_function", target=aten._to_copy.default)
        node.update_kwarg("dtype", torch.float64)

    x = torch.randn(256).half()
    (step,) = vkpass.verify(lambda x: x.float().half(), (x,), [widen]).steps
    assert step.cost_after.bytes_written - step.cost_before.bytes_written == ROW


def test_a_folded_constant_stays_live():
    def fold(module: torch.fx.GraphModule):
        (node,) = module.graph.find_nodes(op="call_function", target=aten.ones.default)
        module.table = torch.ones(256)
        node.op, node.target, node.args, node.kwargs = "get_attr", "table", (), {}

    def model(x):
        return (x * torch.ones(256).sum()).sin()

    (step,) = vkpass.verify(model, (torch.randn(256),), [fold]).steps
    assert step.cost_after.peak_live_bytes == step.cost_before.peak_live_bytes + ROW
    assert step.cost_after.bytes_written == step.cost_before.bytes_written - ROW


def test_defunctionalising_saves_the_clones():
    (step,) = vkpass.verify(*build(layers=1), ["defunctionalize"], stage="functional").steps
    assert step.cost_after.bytes_written < step.cost_before.bytes_written

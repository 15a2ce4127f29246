"""What Inductor changes on purpose is no refutation, and excuses no real fault."""

import pytest
import torch
from torch._inductor import config
from torch._inductor.fx_passes import joint_graph

import vkpass
from tests.regions.region_models import blocked_silu
from tests.watching.compiling import (
    POST,
    aten,
    commute,
    named,
    step_named,
    swap,
    watched,
    wave,
    waves,
)


def test_inductors_own_stream_does_not_excuse_a_wrong_distribution(monkeypatch):
    replace = joint_graph.replace_random_passes

    def faulty(module):
        swap(aten.rand.default, aten.randn.default)(module.graph)
        return replace(module)

    monkeypatch.setattr(joint_graph, "replace_random_passes", faulty)
    report = watched(lambda x: x + torch.rand(4, 8), waves()[:1])
    assert "replace_random_passes" in named(report, "refuted")[0]


def test_a_users_pass_may_not_merge_two_draws():
    def merge(graph):
        first, second = [node for node in graph.nodes if "inductor_random" in str(node.target)]
        second.replace_all_uses_with(first)

    report = watched(lambda x: x * torch.rand(4, 8) - torch.rand(4, 8), waves()[:1], {POST: merge})
    assert named(report, "refuted") == [f"{POST}: merge"]


def transposing(graph):
    """The same values, in the other layout."""
    (result,) = graph.output_node().args[0]
    with graph.inserting_before(graph.output_node()):
        flipped = graph.call_function(aten.permute.default, (result, [1, 0]))
        options = {"memory_format": torch.contiguous_format}
        packed = graph.call_function(aten.clone.default, (flipped,), options)
        back = graph.call_function(aten.permute.default, (packed, [1, 0]))
    graph.output_node().replace_input_with(result, back)


def test_strides_count_only_if_the_compiled_result_keeps_them():
    with config.patch({POST: transposing}), vkpass.watch() as restored:
        assert torch.compile(wave)(*waves()).is_contiguous()
    step = step_named(restored.report, "transposing")
    assert step.verdict == "tested" and "the compiled result is as before" in step.notes[0]
    with config.patch(joint_custom_post_pass=transposing), vkpass.watch() as kept:
        shows = not torch.compile(wave)(*waves()).is_contiguous()
    assert shows or torch.__version__ >= "2.14"  # which restores the strides here too
    assert [f.kind for f in step_named(kept.report, "transposing").findings] == ["strides"] * shows


@pytest.mark.parametrize("aliases", [False, True])
def test_restored_strides_excuse_no_alias_in_a_graph_that_must_not_run(aliases):
    def edit(graph):
        output = graph.output_node()
        first, *rest = output.args[0]
        output.args = ((first,),)
        transposing(graph)
        if aliases:
            rest[0] = rest[0].args[0]
        output.args = ((*output.args[0], *rest),)

    def program(x, y):
        return x.sin(), y.clone(), blocked_silu(x, False)

    report = watched(program, waves(), {POST: edit}, passes=[POST], stateful=[blocked_silu])
    assert report.ok != aliases, report


def test_an_alias_that_a_later_pass_copies_again_is_no_refutation():
    def drop_copy(graph):
        (copy,) = graph.find_nodes(op="call_function", target=aten.clone.default)
        copy.replace_all_uses_with(copy.args[0])
        graph.erase_node(copy)

    def copy_again(graph):
        output = graph.output_node()
        with graph.inserting_before(output):
            source = output.args[0][0]
            output.replace_input_with(source, graph.call_function(aten.clone.default, (source,)))

    def run(settings):
        with config.patch(settings), vkpass.watch() as watcher:
            torch.compile(lambda x: x.clone())(waves()[0])
        return named(watcher.report, "refuted")

    assert run({"post_grad_custom_pre_pass": drop_copy, POST: copy_again}) == []
    assert run({POST: drop_copy}) == [f"{POST}: drop_copy"]


def test_an_output_that_autograd_rebuilds_may_alias_its_input():
    def program(x, picks):
        x[picks] = 1.0
        return x, x[1:], x.sum()

    assert watched(program, (waves()[0], torch.tensor([0, 2]))).ok


def test_a_guard_that_dynamo_checks_is_no_refutation():
    def for_four_rows(graph):
        if graph.output_node().args[0][0].meta["val"].shape[0] == 4:
            commute(graph)

    assert watched(wave, waves(), {POST: for_four_rows}, compile={"dynamic": True}).ok


def test_a_size_that_is_baked_in_without_a_guard_is_refuted():
    def bake(graph):
        (node,) = graph.find_nodes(op="call_function", target=aten.mul.Tensor)
        node.args = (node.args[0], 4)

    report = watched(lambda x: x * x.shape[0], waves()[:1], {POST: bake}, compile={"dynamic": True})
    assert named(report, "refuted") == [f"{POST}: bake"]


def test_an_optimizers_update_in_place_raises_no_alarm():
    def update(x, y):
        torch._foreach_add_([x, y], [x.sin(), y.cos()])
        return x * y

    with vkpass.watch() as watcher:
        torch.compile(update)(*waves())
    assert watcher.report.ok, watcher.report
    assert step_named(watcher.report, "reinplace").verdict in ("proved", "tested")


def test_an_alias_that_is_copied_again_does_not_excuse_the_next_one():
    def drop_copies(graph):
        for copy in graph.find_nodes(op="call_function", target=aten.clone.default):
            copy.replace_all_uses_with(copy.args[0])
            graph.erase_node(copy)

    def run(restored):
        def copy_again(graph):
            output = graph.output_node()
            with graph.inserting_before(output):
                for source in output.args[0][:restored]:
                    copy = graph.call_function(aten.clone.default, (source,))
                    output.replace_input_with(source, copy)

        settings = {"post_grad_custom_pre_pass": drop_copies, POST: copy_again}
        with config.patch(settings), vkpass.watch() as watcher:
            torch.compile(lambda x, y: (x.clone(), y.clone()))(*waves())
        return step_named(watcher.report, "drop_copies")

    assert run(restored=2).verdict.clean
    assert run(restored=1).findings[0].message == "output[1] now shares memory with input y"


def test_the_strides_of_a_gradient_need_no_compiled_result_to_excuse_them():
    def attend(q, k, v):
        return (q @ k.transpose(-2, -1) / 4.0).softmax(-1) @ v

    torch.manual_seed(0)
    report = watched(attend, [torch.randn(2, 4, 8, 16, requires_grad=True) for _ in range(3)])
    assert step_named(report, "_sfdp_pattern_").verdict == "tested"


def padding(graph):
    (result,) = graph.output_node().args[0]
    with graph.inserting_before(graph.output_node()):
        wide = graph.call_function(aten.constant_pad_nd.default, (result, [0, 3]))
        cut = graph.call_function(aten.slice.Tensor, (wide, 1, 0, -3))
    with result.meta["val"].fake_mode:
        wide.meta["val"] = aten.constant_pad_nd(result.meta["val"], [0, 3])
        cut.meta["val"] = wide.meta["val"][:, :-3]
    graph.output_node().replace_input_with(result, cut)


@pytest.mark.parametrize(
    ("edit", "by_inductor", "ok"),
    [(padding, True, True), (padding, False, False), (transposing, True, False)],
)
def test_only_inductor_may_pad_the_rows_of_a_result(monkeypatch, edit, by_inductor, ok):
    if by_inductor:
        own = "torch._inductor.fx_passes.joint_graph.canonicalize_aten_ir_passes"
        monkeypatch.setattr(own, lambda module: edit(module.graph))
    report = watched(wave, waves(), {} if by_inductor else {"joint_custom_post_pass": edit})
    assert [f.kind for f in report.all_findings] == ["strides"] * (not ok)

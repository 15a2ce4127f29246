"""Each kind of fault across ranks is refuted, and its sound twin passes."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import vkpass
from tests.cases.ranks import (
    bias_fused_before_all_reduce,
    dead_collective_removed_on_one_rank,
    overlapped_matmul_averages,
    sequence_parallel_keeps_first_rows,
)
from tests.ranks.programs import (
    all_gather,
    all_reduce,
    aten,
    becomes,
    c10d,
    calls,
    dropping,
    kinds,
    on_rows,
    reduce_scatter,
    world,
)

CASES = {
    bias_fused_before_all_reduce: "value",
    dead_collective_removed_on_one_rank: "deadlock",
    overlapped_matmul_averages: "value",
    sequence_parallel_keeps_first_rows: "value",
}


def verify(model, rewritten, **options):
    return vkpass.verify_ranks(on_rows(model), [becomes(rewritten)], **options)


def first(report):
    return next(finding for finding in report.all_findings if finding.verdict)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__.rpartition(".")[2])
def test_a_reported_fault_is_refuted_and_its_repair_passes(case):
    assert CASES[case] in kinds(vkpass.verify_ranks(case.build, [case.faulty], world_size=4))
    vkpass.verify_ranks(case.build, [case.sound], world_size=4).assert_ok()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_another_order_of_summation_is_rounding(dtype):
    def build(rank, world_size):
        return all_reduce, (torch.randn(8, 16).to(dtype),)

    def in_a_ring(skipped):
        return becomes(lambda x: sum(reversed(all_gather(x).chunk(8)[skipped:])))

    vkpass.verify_ranks(build, [in_a_ring(0)], world_size=8).assert_ok()
    assert kinds(vkpass.verify_ranks(build, [in_a_ring(1)], world_size=8)) == {"value"}


def test_a_finding_names_the_rank():
    report = verify(all_reduce, lambda x: all_reduce(x) * (1 + dist.get_rank() // 2), world_size=3)
    assert first(report).counterexample.where == "rank 2's output[0]"


def test_a_pass_that_crashes_on_one_rank_names_it():
    report = vkpass.verify_ranks(
        on_rows(all_reduce), [lambda graph: 1 / (1 - dist.get_rank()) and None]
    )
    assert report.verdict == "crashed" and "rank 1" in first(report).message


def two_sums(x, swapped=False):
    parts = {0: x.sin(), 1: x[:3].cos()}
    sums = {key: all_reduce(parts[key]) for key in sorted(parts, reverse=swapped)}
    return torch.cat([sums[0], sums[1]])


def test_collectives_may_be_reordered_only_on_all_ranks():
    verify(two_sums, lambda x: two_sums(x, True)).assert_ok()
    finding = first(verify(two_sums, lambda x: two_sums(x, dist.get_rank() == 1)))
    assert finding.kind == "mismatched-calls"
    assert "rank 0" in finding.detail and "rank 1" in finding.detail
    assert "float32[6, 4]" in finding.detail and "float32[3, 4]" in finding.detail


@pytest.mark.parametrize(
    "odd",
    [
        lambda x: all_reduce(x, "max"),
        lambda x: all_reduce(x.double()).float(),
        lambda x: all_gather(reduce_scatter(x)),
    ],
    ids=["reduction", "dtype", "op"],
)
def test_ranks_must_meet_with_the_same_call(odd):
    report = verify(all_reduce, lambda x: odd(x) if dist.get_rank() else all_reduce(x))
    assert kinds(report) == {"mismatched-calls"}


def test_two_groups_that_are_waited_for_in_opposite_orders_deadlock():
    def verdict(order):
        groups = {}

        def model(x, names=(0, 1)):
            return sum(all_reduce(x * (1 + n), group=groups[dist.get_rank()][n]) for n in names)

        def build(rank, world_size):
            groups[rank] = [dist.new_group().group_name for _ in range(2)]
            return model, (torch.randn(6, 4),)

        return vkpass.verify_ranks(build, [becomes(lambda x: model(x, order()))])

    verdict(lambda: (1, 0)).assert_ok()
    assert kinds(verdict(lambda: (1, 0) if dist.get_rank() else (0, 1))) == {"deadlock"}


def swap(x, receives_first):
    other, received = 1 - dist.get_rank(), torch.empty_like(x)
    steps = [lambda: dist.send(x, other), lambda: dist.recv(received, other)]
    for step in reversed(steps) if receives_first else steps:
        step()
    return received


def test_two_ranks_that_both_receive_first_deadlock():
    def model(x):
        return swap(x, dist.get_rank() == 0)

    verify(model, lambda x: swap(x, dist.get_rank() == 1)).assert_ok()
    assert kinds(verify(model, lambda x: swap(x, True))) == {"deadlock"}


def test_a_read_before_the_wait_is_a_race():
    def overlapped(x, early):
        started = c10d.all_reduce(x, "sum", world())
        other = (started if early else x).cos()
        return c10d.wait_tensor(started).sin() + other

    def model(x):
        return all_reduce(x).sin() + x.cos()

    assert verify(model, lambda x: overlapped(x, False)).verdict == "proved"
    assert kinds(verify(model, lambda x: overlapped(x, True))) == {"race"}
    assert kinds(verify(all_reduce, lambda x: c10d.all_reduce(x, "sum", world()))) == {"race"}


def test_an_input_that_is_still_in_flight_at_the_end_is_a_race():
    def summing(x, waits=True):
        result, started = x.sin(), c10d.all_reduce_(x, "sum", world())
        if waits:
            c10d.wait_tensor(started)
        return result

    def model(x):
        result = x.sin()
        x.copy_(all_reduce(x))
        return result

    verify(model, summing).assert_ok()
    assert kinds(verify(model, lambda x: summing(x, False))) == {"race"}


def test_a_write_to_a_buffer_in_flight_is_a_race():
    def reusing(x, rows):
        buffer = torch.cat([x, x])
        started = c10d.all_gather_into_tensor(buffer[:6], 2, world())
        buffer[rows].zero_()
        return c10d.wait_tensor(started)

    verify(all_gather, lambda x: reusing(x, slice(6, 12))).assert_ok()
    assert kinds(verify(all_gather, lambda x: reusing(x, slice(5, 12)))) == {"race"}


def test_an_input_that_the_original_waits_for_may_be_in_flight():
    def model(x):
        return c10d.wait_tensor(x).sin()

    verify(model, lambda x: c10d.wait_tensor(x.view(-1)).view(6, 4).sin()).assert_ok()
    assert kinds(verify(model, lambda x: x.sin())) == {"race"}
    verify(lambda x: x.cos() + model(x), lambda x: x.cos() + x.sin()).assert_ok()


@pytest.mark.skipif(not hasattr(c10d, "isend"), reason="this torch cannot trace a send")
def test_a_send_must_be_waited_for():
    def exchange(x, waits):
        other = 1 - dist.get_rank()
        sent = c10d.isend(x, other, 0, world())
        received = c10d.irecv(torch.empty_like(x), other, 0, world())
        for started in waits(sent, received):
            c10d.wait_tensor(started)
        return received

    def model(x):
        return exchange(x, lambda *both: both)

    verify(model, lambda x: exchange(x, lambda *both: both[::-1])).assert_ok()
    assert kinds(verify(model, lambda x: exchange(x, lambda *both: both[1:]))) == {"race"}


def summed_in_place(x, **options):
    dist.all_reduce(y := x + 1, **options)
    return y.sin()


def test_a_wait_that_no_graph_shows_is_not_taken_for_granted():
    verify(lambda x: all_reduce(x + 1).sin(), summed_in_place).assert_ok()
    assert verify(summed_in_place, lambda x: summed_in_place(x, async_op=True)).verdict == "unknown"


def test_a_barrier_may_be_added_but_not_dropped():
    def fenced(x):
        dist.barrier()
        return x.sin()

    verify(lambda x: x.sin() * 1, fenced).assert_ok()
    assert verify(fenced, lambda x: x.sin()).verdict == "unknown"


def test_a_reduction_that_torch_rejects_does_not_pass():
    assert not verify(all_reduce, lambda x: all_reduce(x, "SUM")).ok


@pytest.mark.parametrize(
    ("buffer", "found"),
    [
        (lambda x: x.t().contiguous().t(), set()),
        (lambda x: torch.cat([x, x], 1)[:, :4], {"mismatched-calls"}),
        (lambda x: x.t().contiguous().t() if dist.get_rank() else x + 0, {"mismatched-calls"}),
    ],
    ids=["transposed", "gaps", "transposed on one rank"],
)
def test_an_in_place_collective_sees_memory_as_it_lies(buffer, found):
    def in_place(x):
        return c10d.wait_tensor(c10d.all_reduce_(buffer(x), "sum", world())).contiguous()

    assert kinds(verify(all_reduce, in_place)) == found


def test_an_all_reduce_may_work_in_place_only_on_a_tensor_of_its_own():
    def in_place(x):
        return c10d.wait_tensor(c10d.all_reduce_(x, "sum", world()))

    verify(lambda x: all_reduce(x + 1), lambda x: in_place(x + 1)).assert_ok()
    assert "mutation" in kinds(verify(lambda x: all_reduce(x) + 1, lambda x: in_place(x) + 1))


def test_the_dimensions_of_a_mesh_are_told_apart():
    def verdict(dims):
        meshes = {}

        def over(x, *names):
            for name in names:
                x = all_reduce(x, group=meshes[dist.get_rank()].get_group(name).group_name)
            return x

        def build(rank, world_size):
            meshes[rank] = init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"))
            return all_reduce, (torch.randn(6, 4),)

        return vkpass.verify_ranks(build, [becomes(lambda x: over(x, *dims))], world_size=6)

    verdict(["tp", "dp"]).assert_ok()
    assert kinds(verdict(["tp", "tp"])) == {"value"}


def test_a_random_draw_keeps_its_stream_when_a_wait_moves():
    def noisy(x, draws):
        started = c10d.all_reduce(x, "sum", world())
        noise = [torch.rand_like(x) for _ in range(draws)][-1]
        return c10d.wait_tensor(started) + noise

    def model(x):
        return all_reduce(x) + torch.rand_like(x)

    verify(model, lambda x: noisy(x, 1)).assert_ok()
    assert verify(model, lambda x: noisy(x, 2)).verdict == "refuted"


def split_reduce(how):
    """all_reduce as reduce_scatter and all_gather, in aten graphs and in Dynamo's."""

    def split(graph):
        for node in calls(graph, c10d.all_reduce):
            x, _, group = node.args
            with graph.inserting_before(node):
                part = graph.call_function(c10d.reduce_scatter_tensor.default, (x, how, 2, group))
                part = graph.call_function(c10d.wait_tensor.default, (part,))
            node.target, node.args = c10d.all_gather_into_tensor.default, (part, 2, group)

    return split


def row_parallel(rank, world_size):
    group = world()
    return lambda x, w: all_reduce(x @ w, group=group).relu(), (
        torch.randn(6, 4),
        torch.randn(4, 3),
    )


@pytest.mark.parametrize("stage", ["aten", "functional", "pre_grad", "joint", "post_grad"])
def test_every_stage(stage):
    vkpass.verify_ranks(row_parallel, [split_reduce("sum")], stage=stage).assert_ok()
    assert kinds(vkpass.verify_ranks(row_parallel, [split_reduce("max")], stage=stage)) == {"value"}


def test_an_exported_program_is_given_as_it_is():
    class Summed(torch.nn.Module):
        def forward(self, x):
            return all_reduce(x).relu()

    def build(rank, world_size):
        args = (torch.randn(6, 4),)
        return torch.export.export(Summed(), args), args

    report = vkpass.verify_ranks(build, [split_reduce("sum")])
    assert report.ok and report.options["stage"] == "given"
    assert kinds(vkpass.verify_ranks(build, [split_reduce("avg")])) == {"value"}


def test_an_exported_program_must_keep_its_range_on_every_rank():
    class Summed(torch.nn.Module):
        def forward(self, x):
            return all_reduce(x).relu()

    def exported(most):
        rows = {"x": {0: torch.export.Dim("rows", max=most)}}
        return torch.export.export(Summed(), (torch.randn(6, 4),), dynamic_shapes=rows)

    def found(most):
        def export_again(program: torch.export.ExportedProgram):
            return exported(most) if dist.get_rank() else program

        args = (torch.randn(6, 4),)
        return kinds(vkpass.verify_ranks(lambda *_: (exported(64), args), [export_again]))

    assert not found(64) and found(16) == {"pinned-size"}


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_a_pass_that_needs_a_size_to_divide_is_refuted_at_other_sizes(stage):
    def reduce_in_place(graph):
        for node in calls(graph, c10d.all_reduce):
            node.target = c10d.all_reduce_.default

    options = {"stage": stage, "dynamic": True}
    vkpass.verify_ranks(row_parallel, [reduce_in_place], **options).assert_ok()
    assert vkpass.verify_ranks(row_parallel, [split_reduce("sum")], **options).verdict == "refuted"


def test_the_graph_after_a_break_gets_the_true_sum():
    def build(rank, world_size):
        group = world()

        def model(x):
            total = all_reduce(x, group=group)
            torch._dynamo.graph_break()
            return all_reduce(total.sin(), "max", group)

        return model, (torch.randn(6, 4),)

    vkpass.verify_ranks(build, [dropping("max")], stage="post_grad").assert_ok()
    assert kinds(vkpass.verify_ranks(build, [dropping("sum")], stage="post_grad")) == {"value"}


class SumsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return all_reduce(gradient, group=ctx.group), None


@pytest.mark.parametrize("stage", ["aten", "joint", "post_grad"])
def test_a_collective_of_the_backward_graph(stage):
    def build(rank, world_size):
        group, args = world(), (torch.randn(6, 4, requires_grad=True), torch.randn(4, 3))
        return lambda x, w: (SumsItsGradient.apply(x, group) @ w).sin(), args

    options = {"stage": stage, "backward": True}
    vkpass.verify_ranks(build, [split_reduce("sum")], **options).assert_ok()
    assert vkpass.verify_ranks(build, [split_reduce("avg")], **options).verdict == "refuted"


def test_a_pass_that_does_not_fire_is_not_ok():
    report = vkpass.verify_ranks(on_rows(torch.sin), [split_reduce("sum")])
    assert report.verdict == "unchanged" and not report.ok


def test_an_expectation_must_hold_on_every_rank():
    expect = [vkpass.absent(aten.sin)]
    assert verify(torch.sin, lambda x: (x - torch.pi / 2).cos(), expect=expect).expectations[0].met
    uneven = verify(torch.sin, lambda x: x.sin() * 1 if dist.get_rank() else x.cos(), expect=expect)
    assert not uneven.expectations[0].met


def test_a_rank_whose_outputs_are_nested_in_another_way_is_refuted():
    def nest(graph):
        if dist.get_rank() == 1:
            first, second = graph.output_node().args[0]
            graph.output_node().args = ([[first], second],)

    report = vkpass.verify_ranks(on_rows(lambda x: (all_reduce(x), x.sin())), [nest])
    assert (report.verdict, first(report).kind) == ("refuted", "structure")

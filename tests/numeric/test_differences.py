"""Each kind of difference beyond values: a planted fault, and a sound twin."""

import pytest
import torch
from torch import Tensor

from tests.rewriting import add_dead_clone, aten, kinds, randn, retarget, rewritten, verify

STRUCTURAL = {
    "shape": (lambda x: x.sum(0), lambda x: x.sum(0, keepdim=True)),
    "dtype": (lambda x: x * 2, lambda x: x.double() * 2),
    "strides": (lambda x: x.T.contiguous(), lambda x: x.T.clone()),
    "structure": (lambda x: (x * 2, x * 3), lambda x: x * 2),
    "mutation": (lambda x: x * 2 + 0, lambda x: x.mul_(2) + 0),
    "aliasing": (lambda x: (x * 2, x * 2), lambda x: (y := x * 2, y)),
    "random-stream": (lambda x: (torch.rand_like(x), x * 2)[1], lambda x: x * 2),
    "exception": (lambda x: x * 2, lambda x: (x[(x[0] * 0).long() + 9], x * 2)[1]),
    "uninitialised": (lambda x: x + torch.zeros_like(x), lambda x: x + torch.empty_like(x)),
}


@pytest.mark.parametrize("kind", STRUCTURAL)
def test_a_difference_is_refuted_under_its_kind(kind):
    original, replacement = STRUCTURAL[kind]
    report = rewritten(original, replacement, (randn(4, 8),))
    assert kinds(report) == [kind]
    finding = report.steps[0].findings[0]
    assert finding.node and finding.counterexample.inputs and finding.reproduce
    twin = rewritten(original, lambda x: (x.neg(), original(x))[1], (randn(4, 8),))
    assert twin.verdict == "tested" and twin.steps[0].runs


def test_an_alias_that_the_caller_relies_on_must_stay():
    assert kinds(rewritten(lambda x: x[0], lambda x: x[0].clone(), (randn(4, 8),))) == ["aliasing"]


def test_disjoint_parts_of_one_buffer_share_no_memory():
    def batched(x):
        return tuple(torch.stack([x, -x]).relu())

    rewritten(lambda x: (x.relu(), (-x).relu()), batched, (randn(4, 8),)).assert_ok()


def test_hard_inputs_keep_strides_and_aliasing():
    buffer = randn(4, 16)
    args = (buffer[:, :8], buffer[:, 4:12])

    def read_first(a, b):
        old = b * 1
        a.mul_(2)
        return old

    def write_first(a, b):
        a.mul_(2)
        return b * 1

    assert rewritten(read_first, write_first, args).verdict == "refuted"
    assert rewritten(read_first, write_first, tuple(a.clone() for a in args)).ok


def test_a_write_to_a_gap_of_an_input_is_seen():
    def stray(x):
        x.as_strided((1,), (1,), 8).zero_()
        return x * 2

    assert kinds(rewritten(lambda x: x * 2, stray, (randn(4, 16)[:, :8],))) == ["mutation"]


def test_a_donated_input_may_be_overwritten_and_returned():
    report = rewritten(lambda x: x * 2, lambda x: x.mul_(2), (randn(4, 8),), donated=[0])
    assert report.ok and report.declarations == ["input 0 is donated"]


def test_a_waived_kind_is_shown_and_hides_no_other():
    waive = {"strides": "the next kernel takes any layout"}
    report = rewritten(*STRUCTURAL["strides"], (randn(4, 8),), waive=waive)
    assert report.ok and "the next kernel takes any layout" in str(report)
    wrong = rewritten(STRUCTURAL["strides"][0], lambda x: x.T.abs(), (randn(4, 8),), waive=waive)
    assert kinds(wrong) == ["value"]


def test_memory_that_the_original_leaves_unwritten_is_not_the_passs_fault():
    def half_written(x, fill):
        out = fill(x)
        out[:2] = x[:2] * 2
        return out

    original = lambda x: half_written(x, torch.empty_like)  # noqa: E731
    report = rewritten(original, lambda x: half_written(x, torch.ones_like), (randn(4, 8),))
    assert report.steps[0].verdict.clean
    assert [(f.kind, f.verdict) for f in report.findings] == [("uninitialised", "unknown")]
    assert rewritten(original, lambda x: x * 3, (randn(4, 8),)).steps[0].verdict == "refuted"


def custom(name, function, fake, **options):
    op = torch.library.custom_op(f"differences::{name}", function, mutates_args=(), **options)
    op.register_fake(fake)
    return getattr(torch.ops.differences, name).default


def _double(x: Tensor) -> Tensor:
    return (x * 2).contiguous()


def _scribble(x: Tensor) -> Tensor:
    result = x * 2
    x.zero_()
    return result


def _forget(x: Tensor) -> Tensor:
    result = torch.empty_like(x)
    result[1:] = x[1:] * 2
    return result


COUNTER = []


def _count(x: Tensor) -> Tensor:
    COUNTER.append(1)
    return x * len(COUNTER)


DOUBLE = custom("double", _double, lambda x: x.new_empty(x.shape))
HONEST = custom("honest", _double, lambda x: x.new_empty(x.shape))
GPU_ONLY = custom("gpu_only", _double, lambda x: x.new_empty(x.shape), device_types="xpu")
COUNT = custom("count", _count, torch.empty_like)
LIARS = {
    "schema": custom("scribble", _scribble, torch.empty_like),
    "fake": custom("wrong_fake", _double, lambda x: x.new_empty(x.shape[::-1]).T),
    "uninitialised": custom("forget", _forget, torch.empty_like),
}


@pytest.mark.parametrize("kind", LIARS)
def test_an_op_that_a_pass_brings_in_is_audited(kind, device):
    model, args = (lambda x: DOUBLE(x + 1) + 1), (randn(4, 8, device=device),)
    assert kinds(verify(model, args, [retarget(DOUBLE, LIARS[kind])])) == [kind]
    verify(model, args, [retarget(DOUBLE, HONEST)]).assert_ok()


def test_an_op_that_lied_before_the_pass_is_charged_to_the_report():
    report = verify(lambda x: LIARS["schema"](x + 1), (randn(4, 8),), [add_dead_clone])
    assert report.steps[0].verdict.clean
    assert [finding.kind for finding in report.findings] == ["schema"] and not report.ok


def test_an_op_with_no_kernel_here_needs_a_reference():
    check = (lambda x: DOUBLE(x) + 1), (randn(4, 8),), [retarget(DOUBLE, GPU_ONLY)]
    report = verify(*check)
    assert report.verdict == "unknown" and "differences.gpu_only" in str(report)
    report = verify(*check, references={GPU_ONLY: _double})
    assert report.ok and "through a reference implementation" in str(report)
    assert verify(*check, references={GPU_ONLY: torch.neg}).verdict == "refuted"


def test_an_original_that_does_not_repeat_is_unknown_not_refuted():
    swap = retarget(aten.sub.Tensor, aten.add.Tensor)
    report = verify(lambda x: COUNT(x) - 0, (randn(4, 8),), [swap])
    assert report.verdict == "unknown"


def test_dropping_a_call_of_a_stateful_op_is_refuted():
    pair = (lambda x: (HONEST(x), x + 1)[1]), (lambda x: x + 1), (randn(4, 8),)
    assert rewritten(*pair).verdict == "unchanged"  # to all appearances the call is dead code
    assert kinds(rewritten(*pair, stateful=[HONEST])) == ["mutation"]


def test_stale_metadata_alone_is_a_warning():
    def copy_wrong_value(graph):
        node = graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)[0]
        node.args = (node.args[0], [-1])
        node.meta["val"] = node.args[0].meta["val"]

    report = verify(lambda x: x.sum(1), (randn(4, 8),), [copy_wrong_value])
    assert report.ok and [f.kind for f in report.steps[0].findings] == ["stale-metadata"]


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_sizes_that_a_pass_assumed(stage):
    def rows(graph):
        values = (node.meta["val"] for node in graph.find_nodes(op="placeholder"))
        return next(value for value in values if isinstance(value, Tensor)).shape[0]

    def drop_slice_if_short(graph):
        if rows(graph) <= 16:
            for node in graph.find_nodes(op="call_function", target=aten.index_select.default):
                node.target, node.args = aten.clone.default, node.args[:1]

    def first_rows(x):
        return x.index_select(0, torch.arange(x.shape[0], device=x.device).clamp(max=15)) * 2

    def check(member, model=torch.sin):
        return verify(model, (randn(5, 8),), [member], stage=stage, dynamic=True)

    assert kinds(check(lambda graph: int(rows(graph)))) == ["pinned-size"]
    peeked = check(lambda graph: bool(rows(graph) > 100) or add_dead_clone(graph))
    assert peeked.verdict == "tested" and peeked.steps[0].findings[0].kind == "new-guard"
    if stage == "aten":
        assert kinds(check(drop_slice_if_short, first_rows)) == ["pinned-size"]


def test_the_first_diverging_node_is_named_with_the_write_that_spoilt_it():
    def model(x):
        h = x * 2
        y = h.relu()
        return (y + h).exp()

    report = verify(model, (randn(4, 8),), [retarget(aten.relu.default, aten.relu_.default)])
    finding = report.steps[0].findings[0]
    assert finding.node == "add" and "add reads mul after relu wrote to it" in finding.message
    assert "return (y + h).exp()" in finding.source
    assert len(finding.counterexample.error_map) == 4

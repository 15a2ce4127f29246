"""`verify` on passes that swap in, drop or misuse a Triton kernel."""

import pytest
import torch
import triton
import triton.language as tl

import vkpass
from vkpass.compat.triton_nodes import is_launch


@triton.jit
def double_kernel(Out, X, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(Out + i, tl.load(X + i, mask=i < n) * 2, mask=i < n)


@torch.library.custom_op("verify_kernels::double", mutates_args=())
def double(x: torch.Tensor, extra: int) -> torch.Tensor:
    out = torch.empty_like(x)
    double_kernel[(1,)](out, x, len(x) + extra, 16)
    return out


double.register_fake(lambda x, extra: torch.empty_like(x))


@torch.library.custom_op("verify_kernels::forgiving", mutates_args=())
def forgiving(x: torch.Tensor, extra: int) -> torch.Tensor:
    try:
        return double(x, extra)
    except Exception:
        return x * 2


forgiving.register_fake(lambda x, extra: torch.empty_like(x))


def use_kernel(extra, op=torch.ops.verify_kernels.double.default):
    def swap(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            node.target, node.args = op, (node.args[0], extra)

    return swap


def kinds(report):
    return {finding.kind for step in report.steps for finding in step.findings}


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_a_swapped_in_kernel_that_overruns_is_refuted(stage):
    def verify(extra):
        return vkpass.verify(lambda x: x * 2, (torch.randn(8),), [use_kernel(extra)], stage=stage)

    verify(0).assert_ok()
    report = verify(1)
    assert report.verdict == "refuted" and "out-of-bounds" in kinds(report)
    assert "byte offset 32 of argument X" in str(report)
    assert verify(-1).verdict == "refuted"


@pytest.mark.parametrize(("extra", "verdict"), [(0, "tested"), (1, "refuted")])
def test_a_fallback_does_not_hide_an_overrun(extra, verdict):
    swap = use_kernel(extra, torch.ops.verify_kernels.forgiving.default)
    assert vkpass.verify(lambda x: x * 2, (torch.randn(8),), [swap]).verdict == verdict


def raw(x):
    out = torch.empty_like(x)
    double_kernel[(1,)](out, x, 8, 16)
    return out + 1


def test_a_raw_launch_that_a_pass_makes_overrun_is_refuted(device):
    def lengthen(graph):
        (node,) = (node for node in graph.nodes if is_launch(node.target))
        node.update_kwarg("kwargs", {**node.kwargs["kwargs"], "n": 9})

    report = vkpass.verify(raw, (torch.randn(8, device=device),), [lengthen])
    assert report.verdict == "refuted" and "out-of-bounds" in kinds(report)


def test_a_dropped_launch_is_refuted(device):
    def sweep(graph):
        graph.eliminate_dead_code()

    args = (torch.randn(8, device=device),)
    assert vkpass.verify(raw, args, [sweep], allow_unchanged=True).verdict == "unchanged"
    assert vkpass.verify(raw, args, ["wrap-triton", sweep]).steps[1].verdict == "refuted"


@triton.jit
def assembly_kernel(Out, X):
    i = tl.arange(0, 8)
    x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(X + i)], tl.float32, True, 1)
    tl.store(Out + i, x)


def test_a_kernel_that_cannot_be_interpreted_gives_unknown():
    def model(x):
        out = torch.empty_like(x)
        assembly_kernel[(1,)](out, x * 2)
        return out

    report = vkpass.verify(model, (torch.randn(8),), [use_kernel(0)])
    assert report.verdict == "unknown" and "inline assembly" in str(report)


@triton.jit
def table_kernel(Table, Pool):
    tl.store(tl.load(Table).to(tl.pointer_type(tl.float32)), tl.load(Pool + 1) + 1)


def test_dropping_a_write_through_a_table_is_refuted(device):
    def model(pool, table):
        table_kernel[(1,)](table, pool)
        return pool + 1

    def drop(graph):
        graph.erase_node(next(node for node in graph.nodes if is_launch(node.target)))

    pool = torch.zeros(4, device=device)
    args = (pool, torch.tensor([pool.data_ptr()], device=device))
    vkpass.verify(model, args, ["wrap-triton"]).assert_ok()
    assert vkpass.verify(model, args, [drop]).verdict == "refuted"
    assert not pool.any()

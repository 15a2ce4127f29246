"""What follows from running the compiler's IR: undefined values, and IR that cannot be run."""

import tracemalloc

import pytest
import torch
import triton
import triton.language as tl

import vkpass
from vkpass.compat import triton_compiler
from vkpass.kernels import evaluator


@triton.jit
def after_a_loop(Out, n, USE: tl.constexpr):
    lanes, last = tl.arange(0, 4), 0
    for i in range(n):
        last = i
    if USE == "store":
        tl.store(Out + lanes, i + lanes)
    elif USE == "another row":
        rows = tl.where(lanes[:, None] == 3, i, lanes[None, :])
        tl.store(Out + lanes, tl.sum(rows, 1), mask=lanes < 3)
    elif USE == "sum":
        tl.store(Out + lanes, tl.sum(tl.where(lanes == 2, i, 0)))
    elif USE == "address":
        tl.store(Out + i, 1)
    elif USE == "branch":
        if i > 0:
            tl.store(Out, 1)
    elif USE == "not selected":
        tl.store(Out + lanes, tl.where(lanes < 4, last, i))
    elif USE == "masked off":
        tl.store(Out + lanes, tl.where(lanes < 2, last, i), mask=lanes < 2)
    else:
        tl.store(Out + lanes, last)


def checked(use, check=vkpass.check_memory):
    def launch(x):
        after_a_loop[(1,)](out := torch.zeros_like(x), 3, use)
        return out

    return check(launch, (torch.zeros(4, dtype=torch.int32),))


@pytest.mark.parametrize(
    ("use", "line"),
    [("store", "i + lanes"), ("sum", "tl.sum"), ("address", "Out + i"), ("branch", "if i > 0")],
)
@pytest.mark.parametrize("check", [vkpass.check_memory, vkpass.check_determinism])
def test_the_use_of_an_undefined_value_is_refuted_with_its_line(use, line, check):
    finding = checked(use, check).steps[0].findings[0]
    assert (finding.kind, finding.verdict) == ("uninitialised", "refuted")
    assert line in finding.source
    assert "for i in range(n)" in finding.message


@pytest.mark.parametrize("use", ["not selected", "masked off", "a copy", "another row"])
def test_an_undefined_value_that_is_not_used_is_harmless(use):
    checked(use).assert_ok()


@pytest.fixture
def uncached():
    caches = evaluator._prepared, triton_compiler._texts
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_a_missing_op_is_named(uncached, monkeypatch):
    monkeypatch.delitem(evaluator.PURE_RULES, "tt.make_range")
    (finding,) = checked("a copy").all_findings
    assert finding.verdict == "unknown"
    assert "tt.make_range" in finding.message


def test_ir_in_another_form_names_the_version(uncached, monkeypatch):
    monkeypatch.setattr(triton_compiler, "_generic_form", str)
    (finding,) = checked("a copy").all_findings
    assert finding.verdict == "unknown"
    assert f"Triton {triton.__version__}" in finding.message


@triton.jit
def count_up(Out):
    tl.store(Out + tl.program_id(0), tl.sum(tl.arange(0, 1024) + tl.program_id(0)))


def test_memory_does_not_grow_with_the_grid():
    def peak(programs):
        out = torch.empty(programs, dtype=torch.int32)
        tracemalloc.start()
        count_up[(programs,)](out)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert out[-1] == 1023 * 512 + 1024 * (programs - 1)
        return used

    with vkpass.cpu_triton():
        peak(1)
        assert peak(16384) < 2 * peak(256)

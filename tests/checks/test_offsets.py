"""A 32-bit offset that wraps gives a note in the kernel checks, and a fault in `verify`."""

import pytest
import torch
import triton
import triton.language as tl

import vkpass
from vkpass.models import kernel_checks

WIDTH = 16
ROWS_THAT_FIT = 2**31 // WIDTH


@triton.jit
def copy_row(Out, X, offset):
    columns = tl.arange(0, 16)
    tl.store(Out + offset + columns, tl.load(X + offset + columns))


@triton.jit
def narrow(Out, X, rows, stride):
    copy_row(Out, X, tl.program_id(0) * stride)


@triton.jit
def widened_too_late(Out, X, rows, stride):
    copy_row(Out, X, (tl.program_id(0) * stride).to(tl.int64))


@triton.jit
def narrowed_again(Out, X, rows, stride):
    copy_row(Out, X, (tl.program_id(0).to(tl.int64) * stride).to(tl.int32))


@triton.jit
def backwards(Out, X, rows, stride):
    copy_row(Out, X, (rows - 1 - tl.program_id(0)) * stride)


@triton.jit
def by_loop_index(Out, X, rows, stride):
    if tl.program_id(0) == 0:
        for row in range(rows):
            copy_row(Out, X, row * stride)


@triton.jit
def by_running_offset(Out, X, rows, stride):
    offset = 0
    for _ in range(rows if tl.program_id(0) == 0 else 0):
        copy_row(Out, X, offset)
        offset += stride


@triton.jit
def skips_negative_offsets(Out, X, rows, stride):
    if tl.program_id(0) * stride >= 0:
        copy_row(Out, X, tl.program_id(0).to(tl.int64) * stride)


@triton.jit
def unsigned(Out, X, rows, stride):
    copy_row(Out, X, (tl.program_id(0).to(tl.uint32) * stride).to(tl.int64))


@triton.jit
def by_bits(Out, X, rows, stride):
    copy_row(Out, X, tl.program_id(0) << 4 | 0)


@triton.jit
def wide(Out, X, rows, stride):
    copy_row(Out, X, tl.program_id(0).to(tl.int64) * stride)


@triton.jit
def by_running_pointer(Out, X, rows, stride):
    for _ in range(rows if tl.program_id(0) == 0 else 0):
        copy_row(Out, X, 0)
        Out += stride
        X += stride


@triton.jit
def hashes(Out, X, rows, stride):
    row, columns = tl.program_id(0), tl.arange(0, 16)
    place = row.to(tl.int64) * stride + (columns + row * 1001 & 15)
    tl.store(Out + place, tl.load(X + place) + tl.rand(7, row * stride + columns))


@triton.jit
def wraps_back(Out, X, rows, stride):
    row = tl.program_id(0) % 2**30
    copy_row(Out, X, (row * 1025 - row * 1024).to(tl.int64) * stride)


def launcher(kernel):
    def launch(x):
        out = torch.empty_like(x)
        kernel[(x.shape[0],)](out, x, x.shape[0], x.stride(0))
        return out

    return launch


def rows(most=None):
    x = torch.randn(3, WIDTH)
    if most:
        torch._dynamo.mark_dynamic(x, 0, min=2, max=most)
    return x


def note_of(function, *args, check=vkpass.check_memory):
    report = check(function, args)
    report.assert_ok()
    return " ".join(report.steps[0].notes)


@pytest.mark.parametrize(
    ("kernel", "safe", "line"),
    [
        (narrow, ROWS_THAT_FIT, "tl.program_id(0) * stride"),
        (widened_too_late, ROWS_THAT_FIT, "tl.program_id(0) * stride"),
        (narrowed_again, ROWS_THAT_FIT, "to(tl.int32)"),
        (backwards, ROWS_THAT_FIT, "rows - 1"),
        (by_loop_index, ROWS_THAT_FIT, "row * stride"),
        (by_running_offset, ROWS_THAT_FIT, "for _ in"),
        (skips_negative_offsets, ROWS_THAT_FIT, ">= 0"),
        (by_bits, ROWS_THAT_FIT, "<< 4"),
        (unsigned, 2 * ROWS_THAT_FIT, "tl.uint32"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_kernel_check_states_the_safe_size_and_the_line(kernel, safe, line):
    note = note_of(launcher(kernel), rows())
    assert f"safe up to x.shape[0] = {safe}; at {safe + 1}," in note
    assert line in note


@pytest.mark.parametrize(
    "kernel", [wide, by_running_pointer, hashes, wraps_back], ids=lambda kernel: kernel.__name__
)
def test_an_overflow_that_moves_no_access_is_no_wrap(kernel):
    assert note_of(launcher(kernel), rows()).endswith("the largest size tried")


@pytest.mark.parametrize("check", [vkpass.check_memory, vkpass.check_triton])
def test_a_declared_size_must_be_safe(check):
    note = note_of(launcher(narrow), rows(ROWS_THAT_FIT), check=check)
    assert f"safe up to x.shape[0] = {ROWS_THAT_FIT}," in note
    (finding,) = check(launcher(narrow), (rows(ROWS_THAT_FIT + 1),)).all_findings
    assert (finding.kind, finding.verdict) == ("offset-wraps", "refuted")
    assert f"program ({ROWS_THAT_FIT}, 0, 0), reads 4 bytes at byte offset -{2**33}" in str(finding)


@pytest.mark.gpu
def test_a_gpu_goes_wrong_at_the_same_size():
    def copies_the_last_row(count):
        # The first half keeps the wrapped addresses inside the allocation.
        both = torch.zeros(2**32 + 2 * WIDTH, dtype=torch.int8, device="cuda")
        x, out = both[2**31 :], torch.zeros_like(both)[2**31 :]
        narrow[(count,)](out, x.fill_(1), count, WIDTH)
        return bool(out[count * WIDTH - 1])

    assert copies_the_last_row(ROWS_THAT_FIT)
    assert not copies_the_last_row(ROWS_THAT_FIT + 1)
    assert f"at {ROWS_THAT_FIT + 1}," in note_of(launcher(narrow), rows().cuda())


@triton.jit
def chosen_rows(Out, X, Chosen, rows):
    if tl.program_id(0) < rows:  # noqa: SIM102 (Triton's `and` evaluates both sides)
        if tl.load(Chosen + tl.program_id(0)) != 0:
            copy_row(Out, X, tl.program_id(0) * 16)


def copy_chosen(x, chosen):
    chosen_rows[(len(x) + 1000,)](out := torch.zeros_like(x), x, chosen, len(x))
    return out


def test_the_last_programs_of_a_grid_may_be_idle():
    note = note_of(copy_chosen, rows(), torch.ones(3, dtype=torch.bool))
    assert f"at {ROWS_THAT_FIT + 1}," in note


def test_a_declared_size_at_which_no_program_worked_is_unknown():
    assert "were not tried" in note_of(copy_chosen, rows(), torch.ones(3))
    assert vkpass.check_memory(copy_chosen, (rows(2**30), torch.ones(3))).verdict == "unknown"


def test_a_launcher_may_switch_to_wide_offsets():
    def launch(x):
        return launcher(wide if x.numel() > 2**31 else narrow)(x)

    assert note_of(launch, rows()).endswith("the largest size tried")


def test_a_backward_kernel_counts():
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launcher(wide)(x))
        backward = staticmethod(lambda ctx, grad: launcher(narrow)(grad.contiguous()))

    assert f"at {ROWS_THAT_FIT + 1}," in note_of(lambda x: Copy.apply(x), rows().requires_grad_())


@triton.jit
def either(Out, X, rows, stride, F: tl.constexpr):
    F(Out, X, rows, stride)


def test_every_config_counts():
    kernel = triton.autotune([triton.Config({"F": f}) for f in (wide, narrow)], key=[])(either)
    assert f"at {ROWS_THAT_FIT + 1}," in note_of(launcher(kernel), rows())


@triton.jit
def read_cache(Out, Slots, Cache, stride, KIND: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, 16)
    slot = tl.load(Slots + token).to(KIND)
    tl.store(Out + token * 16 + columns, tl.load(Cache + slot * stride + columns))


@pytest.mark.parametrize("kind", [tl.int32, tl.int64], ids=str)
def test_an_index_may_point_to_the_end_of_a_cache(kind):
    def gather(slots, cache):
        out = cache.new_empty(len(slots), WIDTH)
        read_cache[(len(slots),)](out, slots, cache, cache.stride(0), kind)
        return out

    note = note_of(gather, torch.tensor([4, 0], dtype=torch.int32), torch.randn(5, WIDTH))
    assert (f"cache.shape[0] = {ROWS_THAT_FIT}; at" in note) == (kind == tl.int32)


@pytest.mark.parametrize(
    "prepare",
    [lambda x: x.nonzero(), lambda x: [row + 1 for row in x], lambda x: sum(range(len(x)))],
    ids=["has a size that depends on values", "loops over ops", "loops in Python"],
)
def test_a_launcher_that_cannot_run_on_fakes_is_not_called_safe(prepare):
    note = note_of(lambda x: (prepare(x), launcher(narrow)(x))[1], rows())
    assert "were not tried beyond x.shape[0] = 3:" in note


def test_a_launcher_reads_the_values_of_the_given_tensors():
    def launch(x, flags):
        assert flags[0].item() == 7
        return launcher(wide if flags[1] else narrow)(x)

    assert "one wraps" in note_of(launch, rows(), torch.tensor([7, 0]))
    assert "kept its given value" in note_of(launch, rows(), torch.tensor([7, 1]))


WORKSPACE = {"rows": torch.empty(3, WIDTH)}


def test_no_fake_tensor_stays_behind():
    def launch(x):
        if len(WORKSPACE["rows"]) < len(x):
            WORKSPACE["rows"] = torch.empty_like(x)
        return launcher(narrow)(x)

    kept = WORKSPACE["rows"]
    assert "one wraps" in note_of(launch, rows())
    assert WORKSPACE["rows"] is kept


def test_the_shipped_kernels_do_not_wrap():
    for function, args in (kernel_checks.fused_add_rms_norm(), kernel_checks.gated_layer_norms()):
        assert note_of(function, *args).endswith("the largest size tried")


KERNELS = {"narrow": narrow, "too late": widened_too_late, "wide": wide}


@torch.library.custom_op("test_offsets::copy", mutates_args=())
def copy(x: torch.Tensor, kernel: str) -> torch.Tensor:
    return launcher(KERNELS[kernel])(x)


copy.register_fake(lambda x, kernel: torch.empty_like(x))


def swapped(old, new, x, stage="aten"):
    def swap(graph):
        (node,) = graph.find_nodes(op="call_function", target=torch.ops.test_offsets.copy.default)
        node.update_arg(1, new)

    return vkpass.verify(lambda x: copy(x, old), (x,), [swap], stage=stage, shrink=False)


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_verify_refutes_if_the_dynamic_sizes_allow_a_wrap(stage):
    unbounded = rows()
    torch._dynamo.mark_dynamic(unbounded, 0)
    for x in (unbounded, rows(ROWS_THAT_FIT + 1)):
        (finding,) = swapped("wide", "narrow", x, stage).all_findings
        assert finding.kind == "offset-wraps"
        assert finding.counterexample.trial == f"x.shape[0] = {ROWS_THAT_FIT + 1}"
    assert swapped("wide", "narrow", rows(ROWS_THAT_FIT), stage).verdict == "tested"
    assert swapped("wide", "narrow", rows(), stage).verdict == "tested"
    assert swapped("narrow", "wide", unbounded, stage).verdict == "tested"


def test_a_pass_is_not_charged_with_a_wrap_of_the_original():
    assert swapped("narrow", "too late", rows(2**30)).verdict == "tested"


@triton.jit
def flat(Out, X, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + i, tl.load(X + i, mask=i < count), mask=i < count)


@pytest.mark.parametrize(("most", "verdict"), [(2**15, "tested"), (2**16, "refuted")])
def test_two_bounded_sizes_may_wrap_together(most, verdict):
    def launch(x):
        out = torch.empty_like(x)
        flat[((x.numel() + 63) // 64,)](out, x, x.numel(), 64)
        return out

    x = rows(2**16)
    torch._dynamo.mark_dynamic(x, 1, min=2, max=most)
    assert vkpass.verify_rewrite(lambda x: x.clone(), launch, (x,)).verdict == verdict
    assert vkpass.check_memory(launch, (x,)).verdict == verdict

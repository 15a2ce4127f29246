import ctypes

import pytest
import torch
import triton
import triton.language as tl

import vkpass
from vkpass.models import kernel_checks, state_migration


def only_finding(report):
    (finding,) = (finding for step in report.steps for finding in step.findings)
    return finding


def test_the_example_is_clean_and_says_where_it_ran(device):
    fn, args = kernel_checks.fused_add_rms_norm(device=device)
    originals, state = [arg.clone() for arg in args], torch.get_rng_state()
    report = vkpass.check_memory(fn, args)
    report.assert_ok()
    assert report.verdict == "tested" and report.steps[0].device.startswith(device)
    assert all(map(torch.equal, args, originals)) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_short_residual_is_refuted(dtype, device):
    report = vkpass.check_memory(*kernel_checks.short_residual(dtype=dtype, device=device))
    finding = only_finding(report)
    assert (report.verdict, finding.kind) == ("refuted", "out-of-bounds")
    size = 128 * 16 * getattr(torch, dtype).itemsize
    assert f"byte offset {size} of argument Residual" in finding.message
    assert device == "cuda" or "tl.load(Residual" in finding.source


@triton.jit
def copy_kernel(Out, X, read, written):
    i = tl.arange(0, 16)
    x = tl.load(X + i, mask=i < read, other=0)
    tl.store(Out + i, x + tl.max(x).to(x.dtype), mask=i < written)


def copy(x, read=8, written=8, allocate=torch.empty_like):
    out = allocate(x)
    copy_kernel[(1,)](out, x, read, written)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize(
    ("kwargs", "kind", "element"),
    [
        ({"read": 9}, "out-of-bounds", 8),
        ({"written": 9}, "out-of-bounds", 8),
        ({"written": 9, "allocate": torch.zeros_like}, "out-of-bounds", 8),
        ({"written": 6}, "uninitialised", 6),
    ],
)
def test_faults_of_a_kernel_are_placed(kwargs, kind, element, dtype, device):
    x = torch.arange(8, device=device).to(dtype)
    assert vkpass.check_memory(copy, (x,)).ok
    finding = only_finding(vkpass.check_memory(copy, (x,), kwargs=kwargs))
    assert finding.kind == kind
    assert f"byte offset {element * dtype.itemsize} of" in finding.message


def test_a_kernel_that_ignores_strides_reads_the_gaps(device):
    x = torch.arange(16.0, device=device)[::2]
    assert only_finding(vkpass.check_memory(copy, (x,))).kind == "out-of-bounds"


def test_a_wild_pointer_does_not_crash():
    @triton.jit
    def wild(X, Index):
        tl.store(X + tl.load(Index), 1.0)

    report = vkpass.check_memory(lambda *a: wild[(1,)](*a), (torch.ones(4), torch.tensor([2**40])))
    assert "byte offset 4398046511104 of argument X" in only_finding(report).message


@torch.library.custom_op("memory::copy_bytes", mutates_args=("out",))
def copy_bytes(out: torch.Tensor, x: torch.Tensor, to: int, source: int) -> None:
    """Stands for a compiled kernel, whose accesses nothing can intercept."""
    ctypes.memmove(out.data_ptr() + to, x.data_ptr() + source, 16)


def through_op(x, to=0, source=0):
    out = torch.zeros(4)
    copy_bytes(out, x, to, source)
    return out


@pytest.mark.parametrize(
    ("kwargs", "text"),
    [
        ({"to": 8}, "memory.copy_bytes.default writes at byte offset 16 of argument out"),
        ({"to": -4}, "writes at byte offset -4 of argument out"),
        ({"to": 64, "source": 64}, "writes at byte offset 64 of argument out"),
        ({"source": 8}, "reads outside a tensor, at byte offset 16 of x"),
        ({"source": -4}, "at byte offset -4 of x"),
    ],
)
def test_bands_catch_native_code(kwargs, text):
    assert vkpass.check_memory(through_op, (torch.ones(4),)).ok
    finding = only_finding(vkpass.check_memory(through_op, (torch.ones(4),), kwargs=kwargs))
    assert finding.kind == "out-of-bounds" and text in finding.message


def test_native_code_may_not_write_between_the_rows_of_a_view():
    rows = torch.zeros(2, 4)[:, :2]
    report = vkpass.check_memory(lambda out, x: copy_bytes(out, x, 0, 0), (rows, torch.ones(4)))
    assert "byte offset 8 of argument out" in only_finding(report).message


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.empty_like(x) * 0 + x,
        lambda x: x.new_empty(3, dtype=torch.bool),
        lambda x: x.add_(torch.empty_like(x)).shape,
        lambda x: x[torch.empty(1, dtype=torch.int64)],
        lambda x: torch.empty_like(x).sum().item(),
    ],
)
def test_unwritten_memory_is_refuted(fn):
    assert only_finding(vkpass.check_memory(fn, (torch.ones(4),))).kind == "uninitialised"


def test_ordinary_torch_code_is_clean(device):
    layers = [torch.nn.Conv1d(2, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.Dropout()]
    model = torch.nn.Sequential(*layers).to(device)

    def fn(batch, *, scale):
        scratch = torch.empty(5, device=device)
        scratch[:2] = scale
        return {"y": model(batch["x"]).sort().values, "s": scratch[:2], "n": torch.nan}

    x = torch.randn(3, 2, 16, device=device)[..., ::2]
    vkpass.check_memory(fn, ({"x": x},), kwargs={"scale": 2.0}).assert_ok()
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.to_sparse(),
        lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged),
        lambda x: (complex("nan"), complex(x[0])),
    ],
)
def test_results_that_are_not_plain_tensors_are_compared(wrap):
    assert vkpass.check_memory(wrap, (torch.ones(4),)).ok
    report = vkpass.check_memory(lambda x: wrap(torch.empty_like(x)), (torch.ones(4),))
    assert only_finding(report).kind == "uninitialised"


def test_pools_behind_a_table_are_copied_and_guarded(device):
    state, table, *rest = state_migration.inputs(4, 1, device=device)
    pool = state.temporal[0].clone()
    vkpass.check_memory(state_migration.migrate, (state, table, *rest)).assert_ok()
    assert torch.equal(pool, state.temporal[0])
    table[0, 4] = len(pool)
    report = vkpass.check_memory(state_migration.migrate, (state, table, *rest))
    assert only_finding(report).kind == "out-of-bounds"


def test_results_that_vary_by_themselves_are_not_blamed_on_memory():
    calls = iter(range(100))
    assert vkpass.check_memory(lambda x: x + next(calls), (torch.ones(2),)).verdict == "unknown"


def test_a_kernel_that_raises_gets_a_clear_message(device):
    @triton.jit
    def odd(X):
        tl.store(X + tl.arange(0, 3), 1.0)

    report = vkpass.check_memory(lambda x: odd[(1,)](x), (torch.ones(4, device=device),))
    assert report.verdict == "crashed" and "power of 2" in only_finding(report).message


@pytest.mark.parametrize(
    ("fn", "args", "text"),
    [
        (None, (), "should be a module or a function"),
        (copy, 3, "should be a tuple"),
        (copy, (), "missing a required argument"),
        (copy, (torch.empty(2, device="meta"),), "meta"),
    ],
)
def test_bad_input(fn, args, text):
    with pytest.raises(vkpass.UsageError, match=text):
        vkpass.check_memory(fn, args)


def copy_into(out, x, written=8):
    copy_kernel[(1,)](out, x, 8, written)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
@pytest.mark.parametrize("name", ["out", 0])
def test_an_out_argument_must_be_written_whole(name, dtype, device):
    args = [torch.ones(8, dtype=dtype, device=device) for _ in range(2)]
    assert vkpass.check_memory(copy_into, args, out_arguments=[name]).ok
    report = vkpass.check_memory(copy_into, args, kwargs={"written": 6}, out_arguments=[name])
    finding = only_finding(report)
    assert report.verdict == "refuted" and "out_arguments=" in finding.reproduce
    assert f"left unwritten at byte offset {6 * dtype.itemsize} of out" in finding.message


def test_an_out_argument_may_be_a_view_and_may_not_be_read(device):
    out, x = torch.zeros(2, 8, device=device)
    assert vkpass.check_memory(copy_into, (out, x), out_arguments=["out"]).ok
    adding = vkpass.check_memory(lambda out, x: out.add_(x), (out, x), out_arguments=["out"])
    assert adding.verdict == "refuted"


@pytest.mark.parametrize("names", ["out", ["outt"], [2], [None]])
def test_bad_out_arguments_are_refused(names):
    with pytest.raises(vkpass.UsageError):
        vkpass.check_memory(copy_into, (torch.ones(8), torch.ones(8)), out_arguments=names)


@triton.jit
def total_kernel(Out, X, n, OTHER: tl.constexpr):
    i = tl.arange(0, 16)
    harmless = tl.load(X + i, mask=i < n)
    x = tl.load(X + i, mask=i < n, other=OTHER)
    tl.store(Out + i, harmless + tl.sum(x), mask=i < n)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_undefined_lanes_that_reach_a_result_are_a_warning(dtype):
    def check(other):
        def total(x):
            total_kernel[(1,)](out := torch.empty_like(x), x, len(x), other)
            return out

        return vkpass.check_memory(total, (torch.ones(10, dtype=dtype),))

    assert not check(0).steps[0].findings
    report = check(None)
    assert report.ok and "other=OTHER" in only_finding(report).source


@pytest.mark.parametrize(("blocks", "verdict"), [((16, 32), "tested"), ((16, 4), "refuted")])
def test_every_autotune_config_is_run(blocks, verdict, device):
    @triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=[])
    @triton.jit
    def fill(Out, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        tl.store(Out + i, 1.0, mask=i < 8)

    def ones():
        fill[(1,)](out := torch.empty(8, device=device))
        return out

    report = vkpass.check_memory(ones, ())
    assert report.verdict == verdict and f"BLOCK={blocks[1]}" in report.steps[0].runs[-1]


@pytest.mark.parametrize(
    "check",
    [
        vkpass.check_memory,
        lambda fn, args: vkpass.check_determinism(fn, args, inductor=False),
        lambda fn, args: vkpass.compare(lambda x: x + x.max(), fn, args, hard_inputs=False),
    ],
)
def test_a_fallback_does_not_hide_a_stopped_kernel(check):
    def with_fallback(x):
        try:
            return copy(x)
        except Exception:
            return x + x.max()

    assert check(with_fallback, (torch.ones(8),)).ok
    assert only_finding(check(with_fallback, (torch.ones(7),))).kind == "out-of-bounds"


def test_a_call_with_nothing_to_look_at_is_unknown():
    assert vkpass.check_memory(lambda: None, ()).verdict == "unknown"
    assert vkpass.check_determinism(lambda: None, ()).verdict == "unknown"
    no_programs = vkpass.check_triton(lambda x: copy_kernel[(0,)](x, x, 8, 8), (torch.ones(8),))
    assert no_programs.verdict == "unknown"

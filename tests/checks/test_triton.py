import pytest
import torch
import triton
import triton.language as tl
from torch.library import wrap_triton
from torch.utils._python_dispatch import _disable_current_modes

import vkpass
from vkpass.models import kernel_checks, state_migration

PATHS = ["direct launch", "wrap_triton launch", "make_fx graph", "functionalized graph"]


def faults(report):
    return {step.name: step.findings[0] for step in report.steps if not step.verdict.clean}


def kinds(report):
    return {name: finding.kind for name, finding in faults(report).items()}


@pytest.fixture
def x(device):
    return torch.arange(1.0, 49.0, device=device)


def test_the_gated_layer_norm_agrees_for_all_its_flags(device):
    report = vkpass.check_triton(*kernel_checks.gated_layer_norms(device=device))
    report.assert_ok()
    assert [step.name for step in report.steps] == [*PATHS, "inferred writes", "GPU compilation"]
    assert all(step.device.startswith(device) for step in report.steps)
    assert len(report.steps[-1].runs) >= 12


@triton.jit
def add_kernel(Out, X, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
    tl.static_assert(BLOCK <= 64)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else i < n
    tl.store(Out + i, tl.load(Out + i, mask=mask) + tl.load(X + i, mask=mask), mask=mask)


def tuned(*blocks, kernel=add_kernel, **options):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    return triton.autotune(configs, key=["n"], **options)(kernel)


def adder(kernel, grid=lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),), **options):
    def add(x):
        out = torch.ones_like(x)
        kernel[grid](out, x, len(x), **options)
        return out

    return add


def wrapped_adder(kernel, **options):
    """Wraps at each call: `torch.compiler.reset` in another test would spoil an older wrapper."""
    return lambda x: adder(wrap_triton(kernel), **options)(x)


EVEN = triton.heuristics({"EVEN": lambda a: a["n"] % a["BLOCK"] == 0})


@pytest.mark.parametrize(
    "fn",
    [
        adder(add_kernel, BLOCK=16, num_warps=2),
        wrapped_adder(add_kernel, BLOCK=16),
        adder(EVEN(add_kernel), BLOCK=16),
        adder(tuned(16, 32, 128, restore_value=["Out"])),
        adder(tuned(16, 32, kernel=EVEN(add_kernel), restore_value=["Out"])),
        wrapped_adder(tuned(16, 32, restore_value=["Out"])),
    ],
)
def test_sound_launches_pass(fn, x):
    vkpass.check_triton(fn, (x,)).assert_ok()


def test_a_triton_op_passes(x):
    @torch.library.triton_op("checked::add", mutates_args=())
    def add(x: torch.Tensor) -> torch.Tensor:
        return wrapped_adder(add_kernel, BLOCK=16)(x)

    vkpass.check_triton(add, (x,)).assert_ok()


class Added(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return adder(add_kernel, BLOCK=16)(x)

    @staticmethod
    def backward(ctx, gradient):
        return adder(add_kernel, BLOCK=32)(gradient.contiguous())


@pytest.mark.parametrize("check", [vkpass.check_triton, vkpass.check_memory])
def test_weights_gradients_and_random_ops(check, x):
    linear = torch.nn.Linear(48, 48).to(x.device)

    def fn(x, *, scale):
        y = Added.apply(linear(x) + torch.rand_like(x) * scale)
        return y, torch.autograd.grad(y.square().sum(), x), int(y.argmax())

    check(fn, (x.requires_grad_(),), kwargs={"scale": 2}, seed=3).assert_ok()


def test_tuning_an_in_place_kernel_needs_restore_value(x):
    (finding,) = faults(vkpass.check_triton(adder(tuned(16, 32)), (x,))).values()
    assert finding.kind == "launch-path" and "restore_value" in finding.message


def test_a_grid_that_suits_only_the_first_config(x):
    fn = adder(tuned(64, 16, restore_value=["Out"]), grid=(1,))
    finding = faults(vkpass.check_triton(fn, (x,)))["autotuning"]
    assert finding.kind == "value" and "BLOCK=16" in finding.counterexample.trial


@triton.jit
def scaling_kernel(Out, X, n, BLOCK: tl.constexpr, ERROR: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    factor = 1.0 + ERROR * (BLOCK == 32)
    tl.store(Out + i, tl.load(X + i, mask=i < n).to(tl.float32) * factor, mask=i < n)


@pytest.mark.parametrize(("error", "expected"), [(2**-7, {}), (0.07, {"autotuning": "value"})])
def test_configs_may_differ_by_only_a_few_roundings_in_bf16(error, expected, x):
    fn = adder(tuned(16, 32, kernel=scaling_kernel), ERROR=error)
    assert kinds(vkpass.check_triton(fn, (x.bfloat16(),))) == expected


@pytest.mark.parametrize(("error", "expected"), [(2**-20, {}), (0.07, {"autotuning": "value"})])
def test_a_large_fill_excuses_no_difference_between_configs(error, expected, x):
    fn = adder(tuned(16, 32, kernel=scaling_kernel), ERROR=error)
    report = vkpass.check_triton(lambda x: torch.cat([fn(x), torch.full_like(x, -1e9)]), (x,))
    assert kinds(report) == expected


def test_a_heuristic_that_is_wrong_for_a_later_config(x):
    kernel = triton.heuristics({"EVEN": lambda a: a["n"] % 16 == 0})(add_kernel)
    report = vkpass.check_triton(adder(tuned(16, 32, kernel=kernel, restore_value=["Out"])), (x,))
    assert kinds(report) == {"direct launch": "out-of-bounds"}


@triton.jit
def spilling_kernel(Out, X, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + i, tl.load(X + i, mask=i < n), mask=i < n)
    if BLOCK > 16:
        tl.store(X + i, 0.0, mask=i < n)


def test_a_write_that_only_a_later_config_makes_is_hidden(x):
    finding = faults(vkpass.check_triton(adder(tuned(16, 32, kernel=spilling_kernel)), (x,)))
    assert "writes argument X, but torch infers that it writes Out" in str(
        finding["inferred writes"]
    )


def test_writes_through_a_table_of_addresses_are_hidden(device):
    report = vkpass.check_triton(
        state_migration.migrate, state_migration.inputs(4, 1, device=device)
    )
    assert report.verdict == "refuted" and kinds(report) == {"inferred writes": "hidden-write"}


@triton.jit
def pool_at(Table):
    return tl.load(Table).to(tl.pointer_type(tl.float32))


@triton.jit
def table_kernel(Out, Table, WRITE: tl.constexpr):
    if WRITE:
        tl.store(pool_at(Table), 5.0, mask=tl.load(Out) < 0)
    tl.store(Out, tl.load(pool_at(Table)))


@pytest.mark.parametrize("write", [False, True])
def test_a_table_may_be_read_through_and_not_written_through(write, x):
    def fn(pool, table):
        out = pool.new_zeros(1)
        table_kernel[(1,)](out, table, write)
        return out

    report = vkpass.check_triton(fn, (x, torch.tensor([x.data_ptr()], device=x.device)))
    assert kinds(report) == ({"inferred writes": "hidden-write"} if write else {})


@triton.jit
def twice_kernel(A, B):
    tl.store(A, tl.load(A) + 1)
    tl.debug_barrier()
    tl.store(B + 1, tl.load(B) + 1)


def test_aliased_arguments_break_under_functionalization(x):
    def fn(a, b):
        twice_kernel[(1,)](a, b, num_warps=1)

    vkpass.check_triton(fn, (x, x.clone())).assert_ok()
    assert kinds(vkpass.check_triton(fn, (x, x))) == {"functionalized graph": "launch-path"}


def test_a_launch_that_the_trace_misses(x):
    def fn(x):
        out = torch.ones_like(x)
        with _disable_current_modes():
            add_kernel[(3,)](out, x, 48, 16)
        return out

    assert "0 of the 1 launches" in faults(vkpass.check_triton(fn, (x,)))["make_fx graph"].message


@triton.jit
def changing_kernel(X, n):
    total = 0
    for i in range(n):
        total += tl.load(X + i)
    tl.store(X, total)


def test_a_kernel_that_only_an_interpreter_accepts(x):
    def fn(x):
        changing_kernel[(1,)](x, 4)

    report = vkpass.check_triton(fn, (x,))
    finding = faults(report)["GPU compilation"]
    assert (report.verdict, finding.kind) == ("refuted", "kernel-compile")
    assert "total" in finding.message and "for i in range(n)" in finding.source


@triton.jit
def assembly_kernel(X):
    x = tl.load(X + tl.arange(0, 16))
    x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    tl.store(X + tl.arange(0, 16), x)


def test_a_kernel_that_needs_a_gpu_is_unknown_and_still_compiled():
    report = vkpass.check_triton(lambda x: assembly_kernel[(1,)](x), (torch.ones(16),))
    assert {step.name: step.verdict for step in report.steps} == {
        "direct launch": "unknown",
        "GPU compilation": "tested",
    }


def test_a_launch_with_a_wrong_keyword_gets_a_clear_message():
    report = vkpass.check_triton(adder(add_kernel, BLOCK=16, BLOK=1), (torch.ones(16),))
    assert report.verdict == "crashed" and "'BLOK'" in str(report)


def test_a_function_without_kernels_does_not_pass():
    report = vkpass.check_triton(torch.relu, (torch.ones(2),))
    assert report.verdict == "unknown" and "no Triton kernel" in str(report)

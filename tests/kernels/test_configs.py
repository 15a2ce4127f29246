"""Every autotune config counts, in every check."""

import pytest
import torch
import triton
import triton.language as tl
from torch.fx.experimental.proxy_tensor import make_fx

import vkpass
from vkpass import kernels
from vkpass.compat import triton_analysis, triton_nodes


def tuned(kernel, *blocks, **options):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    return triton.autotune(configs, key=[], **options)(kernel)


@triton.jit
def double_kernel(Out, X, n, BLOCK: tl.constexpr):
    """Each program owns 64 elements, so a smaller block leaves some out."""
    tl.static_assert(BLOCK <= 128)
    i = tl.program_id(0) * 64 + tl.arange(0, BLOCK)
    tl.store(Out + i, tl.load(X + i, mask=i < n, other=0) * 2, mask=i < n)


def doubler(*blocks):
    kernel = tuned(double_kernel, *blocks)

    def double(x: torch.Tensor) -> torch.Tensor:
        out = x.new_zeros(x.shape)
        kernel[(triton.cdiv(x.numel(), 64),)](out, x.contiguous(), x.numel())
        return out

    double.kernel = kernel
    return double


def refutation(report):
    assert report.verdict == "refuted", report
    return next(f for step in report.steps for f in step.findings if f.verdict == "refuted")


def twice(x):
    return x * 2


def test_compare_names_the_config_and_leaves_the_cache_alone(device):
    x, sound, faulty = torch.randn(128, device=device), doubler(64, 256, 128), doubler(64, 128, 32)
    vkpass.compare(twice, sound, (x,)).assert_ok()
    finding = refutation(vkpass.compare(twice, faulty, (x,)))
    assert "BLOCK=32 of double_kernel" in finding.counterexample.trial
    assert sound.kernel.cache == faulty.kernel.cache == {}


@pytest.mark.parametrize(("blocks", "verdict"), [((64, 128), "tested"), ((64, 32), "refuted")])
def test_a_launcher_may_read_and_keep_the_best_config(blocks, verdict):
    kernel, kept = tuned(double_kernel, *blocks), {}

    def double(x):
        out = torch.zeros_like(x)
        if kept:
            kernel.fn[(1,)](out, x, 64, **kept)
        else:
            kernel[(1,)](out, x, 64)
            kept.update({} if kernel.best_config.pre_hook else kernel.best_config.all_kwargs())
        return out

    assert vkpass.compare(twice, double, (torch.randn(64),)).verdict == verdict
    assert not kept and not hasattr(kernel, "best_config")


def swapping_in(function):
    """A pass that puts the graph of `function` in place of a multiplication."""

    def swap(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            example = node.args[0].meta["val"]
            with example.fake_mode:
                inner = make_fx(function)(example).graph
            (placeholder,) = inner.find_nodes(op="placeholder")
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.graph_copy(inner, {placeholder: node.args[0]}))
            graph.erase_node(node)

    return swap


def as_custom_op(function):
    op = torch.library.custom_op(f"configs::double_{id(function)}", function, mutates_args=())
    op.register_fake(lambda x: x.new_empty(x.shape))
    return lambda x: op(x)


@pytest.mark.parametrize("wrap", [as_custom_op, lambda function: function], ids=["op", "node"])
def test_verify_runs_every_config(wrap, device):
    def verify(*blocks):
        x = torch.randn(128, device=device)
        return vkpass.verify(twice, (x,), [swapping_in(wrap(doubler(*blocks)))], shrink=False)

    verify(64, 128).assert_ok()
    assert "BLOCK=32" in refutation(verify(64, 32)).counterexample.trial


def test_fuzz_and_watch_run_every_config():
    x, swap = torch.randn(128), swapping_in(as_custom_op(doubler(64, 32)))
    searched = vkpass.fuzz(twice, (x,), [swap], programs=1)
    installed = torch._inductor.config.patch(post_grad_custom_post_pass=swap)
    with installed, vkpass.watch() as watcher, vkpass.cpu_triton():
        torch.compile(lambda x: x * 2)(x)
    assert all("BLOCK=32" in refutation(r).counterexample.trial for r in (searched, watcher.report))


def test_both_sides_run_a_shared_kernel_under_the_same_config():
    faulty = doubler(64, 32)
    assert vkpass.compare(lambda x: faulty(x) + 0, faulty, (torch.randn(128),)).ok


@triton.jit
def partial_sums_kernel(Sums, X, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Sums + tl.program_id(0), tl.sum(tl.load(X + i)))


@triton.jit
def total_kernel(Out, Sums, BLOCK: tl.constexpr):
    tl.store(Out, tl.sum(tl.load(Sums + tl.arange(0, 64 // BLOCK))))


@pytest.mark.parametrize(
    "check",
    [vkpass.check_memory, vkpass.check_triton, lambda fn, x: vkpass.compare(torch.sum, fn, x)],
)
def test_two_tuners_choose_independently(check, device):
    def summing(*second_blocks):
        first, second = tuned(partial_sums_kernel, 16, 32), tuned(total_kernel, *second_blocks)

        def total(x):
            sums, out = allocate(4, device=device), x.new_empty(())
            first[lambda meta: (64 // meta["BLOCK"],)](sums, x)
            second[(1,)](out, sums)
            return out

        return total

    x, allocate = torch.randn(64, device=device), torch.empty
    assert check(summing(16, 32), (x,)).verdict == "refuted"
    allocate = torch.zeros
    check(summing(16), (x,)).assert_ok()


@triton.jit
def accumulate_kernel(Out, X, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + i, tl.load(Out + i) + tl.load(X + i))


@pytest.mark.parametrize(("restored", "verdict"), [(["Out"], "tested"), ([], "refuted")])
def test_the_tuners_trial_run_must_leave_no_trace(restored, verdict, device):
    kernel = tuned(accumulate_kernel, 16, 32, restore_value=restored)

    def add(out, x):
        kernel[lambda meta: (32 // meta["BLOCK"],)](out, x)
        return out

    args = [torch.randn(32, device=device) for _ in range(2)]
    assert vkpass.compare(lambda out, x: out.add_(x), add, args).verdict == verdict


@triton.jit
def column_sums_kernel(Out, X, BLOCK: tl.constexpr):
    rows, columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 16)
    tl.atomic_add(Out + columns, tl.sum(tl.load(X + rows[:, None] * 16 + columns), 0))


@pytest.mark.parametrize(("blocks", "verdict"), [((32, 16), "tested"), ((32, 2), "refuted")])
def test_a_later_config_that_sums_with_atomics_is_nondeterministic(blocks, verdict):
    kernel = tuned(column_sums_kernel, *blocks, reset_to_zero=["Out"])

    def sums(x):
        kernel[lambda meta: (32 // meta["BLOCK"],)](out := torch.zeros(16), x)
        return out

    assert vkpass.check_determinism(sums, (torch.randn(32, 16),), inductor=False).verdict == verdict


def count_rounds(kernel, grid=(1,), **fixed):
    configs = [triton.Config(fixed, num_warps=warps) for warps in (1, 2, 4)]
    kernel, x = triton.autotune(configs, key=[])(kernel), torch.ones(4)
    with kernels.cpu_triton(), kernels.each_config() as chosen:
        return len([kernel[grid](x, x, 4) for _ in chosen.rounds("test")])


@triton.jit
def ignores_warps_kernel(Out, X, n, num_warps: tl.constexpr):
    tl.store(Out, tl.load(X))


@triton.jit
def asks_for_warps_kernel(Out, X, n):
    tl.store(Out, tl.extra.cuda.num_warps())


def test_configs_with_the_same_ir_run_once_on_a_cpu():
    assert count_rounds(double_kernel, BLOCK=64) == 1
    assert count_rounds(triton.heuristics({"BLOCK": lambda a: 16})(double_kernel)) == 1
    assert count_rounds(ignores_warps_kernel) == 1


def test_warps_count_if_they_reach_the_ir_or_the_grid():
    by_warps = triton.heuristics({"BLOCK": lambda a: 16 * a["num_warps"]})(double_kernel)
    assert count_rounds(by_warps) == 3
    assert count_rounds(asks_for_warps_kernel) == 3
    assert count_rounds(ignores_warps_kernel, lambda meta: (meta["num_warps"],)) == 3


def test_a_config_that_need_not_run_is_still_compiled():
    configs = [triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (1, 2)]
    kernel = triton.autotune(configs, key=[])(double_kernel)

    def double(x):
        kernel[(1,)](out := torch.empty_like(x), x, 64)
        return out

    runs = {step.name: step.runs for step in vkpass.check_triton(double, (torch.ones(64),)).steps}
    assert (len(runs["direct launch"]), len(runs["GPU compilation"])) == (1, 2)


def test_many_configs_share_the_hard_trials():
    def runs(*blocks):
        report = vkpass.compare(twice, doubler(*blocks), (torch.randn(2),))
        report.assert_ok()
        return report.steps[0].runs

    one, many = runs(2), runs(2, 4, 8, 16, 32, 64, 128)
    assert all(any(f"BLOCK={2**n} " in run for run in many) for n in range(2, 8))
    assert len(many) < 5 * len(one)


@triton.jit
def spilling_kernel(Out, X, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 32)
    tl.store(Out, tl.load(X))
    if BLOCK == 32:
        tl.store(X, 0.0)


@pytest.mark.parametrize(("blocks", "written"), [((8, 64), ["Out"]), ((8, 32), ["Out", "X"])])
def test_a_node_writes_what_any_config_writes(blocks, written):
    kernel = tuned(spilling_kernel, *blocks)
    with kernels.cpu_triton():
        graph = make_fx(lambda out, x: kernel[(1,)](out, x))(torch.ones(1), torch.ones(1)).graph
        (node,) = (node for node in graph.nodes if triton_nodes.is_launch(node.target))
        assert triton_analysis.written_by(node.kwargs) == written

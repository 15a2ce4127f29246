"""The stages that are no graph passes: Dynamo, AOTAutograd, decompositions and generated code."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import vkpass
from tests.cases import load_cases
from tests.watching.compiling import (
    POST,
    aten,
    decomposed,
    lowered_as,
    named,
    no_code_generation,
    refutation,
    sin_to_cos,
    step_named,
    swap,
    watched,
    wave,
    waves,
    wrong_softplus,
    wrong_tanh_gradient,
)
from vkpass.watching import budgets

CASES = load_cases("compiled")
STAGES = ["aot_autograd", "decomposition", "codegen"]


def script_fails(script):
    assert "vkpass" not in script
    try:
        exec(script, {})
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize("name", CASES)
def test_a_public_miscompile_is_blamed_on_its_stage(name):
    case = CASES[name]
    function, args = case.build()
    with vkpass.watch(eager=True) as watcher, torch.no_grad():
        actual = torch.compile(function, fullgraph=True)(*args)
    try:
        torch.testing.assert_close(actual, function(*case.build()[1]), equal_nan=True)
    except AssertionError:
        assert named(watcher.report, "refuted") == [case.GUILTY]
    else:  # other releases of torch have other faults
        assert watcher.report.ok


def test_the_first_line_says_which_stages_were_judged():
    for eager in (False, True):
        report = watched(wave, waves(), eager=eager)
        first = str(report).splitlines()[0]
        assert report.ok and all(stage in first for stage in STAGES)
        assert ("dynamo" in first) == eager


def test_a_wrong_decomposition_is_shrunk_to_its_op():
    def model(x, y):
        return F.softplus((x * y).cos() + 1).sum(0) * 3

    with wrong_softplus():
        step, finding = refutation(watched(model, waves()))
        assert step.name == "decomposition" and "softplus" in finding.node_name
        assert "cos" not in finding.counterexample.program
        assert script_fails(finding.counterexample.program)
    torch._dynamo.reset()
    with no_code_generation():
        assert not script_fails(finding.counterexample.program)


@pytest.mark.parametrize("size", ["small", "large", "larger than the free memory"])
def test_a_wrong_gradient_is_refuted(monkeypatch, size):
    if size != "small":
        monkeypatch.setattr(budgets, "BUDGET", replace(budgets.BUDGET, input_bytes=0))
    if size == "larger than the free memory":
        monkeypatch.setattr(budgets, "free_bytes", lambda device: 0)
    x = torch.randn(64, 64, requires_grad=True)
    assert watched(torch.tanh, [x], backward=True).ok
    with wrong_tanh_gradient():
        step, finding = refutation(watched(torch.tanh, [x], backward=True))
    assert (step.name, step.graph, finding.kind) == ("decomposition", "backward", "gradient")


def test_a_trace_that_differs_from_eager_mode_is_blamed_on_aot_autograd():
    @torch.compiler.allow_in_graph
    def bump(x):
        return x.add_(1 if type(x) is torch.Tensor else 2)

    step, finding = refutation(watched(lambda x, y: bump(x).shape[0] * y, waves()))
    assert (step.name, finding.kind) == ("aot_autograd", "mutation")


def test_a_wrong_kernel_is_named():
    with lowered_as(aten.sin.default, aten.cos.default):
        with vkpass.watch() as watcher:
            torch.compile(wave)(*waves())
        step, finding = refutation(watcher.report)
        assert step.name == "codegen" and "cpp_fused_mul_sin" in str(watcher.report)
        assert script_fails(finding.counterexample.program)


def test_a_faulty_pass_is_not_charged_to_a_stage_too():
    report = watched(wave, waves(), {POST: sin_to_cos})
    assert named(report, "refuted") == [f"{POST}: sin_to_cos"]
    assert watched(wave, waves(), {POST: sin_to_cos}, passes=STAGES).verdict == "refuted"


@pytest.mark.parametrize("passes", [None, ["swap_ops"]])
def test_two_faults_that_cancel_do_not_show_in_the_result(passes):
    hooks = {"joint_custom_post_pass": sin_to_cos, POST: swap(aten.cos.default, aten.sin.default)}
    with config.patch(hooks), vkpass.watch(passes) as watcher:
        result = torch.compile(wave)(*waves())
    torch.testing.assert_close(result, wave(*waves()))
    assert step_named(watcher.report, "swap_ops").verdict == "refuted"
    assert "also shows" not in str(watcher.report)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def in_bfloat16(x, y):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ y.T).softmax(-1).float()


def with_a_hook(x, y):
    x.register_hook(lambda grad: grad * 2)
    return x * y


SOUND = {
    "checkpoint": lambda x, y: checkpoint(wave, x, y, use_reentrant=False),
    "autograd function": lambda x, y: Reverse.apply(x) * y,
    "cond": lambda x, y: torch.cond(x.sum() > 0, wave, torch.mul, (x, y)),
    "vmap of grad": lambda x, y: torch.vmap(torch.func.grad(lambda v: v.sin().sum()))(x) * y,
    "autocast": in_bfloat16,
    "dropout": lambda x, y: F.dropout(x) * y + torch.randn_like(y),
    "ties": lambda x, y: x.gather(1, y.sign().topk(3).indices),
    "hook": with_a_hook,
    "unused input": lambda x, y: x * y.detach(),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_training_step_raises_no_alarm(name):
    report = watched(SOUND[name], waves(grad=True), backward=True, eager=True)
    assert report.ok, str(report)
    assert named(report, "tested").count("codegen") == 2


def test_the_check_leaves_no_trace_in_the_users_state():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = torch.nn.BatchNorm1d(8), 0

        def forward(self, x):
            self.calls += 1
            log.append(self.calls)
            return self.norm(x) * self.calls

    model, (x, _), log, hooked = Counting(), waves(grad=True), [], []
    x.register_hook(hooked.append)
    report = watched(model, [x], backward=True, eager=True)
    assert report.ok, str(report)
    assert (model.calls, log, len(hooked), model.norm.num_batches_tracked) == (1, [1], 1, 1)


@pytest.mark.parametrize("eager", [False, True])
def test_a_compiled_optimizer_takes_only_the_users_steps(eager):
    def trained(compile):
        weight = torch.nn.Parameter(waves()[0])
        optimizer = torch.optim.Adam([weight])
        for _ in range(2):
            weight.sin().sum().backward()
            compile(optimizer.step)()
        return weight, optimizer.state[weight]

    with no_code_generation(), vkpass.watch(eager=eager) as watcher:
        actual = trained(torch.compile)
    torch.testing.assert_close(actual, trained(lambda step: step))
    assert watcher.report.ok, str(watcher.report)
    with decomposed(aten._foreach_sqrt.default, list), decomposed(aten.sqrt.default, torch.abs):
        torch._dynamo.reset()
        with vkpass.watch() as watcher:
            trained(torch.compile)
    assert named(watcher.report, "refuted") == ["decomposition"]


def test_an_activation_may_be_written_in_place():
    def run():
        return watched(lambda x: x.mul_(2).tanh(), [waves(True)[0] * 3], backward=True, eager=True)

    assert run().ok
    with wrong_tanh_gradient():
        assert refutation(run())[1].kind == "gradient"


def test_python_runs_again_only_when_asked(capsys):
    def model(x):
        print("ran")
        return x.sin()

    watched(model, waves()[:1])
    assert capsys.readouterr().out == "ran\n"


def test_dynamo_is_charged_with_a_write_that_it_gets_wrong():
    def model(x, seen):
        seen["count"] += 2 if torch.compiler.is_dynamo_compiling() else 1
        return x.sin()

    step, _ = refutation(watched(model, [waves()[0], {"count": 0}], eager=True))
    assert step.name == "dynamo"


@pytest.mark.parametrize("size", ["small", "larger than the free memory"])
def test_rows_whose_rounding_is_one_random_number_raise_no_alarm(monkeypatch, size):
    """Tokens that are nearly equal, as after attention, give a weight a gradient of rank one."""
    if size != "small":
        monkeypatch.setattr(budgets, "BUDGET", replace(budgets.BUDGET, input_bytes=0))
        monkeypatch.setattr(budgets, "free_bytes", lambda device: 0)
    torch.manual_seed(0)
    x, weight = torch.randn(64) + torch.randn(64, 64) / 100, torch.randn(2048, 64) / 8

    def model(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            y = F.linear(x, weight)
            return (y.sin() * y + y * 3).float()

    with vkpass.watch(STAGES) as watcher:
        torch.compile(model)(x, weight.requires_grad_()).sum().backward()
    assert watcher.report.ok, str(watcher.report)


def test_an_overflow_in_eager_mode_excuses_no_other_element():
    x, y = waves()[0].half(), torch.ones(4, 8).half()
    x[0, 0], y[0, 0] = 30, 60000

    def run():
        return watched(lambda x, y: F.softplus(x) * y, [x, y])

    assert run().ok
    with wrong_softplus():
        assert named(run(), "refuted") == ["decomposition"]


@pytest.mark.parametrize(("cuts", "refuted"), [(False, []), (True, ["aot_autograd"])])
def test_a_result_must_not_lose_its_gradient(cuts, refuted):
    @torch.compiler.allow_in_graph
    def double(x):
        return 2 * (x if cuts and type(x) is torch.Tensor else x.detach())

    report = watched(lambda x: double(x), waves(grad=True)[:1])
    assert named(report, "refuted") == refuted and report.ok != cuts


def test_the_first_line_says_that_gradients_were_not_compared():
    for backward in (False, True):
        report = watched(wave, waves(grad=True), backward=backward)
        assert ("gradients" in str(report).splitlines()[0]) != backward


def test_a_graph_of_compiled_autograd_is_compared():
    def run():
        x, _ = waves(grad=True)
        with vkpass.watch() as watcher, torch._dynamo.compiled_autograd._enable(torch.compile):
            x.tanh().sum().backward()
        torch._dynamo.reset()
        return watcher.report

    with no_code_generation():
        assert named(run(), "tested")[-3:] == STAGES
    with wrong_tanh_gradient():
        assert named(run(), "refuted") == ["decomposition"]


def test_a_checkpoint_around_the_compiled_function_does_not_see_the_check():
    x, y = waves(grad=True)
    with no_code_generation(), vkpass.watch() as watcher:
        checkpoint(torch.compile(wave), x, y, use_reentrant=False).sum().backward()
    assert watcher.report.ok, str(watcher.report)
    torch.testing.assert_close(x.grad, x.cos() * y)


def test_a_weight_that_backward_writes_is_written_once():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.save_for_backward(count)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].add_(1)
            return grad * 2, None

    count = torch.nn.Parameter(torch.zeros(8), requires_grad=False)
    large = torch.ones(2100, 1024, requires_grad=True)
    report = watched(lambda x: Counted.apply(x, count), [large], backward=True, passes=STAGES)
    assert report.ok and count.tolist() == [1] * 8


def test_the_first_line_says_that_no_call_returned():
    with no_code_generation(), vkpass.watch() as watcher, pytest.raises(IndexError):
        torch.compile(lambda x, rows: x[rows])(waves()[0], torch.tensor([99]))
    assert "no call returned" in str(watcher.report).splitlines()[0]


def test_an_exported_module_is_compared():
    x, _ = waves()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softplus())

    def run():
        module = torch.export.export(model, (x,)).module()
        with vkpass.watch() as watcher, torch.no_grad():
            torch._inductor.compile(module, [x])(x)
        return watcher.report

    with no_code_generation():
        assert run().verdict == "tested"
    with wrong_softplus():
        assert named(run(), "refuted") == ["decomposition"]

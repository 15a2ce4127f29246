import itertools
import os
import random
import warnings

import pytest
import torch
import torch._dynamo
import torch._inductor.config
import triton
import triton.language as tl
from torch import nn
from torch.utils.checkpoint import checkpoint as imported_by_name

import vkpass
from vkpass.models import checkpointed_dropout, grouped_mm, log_probabilities, silu_mlp
from vkpass.results import Label, Role


def only_finding(report):
    (finding,) = [finding for step in report.steps for finding in step.findings]
    return finding


@pytest.mark.parametrize(
    ("example", "options", "steps"),
    [
        (grouped_mm, {}, []),
        (silu_mlp, {}, []),
        (log_probabilities, {}, []),
        (checkpointed_dropout, {"through": "checkpoint"}, ["nothing recomputed"]),
        (checkpointed_dropout, {"through": "checkpoint_wrapper"}, ["nothing recomputed"]),
    ],
    ids=["grouped-mm", "silu-mlp", "log-probabilities", "checkpoint", "checkpoint-wrapper"],
)
def test_the_examples_repeat(example, options, steps, device):
    report = vkpass.check_determinism(*example.build(device=device, **options), backward=True)
    report.assert_ok()
    assert [step.name for step in report.steps] == ["uncompiled", *steps, "inductor"]
    assert {step.device for step in report.steps} == {device}


@pytest.mark.parametrize("through", ["checkpoint", "checkpoint_wrapper"])
def test_dropout_recomputed_with_another_mask_repeats_but_is_refuted(through, device):
    twin = checkpointed_dropout.build(device=device, through=through, preserve_rng_state=False)
    report = vkpass.check_determinism(*twin, backward=True)
    assert [step.verdict for step in report.steps] == ["tested", "refuted"]
    assert only_finding(report).kind == "gradient"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("preserve", "verdict"), [(True, "tested"), (False, "refuted")])
def test_either_kind_of_checkpoint_is_found_under_any_name(dtype, reentrant, preserve, verdict):
    layers = [nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.1)).to(dtype)]

    def fn(x):
        options = {"use_reentrant": reentrant, "preserve_rng_state": preserve}
        hidden = layers[0](x)
        return (
            imported_by_name(lambda h: h.sin() * torch.dropout(h, 0.1, True), hidden, **options)
            + hidden
        )

    x = torch.randn(32, 16, dtype=dtype)
    assert vkpass.check_determinism(fn, (x,), backward=True, inductor=False).verdict == verdict
    assert layers[0][0].weight.grad is None and not x.requires_grad


@pytest.mark.parametrize(("again", "verdict"), [(2.0, "tested"), (torch.nan, "refuted")])
def test_a_nan_from_a_reentrant_checkpoint_is_not_rounding(again, verdict):
    def block(x):
        return x * (again if torch._C._current_graph_task_id() != -1 else 2.0)

    def fn(x):
        return imported_by_name(block, x, use_reentrant=True)

    report = vkpass.check_determinism(fn, (torch.ones(4),), backward=True, inductor=False)
    assert report.verdict == verdict


@pytest.mark.parametrize(("restores", "verdict"), [(True, "tested"), (False, "refuted")])
def test_a_librarys_own_checkpoint_must_draw_the_same_mask(restores, verdict):
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x, ctx.state = x.detach().requires_grad_(), torch.get_rng_state()
            return torch.dropout(x, 0.5, True)

        @staticmethod
        def backward(ctx, gradient):
            with torch.random.fork_rng([]), torch.enable_grad():
                if restores:
                    torch.set_rng_state(ctx.state)
                return torch.autograd.grad(torch.dropout(ctx.x, 0.5, True), ctx.x, gradient)

    x = torch.randn(8, 8, requires_grad=True)
    assert vkpass.check_determinism(Recomputed.apply, (x,), inductor=False).verdict == verdict


@triton.jit
def column_sums_kernel(X, Out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    tl.atomic_add(Out + columns, tl.load(X + tl.program_id(0) * WIDTH + columns))


def column_sums(x):
    out = x.new_zeros(x.shape[1])
    column_sums_kernel[(len(x),)](x, out, WIDTH=x.shape[1])
    return out


class AtomicBias(torch.autograd.Function):
    """Adds a bias, and sums its gradient with atomics."""

    @staticmethod
    def forward(ctx, x, bias):
        return x + bias

    @staticmethod
    def backward(ctx, gradient):
        return gradient, column_sums(gradient)


def rows_for(device):
    return 24 if device == "cpu" else 1 << 16  # a GPU needs contention before the order varies


def test_float_atomics_are_refuted_by_name(device):
    x = torch.randn(rows_for(device), 16, device=device)
    finding = only_finding(vkpass.check_determinism(lambda x: column_sums(x * 2).neg(), (x,)))
    assert (finding.kind, finding.node) == ("nondeterminism", "Triton kernel column_sums_kernel")
    assert "column_sums_kernel[" in finding.source


def test_integer_atomics_pass(device):
    report = vkpass.check_determinism(column_sums, (torch.randint(99, (8, 16), device=device),))
    report.assert_ok()
    on_cpu = ["aot_eager", "cpu, Triton interpreted"]
    last = report.steps[-1]
    assert [last.name, last.device] == (on_cpu if device == "cpu" else ["inductor", "cuda"])


def test_an_mlp_with_atomics_in_its_backward_pass_is_refuted_by_default(device):
    mlp, _ = silu_mlp.build(device=device)
    x = torch.randn(rows_for(device), 64, device=device)
    args = x, torch.zeros(64, device=device, requires_grad=True)

    def twin(x, bias):
        return mlp(AtomicBias.apply(x, bias))

    vkpass.check_determinism(twin, args, backward=False, inductor=False).assert_ok()
    finding = only_finding(vkpass.check_determinism(twin, args))
    assert finding.label == Label(Role.GRADIENT, "bias")
    assert finding.node == "Triton kernel column_sums_kernel"


def test_experts_whose_outputs_are_combined_with_atomics_are_refuted(device):
    experts, args = grouped_mm.build(device=device)
    copies = max(1, rows_for(device) // 128)

    def twin(*args):
        return column_sums((experts(*args).detach().float() / 3).repeat(copies, 1))

    assert only_finding(vkpass.check_determinism(twin, args)).node.endswith("column_sums_kernel")


def test_a_gather_that_leaves_padding_unwritten_is_refuted(device):
    gather, args = log_probabilities.build(device=device)

    def twin(logits, tokens):
        padded = logits.new_empty(len(tokens), 20)
        padded[:, : tokens.shape[1]] = gather(logits, tokens)[0]
        return padded

    assert only_finding(vkpass.check_determinism(twin, args)).kind == "uninitialised"


@torch.library.custom_op("determinism_test::drifting", mutates_args=())
def drifting(x: torch.Tensor) -> torch.Tensor:
    return x + random.random()


drifting.register_fake(torch.empty_like)


def with_unused_noise(x):
    drifting(x)
    return x.cos() * random.random()


def by_turns(turns):
    return lambda x: x.sin() if next(turns) else x.cos()


@pytest.mark.parametrize(
    ("fn", "op", "how"),
    [
        (lambda x: drifting(x.sin()).exp(), "determinism_test.drifting.default", "same inputs"),
        (with_unused_noise, "aten.mul.Tensor", "Python values"),
        (lambda x: x.add_(random.random()).shape, "aten.add_.Tensor", "Python values"),
        (by_turns(itertools.cycle([0, 1])), "aten.", "control flow"),
    ],
)
def test_the_first_op_that_varies_and_matters_is_named(fn, op, how):
    finding = only_finding(vkpass.check_determinism(fn, (torch.randn(8),)))
    assert finding.node.startswith(op) and how in finding.message
    assert finding.source.startswith("test_determinism.py:")


def test_an_op_that_varies_only_when_compiled_is_named():
    def fn(x):
        return (drifting(x.sin()) if torch.compiler.is_compiling() else x).cos()

    report = vkpass.check_determinism(fn, (torch.randn(8),))
    assert [step.verdict for step in report.steps] == ["tested", "refuted"]
    assert only_finding(report).node == "determinism_test.drifting.default"


def test_a_first_call_that_differs_from_the_rest_is_refuted():
    calls = itertools.count()
    report = vkpass.check_determinism(lambda x: x + min(next(calls), 1), (torch.ones(2),))
    assert "after the first call" in only_finding(report).message


def warn(x):
    warnings.warn("this kernel is non-deterministic", stacklevel=1)
    return x


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (lambda x: x.put_(x.long(), x.clone()), "put_ does not have a deterministic"),
        (warn, "it warns"),
    ],
)
def test_a_nondeterminism_warning_refutes(fn, text, device):
    report = vkpass.check_determinism(fn, (torch.zeros(4, device=device),))
    assert report.verdict == "refuted" and text in only_finding(report).message


def test_a_function_that_raises_is_reported_with_its_line():
    finding = only_finding(vkpass.check_determinism(lambda x: x.view(7), (torch.ones(2),)))
    assert finding.verdict == "crashed" and "x.view(7)" in finding.source


@pytest.mark.parametrize("x", [torch.ones(4), torch.ones(4, requires_grad=True) * 2])
def test_an_input_that_may_be_written_in_place_still_may_with_backward(x):
    options = {"backward": True, "inductor": False}
    assert vkpass.check_determinism(lambda x: x.mul_(2).sin(), (x,), **options).ok


def test_the_model_and_the_random_state_are_left_alone():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(8, 4, requires_grad=True)
    state = torch.get_rng_state()
    vkpass.check_determinism(model, (x,), backward=True, inductor=False).assert_ok()
    assert torch.equal(torch.get_rng_state(), state)
    assert x.grad is None and model[0].weight.grad is None and model[0].num_batches_tracked == 0


def test_the_users_compiled_code_stays_cached():
    compiles = []
    compiled = torch.compile(lambda x: x.view(-1), backend=lambda gm, _: compiles.append(gm) or gm)
    x = torch.ones(2, 2)
    compiled(x)
    vkpass.check_determinism(compiled, (x,)).assert_ok()
    compiled(x)
    assert len(compiles) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"runs": 1}, "at least 2"), ({"backward": True}, "no output"), ({"seed": "0"}, "seed")],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(vkpass.UsageError, match=message):
        vkpass.check_determinism(lambda x: x.argmax(), (torch.ones(2),), **options)


def settings():
    return {
        "algorithms": torch.are_deterministic_algorithms_enabled(),
        "warn only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn": (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
        "inductor": torch._inductor.config.deterministic,
        "workspace": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        "variable": os.environ.get("TORCHINDUCTOR_DETERMINISTIC"),
    }


@pytest.mark.parametrize("workspace", [None, "", ":0:0"])
@pytest.mark.parametrize("inductor", [False, True])
def test_deterministic_mode_is_undone_exactly(monkeypatch, workspace, inductor):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    if workspace is not None:
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", workspace)
    with torch._inductor.config.patch(deterministic=inductor):
        before = settings()
        with pytest.raises(KeyError), vkpass.deterministic():
            assert list(settings().values()) == [True, False, (True, False), True, ":4096:8", "1"]
            torch.use_deterministic_algorithms(True, warn_only=True)
            inside = settings()
            with vkpass.deterministic():
                assert not torch.is_deterministic_algorithms_warn_only_enabled()
            assert settings() == inside
            raise KeyError
        assert settings() == before

import copy
from dataclasses import dataclass

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

import vkpass


def findings(report):
    return [finding for step in report.steps for finding in step.findings]


def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def rounded_twice(x, weight, eps=1e-6):
    return nn.functional.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight


def norm_inputs(rows=4, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(rows, 64).to(device, dtype), torch.ones(64).to(device, dtype)


def test_rounding_passes_the_float64_method_but_is_not_exact(device):
    args = norm_inputs(device=device)
    report = vkpass.compare(rms_norm, rounded_twice, args)
    assert (report.verdict, report.ok, report.steps[0].device) == ("tested", True, device)
    assert findings(vkpass.compare(rms_norm, rounded_twice, args, exact=True))[0].kind == "bits"


@pytest.mark.parametrize(
    "twin",
    [lambda x, weight: rms_norm(x, weight, eps=1e-5), lambda x, weight: rms_norm(x, 1)],
    ids=["epsilon", "dropped weight"],
)
def test_hard_inputs_find_what_the_given_ones_hide(twin):
    assert vkpass.compare(rms_norm, twin, norm_inputs()).verdict == "refuted"


def test_hard_inputs_can_be_switched_off_for_arguments_that_depend_on_each_other():
    x = torch.randn(4, 4)
    sides = (lambda x, doubled: x * 2, lambda x, doubled: doubled.clone(), (x, x * 2))
    assert vkpass.compare(*sides).verdict == "refuted"
    assert vkpass.compare(*sides, hard_inputs=False).steps[0].runs == ["given inputs"]


def test_keywords_reach_both_sides():
    fixed = lambda x, weight, eps: rms_norm(x, weight, 0.5)  # noqa: E731
    assert vkpass.compare(rms_norm, fixed, norm_inputs(), kwargs={"eps": 0.5}).ok
    assert not vkpass.compare(rms_norm, fixed, norm_inputs(), kwargs={"eps": 0.25}).ok


def test_the_smallest_failing_point_is_reported_whatever_the_order_of_the_sweep():
    def twin(x, weight):
        result = rms_norm(x, weight)
        if x.dtype == torch.float16:
            result[32:] = 0
        return result

    sweep = {"rows": [100, 64, 33, 32, 1], "dtype": [torch.bfloat16, torch.float16]}
    report = vkpass.compare(rms_norm, twin, norm_inputs, sweep=sweep, exact=True)
    (finding,) = findings(report)
    assert finding.message.startswith("at rows=33, dtype=torch.float16: output")
    assert "sweep={'rows': [33], 'dtype': [torch.float16]}, exact=True" in finding.reproduce
    assert finding.counterexample.inputs[0].shape == (33, 64)
    assert report.figures == {"points": 10, "points compared": 6}
    assert vkpass.Report.from_json(report.to_json()).verdict == "refuted"


def test_a_fault_that_needs_a_hard_input_is_traced_back_to_the_smallest_point():
    def twin(x):
        return x.nan_to_num(0, torch.inf, -torch.inf) if len(x) >= 3 else x.clone()

    report = vkpass.compare(
        torch.clone, twin, lambda rows: (torch.ones(rows, 4),), sweep={"rows": range(1, 100)}
    )
    assert findings(report)[0].message.startswith("at rows=3: output has lost a NaN")


def test_a_point_gets_the_same_inputs_alone_and_the_random_state_is_kept(device):
    drawn = []

    def factory(rows):
        drawn.append(torch.randn(rows, device=device))
        return (drawn[-1],)

    state = torch.get_rng_state()
    for rows in ([2, 5], [5]):
        vkpass.compare(torch.abs, torch.abs, factory, sweep={"rows": rows}, hard_inputs=False)
    assert torch.equal(drawn[-2], drawn[-1]) and torch.equal(state, torch.get_rng_state())


@triton.jit
def double_kernel(X, Out, stride, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(Out + row * WIDTH + columns, tl.load(X + row * stride + columns) * 2)


def double(x, stride=None):
    out = x.new_empty(x.shape)
    double_kernel[(len(x),)](x, out, stride or x.stride(0), WIDTH=x.shape[1])
    return out


def test_strided_rows_expose_a_kernel_that_assumes_packed_ones(device):
    def factory(rows, strided):
        x = torch.randn(rows, 16, device=device)
        return (vkpass.strided_rows(x) if strided else x,)

    options = {"sweep": {"rows": [1, 2], "strided": [False, True]}, "exact": True}
    report = vkpass.compare(lambda x: x * 2, double, factory, **options)
    assert report.ok and report.steps[0].device in ("cpu, Triton interpreted", "cuda")
    report = vkpass.compare(lambda x: x * 2, lambda x: double(x, 16), factory, **options)
    assert findings(report)[0].message.startswith("at rows=2, strided=True")


def test_a_kernel_that_raises_is_refuted_with_the_point_and_the_line(device):
    def factory(width):
        return (torch.ones(2, width, device=device),)

    report = vkpass.compare(lambda x: x * 2, double, factory, sweep={"width": [16, 24]})
    (finding,) = findings(report)
    assert (finding.kind, finding.verdict) == ("exception", "refuted")
    assert "at width=24" in finding.message and finding.source.startswith("test_compare.py:")


def test_a_reference_that_raises_leaves_its_point_unknown():
    def factory(rows):
        return (torch.ones(rows),)

    report = vkpass.compare(
        lambda x: x.view(2), lambda x: x.view(-1), factory, sweep={"rows": [1, 2]}
    )
    assert report.verdict == "unknown" and "at rows=1" in findings(report)[0].message


@dataclass
class Cache:
    keys: torch.Tensor


def test_writes_to_arguments_are_compared_and_the_users_own_stay_untouched():
    def write(slot):
        return lambda cache: cache.keys[slot].add_(1).sum() * 0

    cache = Cache(torch.zeros(4))
    assert vkpass.compare(write(0), write(0), (cache,)).ok
    assert findings(vkpass.compare(write(0), write(1), (cache,)))[0].kind == "mutation"
    assert not cache.keys.any()


class Scaled(nn.Module):
    def __init__(self, uses_weight=True, step=1):
        super().__init__()
        self.weight, self.uses_weight, self.step = nn.Parameter(torch.ones(8)), uses_weight, step
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += self.step
        return x * self.weight if self.uses_weight else x * 1


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [(Scaled(), "tested"), (Scaled(uses_weight=False), "refuted"), (Scaled(step=2), "refuted")],
)
def test_equal_weights_of_two_modules_vary_together_and_their_buffers_count(candidate, verdict):
    assert vkpass.compare(Scaled(), candidate, (torch.randn(2, 8),)).verdict == verdict
    assert candidate.calls == 0


def test_a_weight_that_one_side_has_repacked_keeps_its_values():
    layer = nn.Linear(8, 8, bias=False)
    packed = layer.weight.detach().t().contiguous()
    report = vkpass.compare(layer, lambda x: x @ packed, (torch.randn(2, 8),))
    assert report.ok and "held by one side only" in str(report)
    other = copy.deepcopy(layer).requires_grad_(False)
    other.weight[0] += 1
    assert vkpass.compare(layer, other, (torch.randn(2, 8),)).verdict == "refuted"


def test_two_functions_that_leave_nothing_to_compare_do_not_pass():
    assert vkpass.compare(lambda n: None, lambda n: None, (3,)).verdict == "unknown"


def test_a_missing_checkpoint_is_a_visible_skip(tmp_path):
    def factory(rows):
        return tuple(vkpass.checkpoint_weights(tmp_path / "absent").values())

    report = vkpass.compare(rms_norm, rms_norm, factory, sweep={"rows": [1]})
    assert (report.verdict, report.ok, report.exit_code) == ("unknown", False, 5)
    assert "skipped: the checkpoint" in str(report)


@pytest.mark.parametrize(
    ("args", "sweep", "message"),
    [
        (norm_inputs, {}, "sweep should be a dict"),
        (norm_inputs, [1, 2], "sweep should be a dict"),
        (norm_inputs, {"rows": []}, "is empty"),
        (norm_inputs, {"rows": 4}, r"should be a list of values, such as \[4\]"),
        (norm_inputs, {"rows": "12"}, "should be a list of values"),
        (norm_inputs, {1: [1]}, "factory's keywords"),
        (norm_inputs, {"row": [1]}, "does not fit the factory.*'row'"),
        (norm_inputs, {"rows": [-1]}, "the factory raised at rows=-1: RuntimeError"),
        (norm_inputs, {"rows": range(10**9)}, "more than 100,000 points"),
        (norm_inputs, None, "give a sweep"),
        (norm_inputs(), {"rows": [1]}, "args should be a function that takes rows"),
        (lambda rows: None, {"rows": [1]}, "should return a tuple"),
        (norm_inputs(device="meta"), None, "meta device"),
        (norm_inputs()[:1], None, "do not fit"),
    ],
)
def test_a_bad_sweep_gets_a_clear_message(args, sweep, message):
    with pytest.raises(vkpass.UsageError, match=message):
        vkpass.compare(rms_norm, rms_norm, args, sweep=sweep)


@pytest.mark.parametrize(("step", "verdict"), [(1, "tested"), (2, "refuted"), (0, "refuted")])
def test_writes_to_a_numpy_argument_are_compared_and_undone(step, verdict):
    def adding(amount):
        def add(lengths, x):
            lengths += amount

        return add

    lengths = torch.zeros(3, dtype=torch.int64).numpy()
    assert vkpass.compare(adding(1), adding(step), (lengths, torch.ones(2))).verdict == verdict
    assert not lengths.any()


def test_a_value_that_the_reference_tests_for_is_tried():
    def reference(x):
        return torch.where(x < 0.3, x, 0.0)

    x = (torch.randn(4, 8, dtype=torch.float64),)
    assert (
        vkpass.compare(reference, lambda x: torch.where(x <= 0.3, x, 0.0), x).verdict == "refuted"
    )
    assert vkpass.compare(reference, lambda x: torch.where(x.lt(0.3), x, 0.0), x).ok

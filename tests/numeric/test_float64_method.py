"""Sound rewrites pass in both directions, and wrong ones are refuted, with no tolerance given."""

import pytest
import torch
import torch.nn.functional as F

from tests.rewriting import kinds, randn, rewritten

FP8 = torch.float8_e4m3fn


def rms(x, w, eps=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * w


def rms_fused(x, w):
    wide = x.float()
    return (wide / (wide.square().sum(-1, keepdim=True) / x.shape[-1] + 1e-6).sqrt() * w).to(
        x.dtype
    )


def quant(x):
    return x.float().clamp(-448, 448).to(FP8)


def attention(x, w):
    q, k = (x * w)[None, None], x[None, None]
    return (q * x.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ k


def routed(x, w, fused):
    logits = (x.float() * w.float() * 3).to(x.dtype) if fused else x * (w * 3)
    return x * x.gather(1, logits.argmax(1, keepdim=True))


def running_sum(x):
    total = x[:, 0]
    for column in range(1, x.shape[1]):
        total = total + x[:, column]
    return total


SOUND = {
    "norm fusion": (rms, rms_fused),
    "norm and quant": (lambda x, w: quant(rms(x, w)), lambda x, w: quant(rms_fused(x, w))),
    "silu": (
        lambda x, w: F.silu(x) * w,
        lambda x, w: (x.float() * x.float().sigmoid() * w).to(x.dtype),
    ),
    "reassociation": (lambda x, w: (x + w) + x.flip(0), lambda x, w: x + (w + x.flip(0))),
    "distribution": (lambda x, w: x * (w + 0.3), lambda x, w: x * w + x * 0.3),
    "narrow addmm": (
        lambda x, w: torch.addmm(w[:3], x, x[:3].T),
        lambda x, w: x @ x[:3].T + w[:3],
    ),
    "scalar sum": (lambda x, w: (x * w).sum(), lambda x, w: (x * w).sum(0).sum()),
    "reciprocal": (lambda x, w: x / 3, lambda x, w: x * (1 / 3)),
    "attention": (
        attention,
        lambda x, w: F.scaled_dot_product_attention(
            (x * w)[None, None], x[None, None], x[None, None]
        ),
    ),
    "argmax routing": (lambda x, w: routed(x, w, False), lambda x, w: routed(x, w, True)),
    "all cancellation": (
        lambda x, w: x.softmax(-1).sum(-1, keepdim=True) - 1,
        lambda x, w: x.softmax(-1).flip(-1).sum(-1, keepdim=True) - 1,
    ),
}

WRONG = {
    "epsilon": (rms, lambda x, w: rms(x, w, 1e-5), "value"),
    "epsilon behind fp8": (
        lambda x, w: quant(rms(x, w)),
        lambda x, w: quant(rms(x, w, 1e-5)),
        "value",
    ),
    "dropped weight": (rms, lambda x, w: rms(x, 1), "value"),
    "tanh gelu": (lambda x, w: F.gelu(x), lambda x, w: F.gelu(x, approximate="tanh"), "value"),
    "one percent": (lambda x, w: x * w, lambda x, w: x * w * 1.01, "value"),
    "one column": (
        lambda x, w: x * w,
        lambda x, w: torch.cat([(x * w)[:, 1:2], (x * w)[:, 1:]], 1),
        "value",
    ),
    "softmax without max": (
        lambda x, w: x.softmax(-1),
        lambda x, w: (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).to(x.dtype),
        "new-nan",
    ),
    "dropped clamp": (lambda x, w: x.clamp(-2000, 2000), lambda x, w: x.clone(), "value"),
    "fp8 round trip": (lambda x, w: x * w, lambda x, w: (x * w).to(FP8).to(x.dtype), "precision"),
    "negative scale": (lambda x, w: (x * w).relu(), lambda x, w: x.relu() * w, "value"),
    "strict comparison": (lambda x, w: x > 0.5, lambda x, w: x >= 0.5, "value"),
    "rounding of halves": (lambda x, w: x.round(), lambda x, w: (x + 0.5).floor(), "value"),
    "lost nan": (lambda x, w: x - x, lambda x, w: torch.zeros_like(x), "lost-nan"),
}

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def arguments(dtype, device="cpu", width=64):
    return randn(8, width, dtype=dtype, device=device), torch.ones(
        width, dtype=dtype, device=device
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_rewrite_passes_in_both_directions(name, dtype, device):
    rewritten(*SOUND[name], arguments(dtype, device)).assert_ok()
    backwards = rewritten(*SOUND[name][::-1], arguments(dtype, device), seed=1)
    if (name, dtype) == ("attention", torch.float16):
        # The fused op keeps its scores in float32, and in float16 they overflow.
        assert kinds(backwards) == ["new-nan"]
    else:
        backwards.assert_ok()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rewrite_is_refuted(name, dtype, device):
    original, replacement, kind = WRONG[name]
    assert kinds(rewritten(original, replacement, arguments(dtype, device))) == [kind]


def test_accumulating_in_half_precision_is_refuted():
    args = (randn(64, 512, dtype=torch.bfloat16),)
    assert kinds(rewritten(lambda x: x.sum(1), running_sum, args)) == ["precision"]


def test_a_difference_at_one_given_value_is_refuted():
    x = randn(8, 64)
    x[1, 1] = -100.0
    pair = (lambda x: torch.where(x == -100, x.sin(), x), lambda x: torch.where(x == -100, 0, x))
    assert kinds(rewritten(*pair, (x,))) == ["value"]


def test_exact_means_bit_for_bit():
    args = arguments(torch.bfloat16)
    assert kinds(rewritten(rms, rms_fused, args, exact=True)) == ["bits"]
    rewritten(lambda x, w: x * w, lambda x, w: w * x, args, exact=True).assert_ok()


def test_the_sign_of_zero_counts_only_under_exact():
    pair = (lambda x: x + 0.0, lambda x: x.clone(), (randn(8, 64),))
    assert rewritten(*pair).ok
    assert kinds(rewritten(*pair, exact=True)) == ["bits"]


def test_a_difference_only_near_overflow_is_a_warning():
    args = (randn(8, 64, dtype=torch.float16),)
    report = rewritten(lambda x: x * 0.25 * x, lambda x: x * x * 0.25, args)
    assert report.ok and [f.kind for f in report.steps[0].findings] == ["near-overflow"]


def test_a_constant_folded_in_the_native_dtype_is_sound():
    def original(x):
        return (x + x.flip(0)) * torch.full((64,), 2.0, dtype=x.dtype).sqrt() + x

    def folded(root):
        constant = float(torch.tensor(root, dtype=torch.bfloat16).sqrt())
        return lambda x: torch.addcmul(x, x + x.flip(0), torch.full((64,), constant, dtype=x.dtype))

    args = (randn(8, 64, dtype=torch.bfloat16),)
    rewritten(original, folded(2.0), args).assert_ok()
    assert rewritten(original, folded(2.06), args).verdict == "refuted"


def test_integer_data_is_redrawn_and_indices_stay_valid():
    positive = (torch.arange(1, 33).view(4, 8),)
    truncating = lambda x: torch.div(x, 2, rounding_mode="trunc")  # noqa: E731
    assert kinds(rewritten(lambda x: x // 2, truncating, positive)) == ["value"]
    assert rewritten(lambda x: x // 2, truncating, positive, domains={0: (0, 99)}).ok
    args = (randn(3, 8), torch.tensor([0, 1, 2]))
    report = rewritten(lambda t, i: t[i], lambda t, i: t.index_select(0, i % 3), args)
    assert report.ok and "random signs" in report.steps[0].runs
    assert rewritten(lambda t, i: t[i], lambda t, i: t + 0 * i[:, None], args).verdict == "refuted"


def test_a_declared_domain_holds_in_every_trial():
    original, replacement, _ = WRONG["negative scale"]
    report = rewritten(original, replacement, arguments(torch.float32), domains={1: (0.1, 10)})
    assert report.ok and report.declarations == ["input 1 lies in [0.1, 10]"]


def test_bit_tricks_fall_back_on_a_native_tolerance():
    def clear_sign(x):
        return (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32)

    args = (randn(8, 64),)
    rewritten(lambda x: clear_sign(x) / 3, lambda x: x.abs() * (1 / 3), args).assert_ok()
    assert (
        rewritten(lambda x: clear_sign(x) / 3, lambda x: x.abs() * 0.333, args).verdict == "refuted"
    )


def test_results_that_are_never_finite_verify_nothing():
    report = rewritten(lambda x: x * torch.nan, lambda x: x + torch.nan, (randn(4, 8),))
    assert report.verdict == "unknown"

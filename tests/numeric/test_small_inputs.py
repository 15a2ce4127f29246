"""Scales, flags and weights: what is drawn for them, and what is not."""

import pytest
import torch
import torch.nn.functional as F

import vkpass
from tests.rewriting import randn, rewritten

X, IMAGE, FILTERS = randn(4, 16), randn(2, 3, 6, 6), randn(4, 3, 3, 3)
GAIN, SHIFT = randn(4).abs() + 0.5, randn(4, seed=1)

# The original, a rewrite that needs the given signs, and the small arguments.
NEEDS_A_SIGN = {
    "a scale": (lambda x, s: (x * s).relu(), lambda x, s: x.relu() * s, [[1.5]]),
    "a negative scale": (lambda x, s: (x * s).amax(1), lambda x, s: x.amin(1) * s, [-1.5]),
    "two scales": (
        lambda x, s, t: (x * s * t).relu(),
        lambda x, s, t: x.relu() * (s * t),
        [[1.5], [0.5]],
    ),
    "an integer": (lambda x, n: (x * n).relu(), lambda x, n: x.relu() * n, [[3]]),
    "a counter at zero": (lambda x, n: x + n, lambda x, n: x + 0, [0]),
    "a flag": (lambda x, on: x * on, lambda x, on: x * 1, [True]),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", NEEDS_A_SIGN)
def test_a_small_input_takes_the_other_sign(name, seed):
    original, wrong, small = NEEDS_A_SIGN[name]
    args = X, *map(torch.tensor, small)
    assert vkpass.compare(original, wrong, args, seed=seed).verdict == "refuted"


def test_a_domain_keeps_a_scale_positive():
    original, rewrite, _ = NEEDS_A_SIGN["a scale"]
    vkpass.compare(original, rewrite, (X, torch.tensor([1.5])), domains={1: (0.01, 10)}).assert_ok()


def test_a_vector_beside_a_matrix_gets_large_values():
    def gated(softmax):
        return lambda x, logits: x[0] + softmax(logits)

    original, args = gated(lambda v: v.softmax(0)), (X, randn(16) * 2)
    wrong = gated(lambda v: v.exp() / v.exp().sum())
    assert rewritten(original, wrong, args).verdict == "refuted"
    rewritten(original, gated(lambda v: v.log_softmax(0).exp()), args).assert_ok()


def folded_norm(x, w, gain, shift, mean, variance, eps=1e-5):
    scale = gain * (variance + eps).rsqrt()
    return F.conv2d(x, w * scale.view(-1, 1, 1, 1), shift - mean * scale, padding=1).relu()


# The original, a wrong fold, a sound one, and the arguments.
FOLDS = {
    "a convolution": (
        lambda x, w, g: (F.conv2d(x, w, padding=1) * g).relu(),
        lambda x, w, g: F.conv2d(x, w * g[:, None].abs(), padding=1).relu(),
        lambda x, w, g: F.conv2d(x, w * g[:, None], padding=1).relu(),
        (IMAGE, FILTERS, GAIN.view(4, 1, 1)),
    ),
    "a linear layer": (
        lambda x, w, b, g: (F.linear(x, w, b) * g).tanh(),
        lambda x, w, b, g: F.linear(x, w * g[:, None], b).tanh(),
        lambda x, w, b, g: F.linear(x, w * g[:, None], b * g).tanh(),
        (X, randn(4, 16, seed=1), SHIFT, GAIN),
    ),
    "a batch norm": (
        lambda x, w, g, b, m, v: F.batch_norm(F.conv2d(x, w, padding=1), m, v, g, b).relu(),
        lambda *args: folded_norm(*args, eps=1e-3),
        folded_norm,
        (IMAGE, FILTERS, GAIN, SHIFT, randn(4, seed=2), GAIN * 2),
    ),
}


@pytest.mark.parametrize("name", FOLDS)
def test_a_scale_may_be_folded_into_a_weight(name):
    original, wrong, sound, args = FOLDS[name]
    assert rewritten(original, wrong, args).verdict == "refuted"
    rewritten(original, sound, args).assert_ok()

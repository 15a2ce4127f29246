"""A new overflow refutes, even if it ends finite, unless the original has no room either."""

import pytest
import torch
from torch import Tensor

import vkpass
from tests.rewriting import kinds, randn, rewritten

X = randn(8, 64, dtype=torch.float16)


def norm(x, square):
    return (x.float() * torch.rsqrt(square(x).float().mean(-1, True) + 1e-3)).half()


@torch.library.custom_op("overflow::norm", mutates_args=())
def norm_op(x: Tensor, in_half: bool) -> Tensor:
    return norm(x, lambda x: x * x if in_half else x.float() * x)


norm_op.register_fake(lambda x, in_half: torch.empty_like(x))


def wide_norm(x):
    return norm(x, lambda x: x.float().square())


# The original, a rewrite that overflows, and a sound one.
CASES = {
    "squares": (
        wide_norm,
        lambda x: norm(x, torch.square),
        lambda x: norm(x, lambda x: x.float().abs() ** 2),
    ),
    "squares inside an op": (wide_norm, lambda x: norm_op(x, True), lambda x: norm_op(x, False)),
    "single elements": (
        lambda x: (x / (1 + x.float() ** 2).sqrt()).half(),
        lambda x: x / (1 + x * x).sqrt(),
        lambda x: (x * (1 + x.float() ** 2).rsqrt()).half(),
    ),
    "a sum before the division": (
        lambda x: x.abs().mean(-1),
        lambda x: x.abs().sum(-1) / 64,
        lambda x: (x.abs().float().sum(-1) / 64).half(),
    ),
    "a scale after the product": (
        lambda x: (x / 8) @ x.T,
        lambda x: x @ x.T / 8,
        lambda x: (x.float() @ x.float().T / 8).half(),
    ),
    "a clamp that hides it": (
        lambda x: (x * (x / 64)).clamp(max=4000),
        lambda x: (x * x / 64).clamp(max=4000),
        lambda x: (x.float() * x / 64).clamp(max=4000).half(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_new_overflow_is_refuted_and_its_twin_passes(name):
    original, wrong, sound = CASES[name]
    assert kinds(rewritten(original, wrong, (X,))) in (["value"], ["new-nan"])
    rewritten(original, sound, (X,)).assert_ok()


def test_plain_functions_are_held_to_the_same_rule():
    original, wrong, sound = CASES["squares"]
    assert vkpass.compare(original, wrong, (X,)).verdict == "refuted"
    vkpass.compare(original, sound, (X,)).assert_ok()


def test_a_removed_overflow_passes():
    original, wrong, _ = CASES["squares"]
    rewritten(wrong, original, (X,)).assert_ok()


def test_an_overflow_on_the_given_inputs_alone_is_refuted():
    x = X.clone()
    x[0, 0] = 256  # the least value whose square overflows
    for seed in range(3):
        report = rewritten(lambda x: x * 0.25 * x, lambda x: x * x * 0.25, (x,), seed=seed)
        assert kinds(report) == ["new-nan"]

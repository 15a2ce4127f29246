"""Faults at one particular value, which the given inputs lack: each with a sound twin."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from tests.rewriting import aten, kinds, randn, retarget, rewritten, verify

X, ROWS = randn(8, 64), torch.tensor([1, 3, 5])
IDS, TARGETS = torch.tensor([3, 1010, 2047, 1050]), torch.arange(8) * 7


def nll(logp, target):
    return -logp.gather(1, target.clamp(min=0)[:, None])[:, 0]


# The original, a wrong rewrite, a sound one, and the arguments.
CASES = {
    "a float threshold": (
        lambda x: x.sin() * (x.abs() <= 7.25),
        lambda x: x.sin() * (x.abs() < 7.25),
        lambda x: x.double().sin().float() * ((x <= 7.25) & (x >= -7.25)),
        (X,),
    ),
    "a threshold that rounds": (
        lambda x: x.exp() * (x > 0.1),
        lambda x: x.exp() * (x > 0.1001),
        lambda x: (x / 2).exp().square() * (x * 2 > 0.2),
        (X,),
    ),
    "a threshold in a backward op": (
        lambda x: aten.threshold_backward(x.cos(), x, 9.0),
        lambda x: torch.where(x < 9, 0, x.cos()),
        lambda x: torch.where(x <= 9, 0, x.double().cos().float()),
        (X,),
    ),
    "a zero in a small input": (
        lambda x, t: x / torch.where(t == 0, 1, t),
        lambda x, t: x / t,
        lambda x, t: x / (t + (t == 0)),
        (X, torch.full((64,), 0.7)),
    ),
    "two equal inputs": (
        lambda x, y: torch.where(x > y, x.sin(), y.cos()),
        lambda x, y: torch.where(x >= y, x.sin(), y.cos()),
        lambda x, y: torch.where(y < x, x.sin(), y.cos()),
        (X, randn(8, 64, seed=1)),
    ),
    "a shifted integer bound": (
        lambda n: n - 1000 < 64,
        lambda n: n <= 1064,
        lambda n: n <= 1063,
        (IDS,),
    ),
    "an ignored target": (
        lambda x, t: F.nll_loss(x, t, reduction="none"),
        nll,
        lambda x, t: torch.where(t == -100, 0, nll(x, t)),
        (X, TARGETS),
    ),
    "a value that only the rewrite tests for": (
        lambda n: n * 2,
        lambda n: torch.where(n == 50256, 0, n * 2),
        lambda n: torch.where(n == 50256, 100512, n * 2),
        (IDS,),
    ),
    "negative indices": (
        lambda x, i: x[i],
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.index_select(0, i % 8),
        (X, ROWS),
    ),
    "the last row": (
        lambda x, i: F.embedding(i, x),
        lambda x, i: x[i.clamp(max=6)],
        lambda x, i: x[i.clamp(max=7)],
        (X, ROWS),
    ),
    "an index written twice": (
        lambda x, i, v: x.index_put((i,), x[i] + v),
        lambda x, i, v: x.index_put((i,), v, accumulate=True),
        lambda x, i, v: x.index_put((i.flip(0),), (x[i] + v).flip(0)),
        (X, ROWS, randn(3, 64)),
    ),
    "a bucket's edge": (
        lambda x: torch.bucketize(x, torch.tensor([-9.5, 7.25])),
        lambda x: torch.bucketize(x, torch.tensor([-9.5, 7.25]), right=True),
        lambda x: (~(x <= -9.5)).long() + ~(x <= 7.25),
        (X,),
    ),
    "a complex NaN": (
        lambda z, w: z * 0 + w,
        lambda z, w: w.clone(),
        lambda z, w: w + z * 0,
        (X.to(torch.complex64), X.to(torch.complex64)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_found_and_its_twin_passes(name):
    original, wrong, sound, args = CASES[name]
    assert rewritten(original, wrong, args).verdict == "refuted"
    rewritten(original, sound, args).assert_ok()


@pytest.mark.parametrize(
    ("name", "domains"),
    [("negative indices", {1: (0, 7)}), ("a shifted integer bound", {0: (0, 1060)})],
)
def test_a_domain_rules_the_value_out(name, domains):
    original, wrong, _, (*args, last) = CASES[name]
    rewritten(original, wrong, (*args, last.clamp(max=1060)), domains=domains).assert_ok()


def test_a_program_that_tests_for_nothing_gets_no_further_trial():
    [step] = rewritten(lambda x: x * 2, lambda x: x + x, (X,)).steps
    assert not any("tests for" in run or "ind" in run for run in step.runs)


def op(name, function):
    made = torch.library.custom_op(f"aimed_inputs::{name}", function, mutates_args=("cache",))
    made.register_fake(lambda cache, slots: None)
    return getattr(torch.ops.aimed_inputs, name).default


def _skipping_padding(cache: Tensor, slots: Tensor) -> None:
    cache[slots[slots >= 0]] = 1


def _skipping_minus_one(cache: Tensor, slots: Tensor) -> None:
    cache[slots[slots != -1]] = 1


def _wrapping(cache: Tensor, slots: Tensor) -> None:
    cache[slots] = 1


SKIPPING, MINUS_ONE = op("skipping", _skipping_padding), op("minus_one", _skipping_minus_one)
WRAPPING = op("wrapping", _wrapping)


def swapped(old, new):
    return verify(lambda x, i: (old(x, i), x + 1)[1], (X, ROWS), [retarget(old, new)])


def test_a_sentinel_is_found_inside_a_custom_op():
    assert kinds(swapped(SKIPPING, WRAPPING)) == ["value"]
    swapped(SKIPPING, MINUS_ONE).assert_ok()


def test_a_custom_op_gets_no_index_that_the_original_does_not_test_for():
    swapped(WRAPPING, SKIPPING).assert_ok()

"""A proof does not rest on a guard that tracing made."""

import pytest
import torch

import vkpass
from tests.prover.pairs import bypassing, edited, matrix, traced
from tests.rewriting import rewritten
from vkpass.prover import prove

aten = torch.ops.aten

# Each pair is equal on as many rows as it is traced with, and not on the other number.
DECIDED_BY_A_GUARD = {
    "a start from the end": (lambda x: x[-16:], lambda x: x, 8, 32),
    "an end": (lambda x: x[:16], lambda x: x, 8, 32),
    "both bounds": (lambda x: x[-16:64], lambda x: x[:64], 8, 32),
    "a computed start": (lambda x: x[x.shape[0] - 16 :], lambda x: x[-16:], 32, 12),
    "an end that fits": (lambda x: x[:16], lambda x: x.as_strided((16, 6), (6, 1)), 32, 8),
    "a step": (lambda x: x[::16], lambda x: x[:1], 8, 32),
    "a split": (lambda x: x.split(16)[0], lambda x: x, 8, 32),
    "the last piece": (lambda x: x.split(16)[1], lambda x: x[16:], 18, 40),
}


@pytest.mark.parametrize("name", DECIDED_BY_A_GUARD)
def test_what_only_a_guard_makes_equal_is_not_proved(name):
    old, new, rows, other_rows = DECIDED_BY_A_GUARD[name]
    before = traced(lambda x: old(x).clone() * 2, matrix(rows), dynamic=True)
    after = traced(lambda x: new(x).clone() * 2, matrix(rows), dynamic=True)
    assert torch.equal(before(matrix(rows)), after(matrix(rows)))
    assert not prove(before, after).proved
    with pytest.raises((AssertionError, RuntimeError)):
        assert torch.equal(before(matrix(other_rows)), after(matrix(other_rows)))
    assert prove(before, edited(before, bypassing(aten.clone.default))).proved


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_window_that_is_dropped_is_not_ok(device):
    args, passes = (matrix(8).to(device),), [bypassing(aten.slice.Tensor)]
    assert not vkpass.verify(lambda x: x[-16:] * 2, args, passes, dynamic=True, shrink=False).ok


def test_a_guard_that_is_checked_may_be_used():
    before = traced(lambda x: x[-16:] * 2, matrix(8), dynamic=True)
    assert prove(
        before, edited(before, bypassing(aten.slice.Tensor)), guards_are_checked=True
    ).proved


@pytest.mark.parametrize(
    "model",
    [
        lambda x, table: x + table[: x.shape[0]],
        lambda x, table: x[5] + table[0],
        lambda x, table: torch.cat(x.chunk(2)[::-1]) + table[0],
        lambda x, table: x.view(2, -1, 6) + table[0],
    ],
)
def test_sizes_at_which_the_original_raises_need_no_proof(model):
    before = traced(lambda x, t: model(x.clone(), t), matrix(8), matrix(32), dynamic=True)
    proof = prove(before, edited(before, bypassing(aten.clone.default)))
    assert proof.proved, proof.reason


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (lambda x: x[-131072:], lambda x: x, "unknown"),
        (lambda x: x[::16], lambda x: x[:1], "refuted"),
        (lambda x: x.split(32)[0], lambda x: x, "refuted"),
        (lambda x: torch.cat([x[:16], x[:64]]), lambda x: torch.cat([x[:16], x]), "refuted"),
    ],
    ids=["a far window", "a step", "a split", "the larger of two windows"],
)
def test_a_run_goes_beyond_the_guard_that_hides_a_fault(old, new, verdict):
    def verified(candidate):
        return rewritten(lambda x: old(x) * 2, candidate, (matrix(8),), dynamic=True)

    assert verified(lambda x: new(x) * 2).verdict == verdict
    verified(lambda x: old(x) + old(x)).assert_ok()


def test_the_last_of_many_windows_is_not_proved():
    def windows(last):
        return lambda x: [x[:end] * 2 for end in (*range(10, 40, 2), last)]

    before, after = (traced(windows(last), matrix(8), dynamic=True) for last in (50, 60))
    assert not prove(before, after).proved


def test_a_region_goes_beyond_a_guard_too():
    def verified(candidate):
        return rewritten(lambda x: x[:16].sin() * 2, candidate, (x,), dynamic=True)

    x = matrix(8).to("meta")
    assert not verified(lambda x: x.sin() * 4 / 2).ok
    verified(lambda x: x[:16].sin() * 4 / 2).assert_ok()


def test_the_guard_of_a_split_hides_no_window():
    def model(x):
        return x.split(4)[0] * 2, x[:4096].clone() * 2

    before = traced(model, matrix(8), dynamic=True)
    assert prove(before, edited(before, bypassing(aten.clone.default))).proved
    passes = [bypassing(aten.slice.Tensor)]
    assert vkpass.verify(model, (matrix(8),), passes, dynamic=True).verdict == "unknown"

"""Thresholds on computed values, which no random input reaches: each with a sound twin."""

import pytest
import torch
import torch.nn.functional as F

from tests.rewriting import randn, rewritten

X, Y = randn(8, 16), randn(8, 16, seed=1)
POSITIONS, SCORES = torch.arange(8), randn(8, 8)
MASK = randn(8, 64) > 0

# How an operand is computed, a limit for it, and the arguments.
OPERANDS = {
    "a difference of positions": (lambda q, k: q[:, None] - k, 4096, (POSITIONS, POSITIONS + 0)),
    "a distance within one input": (lambda p: (p[:, None] - p).abs(), 4096, (POSITIONS,)),
    "an offset from arange": (lambda n: torch.arange(8) + n, 3000, (torch.tensor([5]),)),
    "a product of integers": (lambda a, b: a * b, 6000, (POSITIONS, POSITIONS + 1)),
    "a running total": (lambda n: n.cumsum(0)[3:], 8192, (POSITIONS,)),
    "a quotient": (lambda n: n // 16, 500, (POSITIONS,)),
    "a count in a mask": (lambda m: m.sum(1), 60, (MASK,)),
    "a count of positives": (lambda x: (x > 0).sum(1), 61, (randn(8, 64),)),
    "a difference of floats": (lambda x, y: x - y, 37.25, (X, Y)),
    "a product of floats": (lambda x, y: x * y, 77.0, (X, Y)),
    "a sum": (lambda x: x.sum(1), 123.0, (X,)),
    "a mean": (lambda x: x[:, 2:14].mean(1), 17.0, (X,)),
    "a maximum": (lambda x: x.abs().amax(1), 448.0, (X,)),
    "a norm": (lambda x: x.norm(dim=1), 1e-6, (X,)),
    "a matrix product": (lambda x, w: x @ w.T, 300.0, (X, Y)),
    "a limit that rounds": (lambda x, y: x - y, 0.1, (X, Y)),
    "a probability": (lambda x: x.sigmoid(), 0.9, (X,)),
    "a sum in bf16": (lambda x: x.sum(1), 96.0, (X.bfloat16(),)),
    "an integer of one element": (lambda n: n + 1, 1000, (torch.tensor(0),)),
    "a large input": (lambda x: x, 1e6, (X,)),
}


def gate(operand, decide):
    return lambda *args: torch.where(decide(operand(*args)), 1.0, -2.0)


@pytest.mark.parametrize("name", OPERANDS)
def test_a_moved_threshold_is_refuted_and_its_twin_passes(name):
    operand, limit, args = OPERANDS[name]
    original = gate(operand, lambda value: value > limit)
    wrong = gate(operand, lambda value: value >= limit)
    sound = gate(operand, lambda value: -value < -limit)
    assert rewritten(original, wrong, args).verdict == "refuted"
    rewritten(original, sound, args).assert_ok()


# The original, a wrong rewrite, a sound one, and the arguments.
CASES = {
    "a changed constant": (
        lambda x: x * (x.sum(1, keepdim=True) > 50),
        lambda x: x * (x.sum(1, keepdim=True) > 50.01),
        lambda x: x * (x.flip(1).sum(1, keepdim=True) > 50),
        (X,),
    ),
    "a changed operand": (
        lambda q, k, s: s.masked_fill(q[:, None] - k > 4096, 0),
        lambda q, k, s: s.masked_fill(q[:, None] > k + 4095, 0),
        lambda q, k, s: s.masked_fill(q[:, None] > k + 4096, 0),
        (POSITIONS, POSITIONS + 0, SCORES),
    ),
    "a window under a causal mask": (
        lambda p, s: (s * (p[:, None] - p < 512)).tril(),
        lambda p, s: (s * (p[:, None] - p <= 512)).tril(),
        lambda p, s: (s * (p[:, None] - p <= 511)).tril(),
        (POSITIONS, SCORES),
    ),
    "a scale folded into the limit": (
        lambda x: x.cos() * (x.sum(1, keepdim=True) * 0.1 > 30),
        lambda x: x.cos() * (x.sum(1, keepdim=True) > 300.1),
        lambda x: x.cos() * (x.sum(1, keepdim=True) > 300),
        (X,),
    ),
    "a mean as a sum": (
        lambda x: x[:, :12].mean(1) > 7,
        lambda x: x[:, :12].sum(1) >= 84,
        lambda x: (x[:, :12] / 12).sum(1) > 7,
        (X,),
    ),
    "a squared norm": (
        lambda x: x * (x.norm(dim=1, keepdim=True) > 30.3),
        lambda x: x * (x.square().sum(1, keepdim=True) > 919),
        lambda x: x * (x.square().sum(1, keepdim=True) > 30.3**2),
        (X,),
    ),
    "a branch behind an unchanged decision": (
        lambda a, b, s: torch.where(a - b == 777, s * 2, s),
        lambda a, b, s: torch.where(a - b == 777, s * 3, s),
        lambda a, b, s: torch.where(a - b == 777, s + s, s),
        (POSITIONS, POSITIONS + 0, SCORES),
    ),
    "the limit of a clamp": (
        lambda x, y: (x + y).clamp(max=3e6),
        lambda x, y: (x + y).clamp(max=4e6),
        lambda x, y: -(-x - y).clamp(min=-3e6),
        (X, Y),
    ),
    "the limit of a clamp behind a norm and a scale": (
        lambda x, s: (F.rms_norm(x, (16,)) / s).clamp(-448, 448),
        lambda x, s: (F.rms_norm(x, (16,)) * s.reciprocal()).clamp(-240, 240),
        lambda x, s: (F.rms_norm(x, (16,)) * s.reciprocal()).clamp(min=-448).clamp(max=448),
        (X, torch.tensor([1.5])),
    ),
    "a tie at which both branches agree": (
        lambda x: torch.where(x.sum(1) > 20.1, x.sum(1) - 20.1, 0),
        lambda x: torch.where(x.sum(1) > 20.2, x.sum(1) - 20.1, 0),
        lambda x: torch.where(x.sum(1) >= 20.1, x.sum(1) - 20.1, 0),
        (X,),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault_at_a_boundary_is_refuted_and_its_twin_passes(name):
    original, wrong, sound, args = CASES[name]
    assert rewritten(original, wrong, args).verdict == "refuted"
    rewritten(original, sound, args).assert_ok()


def test_a_domain_rules_the_boundary_out():
    operand, limit, args = OPERANDS["a difference of positions"]
    sides = gate(operand, lambda d: d > limit), gate(operand, lambda d: d >= limit)
    rewritten(*sides, args, domains={0: (0, 4000), 1: (0, 4000)}).assert_ok()


def test_a_moved_threshold_that_cannot_be_reached_is_unknown():
    def gated(limit):
        return lambda table, rows: table[rows] * (rows * 3 > limit)[:, None]

    assert rewritten(gated(900), gated(990), (X, POSITIONS)).verdict == "unknown"

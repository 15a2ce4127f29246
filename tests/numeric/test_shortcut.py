"""Trials on which two simple graphs agree bit for bit skip the duel, and nothing else changes."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.rewriting import kinds, randn, rewritten
from vkpass.numeric.machine import QUICKER
from vkpass.numeric.shortcut import Shortcut, _twins

X, Y = randn(8, 16), randn(8, 16, seed=1)


@torch.library.custom_op("shortcut_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def clipping_the_input(x, y):
    result = y * x
    x.clamp_(max=30)
    return result


def clipping_beside_the_input(x, y):
    x.as_strided([8, 8], [16, 1], 8).add_(x.clamp(min=30) - 30)
    return y * x


def product(x, y):
    return x * y


def times(number):
    return lambda x: torch.ops.aten.mul.Scalar(x, number)


def clipped(bound):
    return lambda x, y: x.clamp(max=bound) * y


def stepped(alpha):
    return lambda x, y: torch.add(y, (x - 30).relu(), alpha=alpha)


def updating(bound, own_copy=False):
    """The op writes its statistics, though its schema does not say so."""

    def model(x, mean, variance):
        mean, variance = (mean * 2, variance * 2) if own_copy else (mean, variance)
        torch.ops.aten.batch_norm_update_stats(x.clamp(max=bound), mean, variance, 0.1)
        return mean + variance if own_copy else x * 2

    return model


STATISTICS = X, randn(16), randn(16, seed=1).abs()

# The original, its rewrite, the arguments, and the kinds of finding.
PAIRS = {
    "sound": (product, lambda x, y: y * x, (X, Y), []),
    "sound, on a slice": (product, lambda x, y: y * x, (X[:, :8], Y[:, 8:]), []),
    "rounds otherwise": (lambda x, y: x * y / 3, lambda x, y: x / 3 * y, (X * 0, Y), []),
    "a large value": (product, lambda x, y: y * x.clamp(max=30), (X, Y), ["value"]),
    "a NaN": (product, lambda x, y: y * x.nan_to_num(0, torch.inf, -torch.inf), (X, Y), None),
    "sound, after a shared call": (clipped(1), lambda x, y: y * x.clamp(max=1), (X, Y), []),
    "another bound": (clipped(1e30), clipped(30.0), (X, Y), ["value"]),
    "another keyword": (stepped(0), stepped(1), (X, Y), ["value"]),
    "another operand": (lambda x, y: (x > 30) * y, lambda x, y: (y > 30) * y, (X, Y), ["value"]),
    "a write": (product, clipping_the_input, (X, Y), ["mutation"]),
    "a hidden write": (updating(1e30), updating(30.0), STATISTICS, ["mutation"]),
    "a hidden write to a result": (updating(1e30, True), updating(30.0, True), STATISTICS, None),
    "a stray write": (product, clipping_beside_the_input, (X[:, :8], Y[:, 8:]), ["mutation"]),
}


@pytest.fixture
def taken(monkeypatch):
    answers, agrees = [], Shortcut.agrees
    monkeypatch.setattr(Shortcut, "agrees", lambda *a: answers.append(agrees(*a)) or answers[-1])
    return answers


@pytest.mark.parametrize("name", PAIRS)
def test_the_report_is_the_same_without_the_shortcut(name, taken, monkeypatch):
    *pair, expected = PAIRS[name]
    quick = rewritten(*pair)
    assert kinds(quick.steps[0]) == expected or (expected is None and quick.verdict == "refuted")
    assert taken and all(taken) == name.startswith("sound")
    monkeypatch.setattr(Shortcut, "after", lambda duel: None)
    assert rewritten(*pair).to_json() == quick.to_json()


@pytest.mark.parametrize(
    "extra",
    [
        lambda x: double(x),
        lambda x: torch.where(x > 1e30, torch.empty_like(x), x),
        lambda x: x + torch.rand_like(x),
        lambda x: x[x > 0].sum(),
    ],
    ids=["a custom op", "unwritten memory", "a draw", "a size that depends on values"],
)
def test_a_graph_that_needs_watching_gets_every_duel(extra, taken):
    report = rewritten(lambda x, y: extra(x) * y, lambda x, y: y * extra(x), (X, Y))
    assert report.steps[0].runs[1:] and not taken


def test_so_does_one_that_rounds_otherwise_on_the_given_inputs(taken):
    report = rewritten(*PAIRS["rounds otherwise"][:2], (X, Y))
    assert report.ok and report.steps[0].runs[1:] and not taken


@pytest.mark.parametrize(("old", "new"), [(1, 1.0), (1, True), (0.0, -0.0), (1, 1)], ids=repr)
def test_a_call_is_shared_only_if_its_numbers_are_spelt_alike(old, new):
    reference, candidate = (list(make_fx(times(n))(X).graph.nodes) for n in (old, new))
    assert (candidate[1] in _twins(reference, candidate)) == (old is new)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool])
@pytest.mark.parametrize(
    "tensor", [X, X.T, X[:, ::2].T, X[:1].expand(4, 16), X[:1].T, X[0, 0], X[:0], X > 0]
)
def test_a_quicker_conversion_is_the_same_as_the_op(tensor, dtype):
    op = torch.ops.prims.convert_element_type.default
    expected, actual = op(tensor, dtype), QUICKER[op](tensor, dtype)
    assert torch.equal(expected, actual) and expected.stride() == actual.stride()
    assert actual is not tensor and actual.dtype == dtype

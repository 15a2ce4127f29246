"""Either answer to a tie is right, unless the program promises one."""

import pytest
import torch
import torch.nn.functional as F

import vkpass
from tests.rewriting import kinds, randn, rewritten

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")

X = randn(16, 64)


def last_argmax(x):
    return x.shape[1] - 1 - x.flip(1).argmax(1)


def last_topk(x, k=4):
    return x.shape[1] - 1 - x.flip(1).sort(descending=True, stable=True).indices[:, :k]


def one_hot(x, indices):
    return torch.zeros_like(x).scatter(1, indices, 1.0)


def quantised(x, divide, rounded=torch.round):
    scale = x.float().abs().amax(-1, True).clamp(min=1e-10) / 127
    return rounded(divide(x.float(), scale)).to(torch.int8)


EITHER = {
    "sort and topk": (
        lambda x: x.sort(descending=True).indices[:, :4].contiguous(),
        lambda x: x.topk(4).indices,
    ),
    "a whole sort": (lambda x: x.argsort(), lambda x: 63 - x.flip(1).argsort()),
    "the best of topk": (lambda x: x.topk(1).indices[:, 0], last_argmax),
    "argmax as max": (lambda x: x.argmax(1), lambda x: x.max(1).indices),
    "argmax of a sigmoid": (lambda x: x.sigmoid().argmax(1), lambda x: x.argmax(1)),
    "argmax of a softmax": (lambda x: x.softmax(1).argmax(1), lambda x: x.argmax(1)),
    "a routing mask": (lambda x: one_hot(x, x.topk(4).indices), lambda x: one_hot(x, last_topk(x))),
    "chosen rows": (
        lambda x: x.T[x.topk(4).indices].sum(1),
        lambda x: x.T[last_topk(x)].sum(1),
    ),
    "max pooling": (
        lambda x: F.max_pool1d(x, 4, return_indices=True)[1],
        lambda x: 63 - F.max_pool1d(x.flip(1), 4, return_indices=True)[1].flip(1),
    ),
    "NaN as an integer": (
        lambda x: x.clamp(-9, 9).int(),
        lambda x: x.nan_to_num(1).clamp(-9, 9).int(),
    ),
    "a reciprocal": (
        lambda x: quantised(x, torch.div),
        lambda x: quantised(x, lambda x, scale: x * scale.reciprocal()),
    ),
}

PROMISED = {
    "argmax": (lambda x: x.argmax(1), last_argmax),
    "max": (lambda x: x.max(1).indices, last_argmax),
    "the first true": (lambda x: (x > 0).int().argmax(1), lambda x: last_argmax((x > 0).int())),
    "a stable sort and topk": (
        lambda x: x.sort(descending=True, stable=True).indices[:, :4].contiguous(),
        lambda x: x.topk(4).indices,
    ),
    "a stable sort reversed": (
        lambda x: x.argsort(descending=True, stable=True),
        lambda x: x.argsort(stable=True).flip(1),
    ),
    "stability dropped": (lambda x: x.argsort(stable=True), lambda x: x.argsort()),
    "a strict comparison": (lambda x: x * 2 > 1, lambda x: x * 2 >= 1),
    "halves away from zero": (
        lambda x: (x * 4).round(),
        lambda x: (x * 4 + 0.5 * x.sign()).trunc(),
    ),
    "the wrong end": (lambda x: x.topk(4).indices, lambda x: x.topk(4, largest=False).indices),
    "a comparison beside topk": (
        lambda x: (x.topk(4).indices, x > 0.5),
        lambda x: (last_topk(x), x >= 0.5),
    ),
    "truncation": (
        lambda x: quantised(x, torch.div),
        lambda x: quantised(x, torch.div, torch.trunc),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", EITHER)
def test_either_answer_passes(name, dtype):
    rewritten(*EITHER[name], (X.to(dtype),)).assert_ok()


@pytest.mark.parametrize("name", PROMISED)
def test_a_promised_answer_is_kept(name):
    assert kinds(rewritten(*PROMISED[name], (X,))) == ["value"]


def test_a_stable_sort_may_replace_an_unstable_one():
    stable, unstable = PROMISED["stability dropped"]
    rewritten(unstable, stable, (X,)).assert_ok()
    rewritten(stable, lambda x: (-x).argsort(descending=True, stable=True), (X,)).assert_ok()


@triton.jit
def quantise_rows(X, Out, RECIPROCAL: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + i).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-10) / 127
    tl.store(Out + i, libdevice.rint(x * (1 / scale) if RECIPROCAL else x / scale))


@triton.jit
def round_rows(X, Out, HALF_UP: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + i).to(tl.float32) * 4
    tl.store(Out + i, tl.floor(x + 0.5) if HALF_UP else libdevice.rint(x))


def launcher(kernel, variant):
    def launch(x):
        out = torch.empty_like(x, dtype=torch.float32)
        kernel[(len(x),)](x, out, variant)
        return out

    return launch


def test_ties_inside_kernels():
    def compared(kernel):
        return vkpass.compare(launcher(kernel, False), launcher(kernel, True), (X[:8].bfloat16(),))

    compared(quantise_rows).assert_ok()
    assert kinds(compared(round_rows)) == ["value"]


def test_exact_counts_the_order_of_ties():
    report = vkpass.compare(*EITHER["the best of topk"], (X.round(),), exact=True)
    assert kinds(report) == ["bits"]


def test_a_result_that_is_all_ties_is_cleared_only_by_a_right_answer():
    def compared(candidate):
        return vkpass.compare(
            torch.argsort, candidate, (torch.arange(64) % 4,), domains={0: (0, 3)}
        )

    assert not compared(lambda experts: experts.argsort(descending=True)).ok
    compared(lambda experts: 63 - experts.flip(0).argsort(stable=True)).assert_ok()

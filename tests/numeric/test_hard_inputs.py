"""Faults that show only on some kinds of value: each with a sound twin."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import vkpass
from tests.rewriting import aten, kinds, randn, retarget, rewritten, verify

X, ROWS = randn(8, 64), torch.tensor([1, 3, 5])
COUNTS, TRUE = torch.arange(1, 33).view(4, 8), torch.ones(8, 64, dtype=torch.bool)
LOWEST = torch.finfo(torch.float32).min


def masked_mean(x, mask, least):
    return (x * mask).sum(1) / mask.sum(1).clamp(min=least)


def quantised(x, rounded):
    return rounded(x).clamp(-128, 127).to(torch.int8)


# The original, a wrong rewrite, a sound one, and the arguments.
CASES = {
    "repeated indices": (
        lambda t, i, v: t.index_put((i,), v, accumulate=True),
        lambda t, i, v: t.index_put((i,), t[i] + v),
        lambda t, i, v: t.index_add(0, i % 8, v),
        (X, ROWS, randn(3, 64)),
    ),
    "large integers": (
        lambda n: n * 2,
        lambda n: n.to(torch.int16).long() * 2,
        lambda n: n + n,
        (COUNTS,),
    ),
    "large positions": (
        lambda n: (n * 0.01).cos(),
        lambda n: (n.clamp(max=4096) * 0.01).cos(),
        lambda n: (n / 100).cos(),
        (COUNTS,),
    ),
    "an empty mask": (
        lambda x, m: masked_mean(x, m, 1),
        lambda x, m: masked_mean(x, m, 0),
        lambda x, m: masked_mean(x.flip(1), m.flip(1), 1),
        (X, TRUE),
    ),
    "a tiny epsilon": (
        lambda x: F.normalize(x, eps=1e-12),
        lambda x: F.normalize(x, eps=1e-6),
        lambda x: x * x.norm(dim=1, keepdim=True).clamp(min=1e-12).reciprocal(),
        (X,),
    ),
    "ties after a scale": (
        lambda x, s: quantised(x / s, torch.round),
        lambda x, s: quantised(x / s + 0.5, torch.floor),
        lambda x, s: quantised(x * s.reciprocal(), torch.round),
        (X, torch.tensor([0.1])),
    ),
    "beside a mask value": (
        lambda x, m: (x * 3).masked_fill(m, LOWEST),
        lambda x, m: (x * 2).masked_fill(m, LOWEST),
        lambda x, m: (x / (1 / 3)).masked_fill(m, LOWEST),
        (X, TRUE.triu(4)),
    ),
    "a row of -inf": (
        lambda x: aten._safe_softmax(x, -1),
        lambda x: x.softmax(-1),
        lambda x: aten._safe_softmax(x.flip(1), -1).flip(1),
        (X,),
    ),
    "a NaN that a mask hides": (
        lambda x, m: torch.where(m, x, 0),
        lambda x, m: x * m,
        lambda x, m: x.masked_fill(~m, 0),
        (X, TRUE),
    ),
    "a NaN in the last row": (
        lambda x: x[-1] * 0 + 1,
        lambda x: torch.ones(64),
        lambda x: 1 - x[-1] * 0,
        (X,),
    ),
    "integers through floats": (
        lambda n: n * 3 // 2,
        lambda n: (n * 1.5).floor().long(),
        lambda n: n + (n >> 1),
        (COUNTS,),
    ),
    "a function that cancels": (
        lambda x: 0.5 * x * (1 + torch.erf(x * 0.5**0.5)),
        lambda x: F.gelu(x, approximate="tanh"),
        F.gelu,
        (X,),
    ),
    "an assertion": (
        lambda x: (aten._assert_async(x.abs().amax() < 30), x * 2)[1],
        lambda x: x * 2,
        lambda x: (aten._assert_async(x.abs().amax() < 30), x + x)[1],
        (X,),
    ),
    "routing": (
        lambda x: x.softmax(-1).topk(2).indices,
        lambda x: x.abs().topk(2).indices,
        lambda x: x.log_softmax(-1).topk(2).indices,
        (X,),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_found_and_its_twin_passes(name):
    original, wrong, sound, args = CASES[name]
    assert rewritten(original, wrong, args).verdict == "refuted"
    rewritten(original, sound, args).assert_ok()


def test_a_nan_that_the_original_makes_of_infinity_is_a_warning():
    report = rewritten(lambda x: x.softmax(-1), lambda x: aten._safe_softmax(x, -1), (X,))
    assert report.ok and [f.kind for f in report.steps[0].findings] == ["lost-nan"]


def test_an_infinity_that_the_original_makes_by_underflow_is_a_warning():
    report = rewritten(lambda x: x.softmax(-1).log(), lambda x: x.log_softmax(-1), (X,))
    assert report.ok and [f.kind for f in report.steps[0].findings] == ["near-overflow"]


def op(name, function):
    made = torch.library.custom_op(f"hard_inputs::{name}", function, mutates_args=())
    made.register_fake(lambda x, n: torch.empty_like(x))
    return getattr(torch.ops.hard_inputs, name).default


def _shift(x: Tensor, n: Tensor) -> Tensor:
    return x - n.to(x.dtype)


def _negated_shift(x: Tensor, n: Tensor) -> Tensor:
    return -(n - x)


def _no_shift(x: Tensor, n: Tensor) -> Tensor:
    return x.clone()


def _through_python(x: Tensor, n: Tensor) -> Tensor:
    assert not any(n.tolist()), "only the given values are valid"
    return x.clone()


WORKSPACE = torch.zeros(8, 64)


def _into_workspace(x: Tensor, n: Tensor) -> Tensor:
    return WORKSPACE.copy_(x - n)


def _first_tile(x: Tensor, n: Tensor) -> Tensor:
    return torch.cat([x[:128] - n, x[128:]])


SHIFT, NEGATED, NO_SHIFT = op("shift", _shift), op("negated", _negated_shift), op("no", _no_shift)
PYTHON, REUSING = op("python", _through_python), op("reusing", _into_workspace)
FIRST_TILE = op("first_tile", _first_tile)


def swapped(old, new, n, **options):
    return verify(lambda x, n: old(x, n) + 1, (X, n), [retarget(old, new)], **options)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integer_data_is_followed_into_a_custom_op(dtype):
    zeros = torch.zeros(64, dtype=dtype)
    assert kinds(swapped(SHIFT, NO_SHIFT, zeros)) == ["value"]
    swapped(SHIFT, NEGATED, zeros).assert_ok()


def test_integers_that_an_op_reads_unseen_keep_their_values():
    swapped(NO_SHIFT, PYTHON, torch.zeros(64, dtype=torch.int64)).assert_ok()


def test_an_op_that_reuses_its_result_is_refuted():
    assert kinds(swapped(SHIFT, REUSING, randn(64))) == ["aliasing"]


def test_a_size_beyond_one_tile_is_tried():
    assert swapped(SHIFT, FIRST_TILE, randn(64)).ok
    assert kinds(swapped(SHIFT, FIRST_TILE, randn(64), dynamic=True)) == ["value"]


def test_a_symbolic_size_in_an_argument_follows_the_inputs():
    def spell_out_shape(graph):
        node = graph.find_nodes(op="call_function", target=aten.zeros_like.default)[0]
        node.target, node.args = aten.zeros.default, (list(node.meta["val"].shape),)

    report = verify(lambda x: torch.zeros_like(x) + x, (X,), [spell_out_shape], dynamic=True)
    assert report.ok and any("x.shape[0]" in run for run in report.steps[0].runs)


def test_a_proof_says_which_sizes_it_takes_to_be_equal():
    report = rewritten(torch.sin, lambda x: x.sin().clone(), (randn(8, 8),), dynamic=True)
    assert any("stay equal" in assumption for assumption in report.steps[0].assumptions)


def test_inductors_draws_follow_their_seeds():
    def lookups(graph):
        target = torch.ops.prims.inductor_lookup_seed.default
        return graph.find_nodes(op="call_function", target=target)

    def share_seed(graph):
        first, second = lookups(graph)
        second.update_arg(1, first.args[1])

    def swap_order(graph):
        first, second = lookups(graph)
        first.prepend(second)
        first.prepend(next(iter(second.users)))

    def model(x):
        return x * torch.rand_like(x) + torch.rand_like(x)

    assert verify(model, (X,), [share_seed], stage="post_grad").verdict == "refuted"
    verify(model, (X,), [swap_order], stage="post_grad").assert_ok()


def test_results_that_are_not_ordinary_tensors_are_compared():
    def quantise(scale):
        return lambda x: torch.quantize_per_tensor(x, scale, 0, torch.qint8)

    assert not vkpass.compare(lambda x: x.numpy() * 2, lambda x: x.numpy() * 3, (X,)).ok
    assert not vkpass.compare(quantise(0.1), quantise(0.2), (X,)).ok
    packed = torch.ones(8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    vkpass.compare(lambda x, w: x * 2, lambda x, w: x + x, (X, packed)).assert_ok()


def test_a_generator_argument_is_left_where_it_was():
    def noisy(x, generator):
        return x + torch.randn(x.shape, generator=generator)

    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    vkpass.compare(noisy, noisy, (X, generator)).assert_ok()
    assert torch.equal(state, generator.get_state())

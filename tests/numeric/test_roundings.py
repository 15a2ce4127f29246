"""A rounding that shapes the result must stay. One to 16 bits that a fusion skips may go."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import vkpass
from tests.rewriting import kinds, randn, rewritten

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def fake(x, dtype=E4M3):
    return x.to(dtype).to(x.dtype)


def scaled(x, dim=-1, top=448):
    scale = x.float().abs().amax(dim, keepdim=True).clamp(min=1e-6) / top
    return (fake(x.float() / scale) * scale).to(x.dtype)


def scaled_by_reciprocal(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / 448
    return (fake(x.float() * scale.reciprocal()) * scale).to(x.dtype)


def integer(x, levels=127):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / levels
    return ((x.float() / scale).round() * scale).to(x.dtype)


def norm(x):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, True) + 1e-6)


@torch.library.custom_op("roundings::quantise", mutates_args=())
def quantise(x: Tensor, bits: int) -> Tensor:
    return fake(x, E4M3 if bits == 3 else E5M2) if bits else x.clone()


quantise.register_fake(lambda x, bits: torch.empty_like(x))

WRONG = {
    "fp8 removed": (lambda x, w: fake(x) * 2, lambda x, w: x * 2),
    "a narrower format": (lambda x, w: fake(x), lambda x, w: fake(x, E5M2)),
    "a wider format": (lambda x, w: fake(x, E5M2), lambda x, w: fake(x)),
    "one of two removed": (lambda x, w: fake(x) @ fake(w), lambda x, w: x @ fake(w)),
    "one of two added": (lambda x, w: x @ fake(w), lambda x, w: fake(x) @ fake(w)),
    "moved across a product": (lambda x, w: fake(x * w[0]), lambda x, w: fake(x) * w[0]),
    "a scale for each column": (lambda x, w: scaled(x), lambda x, w: scaled(x, 0)),
    "another top code": (lambda x, w: scaled(x) @ w, lambda x, w: scaled(x, top=240) @ w),
    "beside a larger term": (lambda x, w: x + fake(x) @ w / 64, lambda x, w: x + x @ w / 64),
    "inside an op": (lambda x, w: quantise(x, 3) @ fake(w), lambda x, w: quantise(x, 0) @ fake(w)),
    "int8 removed": (lambda x, w: integer(x) @ w, lambda x, w: x @ w),
    "fewer levels": (lambda x, w: integer(x), lambda x, w: integer(x, 126)),
    "a fake quantiser": (
        lambda x, w: torch.fake_quantize_per_tensor_affine(x.float(), 0.05, 0, -(2**20), 2**20),
        lambda x, w: x.float() * 1,
    ),
    "the low half of a split": (
        lambda x, w: norm(x) - norm(x).bfloat16().float(),
        lambda x, w: norm(x) - norm(x),
    ),
    "rounding by a large addend": (
        lambda x, w: (x.float() + 1.5 * 2**23) - 1.5 * 2**23,
        lambda x, w: x.float() * 1,
    ),
}

SOUND = {
    "a 16-bit round trip": (
        lambda x, w: norm(x).bfloat16().float().exp(),
        lambda x, w: norm(x).exp(),
    ),
    "16 bits before fp8": (
        lambda x, w: fake(norm(x).to(x.dtype)) @ fake(w),
        lambda x, w: fake(norm(x)).to(x.dtype) @ fake(w),
    ),
    "16 bits before int4": (
        lambda x, w: integer(F.silu(x), 7),
        lambda x, w: integer(F.silu(x.float()), 7).to(x.dtype),
    ),
    "a reciprocal scale": (lambda x, w: scaled(x) @ w, lambda x, w: scaled_by_reciprocal(x) @ w),
    "into an op": (lambda x, w: fake(x / 3), lambda x, w: quantise(x * (1 / 3), 3)),
    "a long sum": (
        lambda x, w: sum(x.abs().unbind(1)),
        lambda x, w: x.abs().sum(1),
    ),
}


def arguments(dtype):
    return randn(8, 64, dtype=dtype), randn(64, 64, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", WRONG)
def test_a_changed_quantisation_is_refuted(name, dtype):
    report = vkpass.compare(*WRONG[name], arguments(dtype), hard_inputs=False)
    assert kinds(report) in (["precision"], ["value"]) and report.verdict == "refuted"


def test_a_format_with_another_range_is_refuted():
    def through(dtype):
        return lambda x: fake(x.clamp(-200, 200), dtype)

    report = vkpass.compare(through(E4M3), through(torch.float8_e4m3fnuz), (randn(8, 64),))
    assert kinds(report) == ["precision"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SOUND)
def test_a_skipped_16_bit_rounding_passes(name, dtype):
    rewritten(*SOUND[name], arguments(dtype)).assert_ok()

"""Tiny kernels that cover Triton's ops, for comparing the interpreter with a GPU.

A kernel's first argument is its result. `differs` says why the two may disagree.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

UNDEFINED = "Triton or LLVM leaves the result undefined"
ROUNDING = "a GPU rounds otherwise, as the manual says"
QUIRK = "a quirk of the card or of its code generator, which the manual lists"

NAN, INF = float("nan"), float("inf")
f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
i8, u8, i16, i32, i64 = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
CASES = {}
_generator = torch.Generator().manual_seed(0)


@dataclass
class Case:
    kernel: Any
    out: torch.Tensor
    args: tuple
    differs: str | None = None
    ulps: int = 0
    """The error allowed in each element, or with `summed`, relative to the largest."""
    summed: bool = False
    grid: tuple = (1,)

    def run(self, device):
        given = (self.out, *self.args)
        moved = [a.clone().to(device) if isinstance(a, torch.Tensor) else a for a in given]
        self.kernel[self.grid](*moved)
        return moved[0].cpu()


def T(values, dtype=f32):
    """16 elements: the values, repeated."""
    return torch.tensor((list(values) * 16)[:16], dtype=f64 if dtype.is_floating_point else i64).to(
        dtype
    )


def R(*shape, dtype=f32):
    return torch.randn(shape or (16,), generator=_generator).to(dtype)


def case(dtype, size, *args, fill=0, **options):
    def register(function):
        out = torch.full((size,), fill).to(dtype)
        CASES[function.__name__] = Case(triton.jit(function), out, args, **options)

    return register


@triton.jit
def get(X):
    return tl.load(X + tl.arange(0, 16))


@triton.jit
def put(Out, row, value):
    tl.store(Out + row * 16 + tl.arange(0, 16), value)


@triton.jit
def tile(X, N: tl.constexpr):
    return X + tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]


SIGNED = T([7, -7, 7, -7, 0, 1, -1, 2**31 - 1, -(2**31), 100, -100, 5, 6, -6, 13, -13], i32)
DIVISORS = T([2, 2, -2, -2, 3, 5, 5, 7, 3, 7, 7, 5, 3, 3, -4, 4], i32)
EDGES = T([0.0, -0.0, 1.0, -1.0, NAN, INF, -INF, 0.5, -0.5, 1.5, 2.5, -2.5, 1e30, -1e30, 3.7, -3.7])
WITH_NAN = T([1, 5, NAN, 3, 5, -2, 0, -2, 4, NAN, 1, 2, 3, 4, 0, 1])
TINY = T([1e-39, -1e-39, 1e-40, 3e-45, 1e-38, 2e-38, -1e-42, 1.0])
WIDE = T(
    [447, 448, 464, 465, 1e4, -1e4, 6e4, 7e4, INF, -INF, NAN, 2**-9, 2**-10, 3 * 2**-10, 17, 19]
)

# Integers


@case(i32, 48, SIGNED, DIVISORS)
def int_division_and_remainder(Out, X, Y):
    put(Out, 0, get(X) // get(Y))
    put(Out, 1, get(X) % get(Y))
    put(Out, 2, tl.cdiv(get(X) // 2, get(Y)))


@case(i64, 32, SIGNED, DIVISORS)
def unsigned_division(Out, X, Y):
    put(Out, 0, get(X).to(tl.uint32) // get(Y).to(tl.uint32))
    put(Out, 1, get(X).to(tl.uint32) % get(Y).to(tl.uint32))


@case(i32, 32, SIGNED, T([0], i32), differs=UNDEFINED)
def int_division_by_zero(Out, X, Y):
    put(Out, 0, get(X) // get(Y))
    put(Out, 1, get(X) % get(Y))


@case(i64, 64, SIGNED)
def int32_wraps(Out, X):
    put(Out, 0, get(X) * 1000003)
    put(Out, 1, get(X) + 2147483647)
    put(Out, 2, -get(X))
    put(Out, 3, get(X).to(tl.int64) * 1000003)


@case(i64, 80, T([127, -128, 100, -3], i8), T([200, 255, 1, 7], u8))
def narrow_int_promotion(Out, X, Y):
    put(Out, 0, get(X) + get(X))
    put(Out, 1, get(X) + get(Y))
    put(Out, 2, get(Y) * 2)
    put(Out, 3, get(X) < get(Y))
    put(Out, 4, get(Y) - get(Y).to(tl.int16) * 200)


@case(i64, 32, T([200, 255, 1, 7], u8))
def invert_unsigned(Out, Y):
    put(Out, 0, ~get(Y))
    put(Out, 1, ~get(Y).to(tl.uint32))


@case(i64, 80, SIGNED, T([0, 1, 5, 31], i32))
def shifts(Out, X, S):
    put(Out, 0, get(X) >> get(S))
    put(Out, 1, get(X).to(tl.uint32) >> get(S))
    put(Out, 2, get(X) << get(S))
    put(Out, 3, get(X) >> get(S).to(tl.uint32))
    put(Out, 4, (get(X).to(tl.uint8) >> 4) & 0xF)


@case(i32, 32, SIGNED, T([32, 33, 64, 100], i32), differs=UNDEFINED)
def shifts_past_the_width(Out, X, S):
    put(Out, 0, get(X) >> get(S))
    put(Out, 1, get(X) << get(S))


@case(i32, 96, T([1, 1, 0, 0], torch.bool), T([1, 0, 1, 0], torch.bool))
def bool_arithmetic(Out, X, Y):
    put(Out, 0, get(X) + get(Y))
    put(Out, 1, get(X) * get(Y))
    put(Out, 2, get(X) > get(Y))
    put(Out, 3, ~get(X))
    put(Out, 4, tl.maximum(get(X), get(Y)))
    put(Out, 5, tl.sum(get(X), 0))


@case(i64, 32, SIGNED, DIVISORS)
def multiply_high(Out, X, Y):
    put(Out, 0, tl.umulhi(get(X), get(Y)))
    put(Out, 1, tl.umulhi(get(X).to(tl.uint64), get(Y).to(tl.uint64)))


@case(i32, 32, -7, 2)
def constant_and_runtime_division(Out, a, b):
    A: tl.constexpr = -7
    put(Out, 0, A // 2 * 100 + A % 2)
    put(Out, 1, a // b * 100 + a % b)


# Scalar arguments and constants


@case(i64, 64, 2**31 - 1, 2**31, 1, True)
def int_arguments(Out, small, large, one, flag):
    put(Out, 0, small + small)
    put(Out, 1, large + large)
    put(Out, 2, (one - 8) // 2)  # 1 is specialised to a constant, which rounds down
    put(Out, 3, flag + flag)


@case(f64, 48, 0.1, 0.1, T([1, 3, 7], f64))
def float_arguments(Out, plain, wide: tl.float64, X):
    put(Out, 0, get(X) * plain)
    put(Out, 1, get(X) * wide)
    put(Out, 2, get(X) * 0.1)


@case(f32, 48, R(dtype=bf16), R(dtype=f16), 0.1)
def scalars_and_half_precision(Out, X, H, scale):
    put(Out, 0, get(X) * scale)
    put(Out, 1, get(X) * 0.1)
    put(Out, 2, get(H) * 0.1)


@case(f32, 64, T([0, 1, 2, 1e-8], bf16))
def small_bf16_constants(Out, X):
    put(Out, 0, get(X) + 1e-8)
    put(Out, 1, get(X) * 1e-7)
    put(Out, 2, get(X) * 1.5e-6)
    put(Out, 3, tl.full((16,), 1e-10, tl.bfloat16))


@case(f32, 32, R(dtype=bf16), R(dtype=f16))
def mixed_half_precision(Out, X, H):
    put(Out, 0, get(X) + get(H))
    put(Out, 1, get(X) * get(X))


# Casts


@case(e4m3, 16, WIDE)
def cast_to_e4m3(Out, X):
    put(Out, 0, get(X).to(tl.float8e4nv))


@case(e5m2, 16, WIDE)
def cast_to_e5m2(Out, X):
    put(Out, 0, get(X).to(tl.float8e5))


@case(f32, 64, WIDE.to(bf16), WIDE.to(f16))
def cast_half_to_fp8(Out, X, H):
    put(Out, 0, get(X).to(tl.float8e4nv).to(tl.float32))
    put(Out, 1, get(H).to(tl.float8e4nv).to(tl.float32))
    put(Out, 2, get(X).to(tl.float8e5).to(tl.float32))
    put(Out, 3, get(H).to(tl.float8e5).to(tl.float32))


@case(e5m2, 16, WIDE)
def cast_to_e5m2_toward_zero(Out, X):
    put(Out, 0, get(X).to(tl.float8e5, fp_downcast_rounding="rtz"))


@case(f32, 512, torch.arange(256).to(u8).view(e4m3), torch.arange(256).to(u8).view(e5m2))
def cast_every_fp8(Out, A, B):
    i = tl.arange(0, 256)
    tl.store(Out + i, tl.load(A + i).to(tl.float32))
    tl.store(Out + 256 + i, tl.load(B + i).to(tl.float32))


@case(f32, 32, torch.arange(108, 124).to(u8).view(e5m2), torch.arange(112, 128).to(u8).view(e4m3))
def cast_fp8_to_bf16(Out, A, B):
    put(Out, 0, get(A).to(tl.bfloat16))
    put(Out, 1, get(B).to(tl.bfloat16))


@case(f32, 16, T([INF, -INF, NAN], e5m2), differs=QUIRK)
def cast_e5m2_specials_to_bf16(Out, A):
    put(Out, 0, get(A).to(tl.bfloat16))


@case(f32, 64, T([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65520, 3.4e38, 1e-40, NAN, -1.00999]))
def cast_to_half_precision(Out, X):
    put(Out, 0, get(X).to(tl.bfloat16))
    put(Out, 1, get(X).to(tl.float16))
    put(Out, 2, get(X).to(tl.bfloat16, fp_downcast_rounding="rtz"))
    put(Out, 3, get(X).to(tl.float16, fp_downcast_rounding="rtz"))


@case(bf16, 32, T([1 + 2**-8 + 2**-40, 3.3], f64), T([2**24 + 2**16 + 1, 257, -259], i32), ulps=1)
def cast_wide_to_bf16(Out, X, J):
    put(Out, 0, get(X).to(tl.bfloat16))
    put(Out, 1, get(J).to(tl.bfloat16))


@case(i32, 32, T([0.5, -0.5, 1.9, -1.9, 100.7, -127.9, 2.5, 0]), EDGES)
def cast_float_to_int(Out, X, E):
    put(Out, 0, get(X).to(tl.int8))
    put(Out, 1, get(E).to(tl.int1))


@case(i32, 16, EDGES, differs=UNDEFINED)
def cast_edges_to_int32(Out, X):
    put(Out, 0, get(X).to(tl.int32))


@case(i64, 32, EDGES, EDGES.to(f64), differs=UNDEFINED)
def cast_nan_to_int64_or_from_fp64(Out, X, D):
    put(Out, 0, get(X).to(tl.int64))
    put(Out, 1, get(D).to(tl.int32))


@case(i8, 16, T([127.5, 128, 200, -129, 300, 4e4, -4e4, 1e10]), differs=UNDEFINED)
def cast_overflow_to_int8(Out, X):
    put(Out, 0, get(X).to(tl.int8))


@case(u8, 16, T([-1, -3, 255.5, 256, 300, 7e4, -200, 5]), differs=UNDEFINED)
def cast_overflow_to_uint8(Out, X):
    put(Out, 0, get(X).to(tl.uint8))


@case(i32, 48, EDGES, R(dtype=bf16))
def bitcasts(Out, X, B):
    put(Out, 0, get(X).to(tl.int32, bitcast=True))
    put(Out, 1, get(B).to(tl.int16, bitcast=True))
    put(Out, 2, (get(X).to(tl.uint32, bitcast=True) >> 23) & 0xFF)


# NaN, zeros and subnormals


@case(f32, 64, WITH_NAN, WITH_NAN.flip(0))
def minimum_and_maximum_of_nan(Out, X, Y):
    put(Out, 0, tl.maximum(get(X), get(Y)))
    put(Out, 1, tl.minimum(get(X), get(Y)))
    put(Out, 2, tl.maximum(get(X), get(Y), propagate_nan=tl.PropagateNan.ALL))
    put(Out, 3, tl.clamp(get(X), 0.0, 3.0, propagate_nan=tl.PropagateNan.ALL))


@case(f32, 48, T([0.0, -0.0]), T([-0.0, 0.0]))
def signs_of_zero(Out, X, Y):
    put(Out, 0, tl.maximum(get(X), get(Y)))
    put(Out, 1, tl.minimum(get(X), get(Y)))
    put(Out, 2, -get(X))


@case(f32, 32, WITH_NAN, differs=UNDEFINED)
def clamp_of_nan(Out, X):
    put(Out, 0, tl.clamp(get(X), -448.0, 448.0))  # one instruction on an H100
    put(Out, 1, tl.clamp(get(X), 1.0, 3.0))


@case(i32, 48, WITH_NAN, WITH_NAN.flip(0))
def comparisons_of_nan(Out, X, Y):
    put(Out, 0, get(X) != get(Y))
    put(Out, 1, get(X) >= get(Y))
    put(Out, 2, get(X) == get(X))


@case(f32, 48, WITH_NAN, T([NAN]))
def reduce_max_of_nan(Out, X, N):
    put(Out, 0, tl.max(get(X), 0))
    put(Out, 1, tl.min(get(X), 0))
    put(Out, 2, tl.max(get(N), 0))


@case(i32, 32, WITH_NAN, differs=UNDEFINED)
def argmax_of_nan(Out, X):
    put(Out, 0, tl.argmax(get(X), 0))
    put(Out, 1, tl.argmin(get(X), 0))


@case(i32, 48, T([1, 5, 0, 5, 0, 2]), T([-INF]))
def argmax_of_ties(Out, X, N):
    put(Out, 0, tl.argmax(get(X), 0))
    put(Out, 1, tl.argmin(get(X), 0))
    put(Out, 2, tl.argmax(get(N), 0))


@case(f32, 48, TINY, ulps=4)
def subnormal_arithmetic(Out, X):
    put(Out, 0, get(X) * 2.0)
    put(Out, 1, get(X) / get(X))
    put(Out, 2, tl.exp(get(X) - 95.0) > 0)


@case(f32, 64, TINY.abs(), ulps=8)
def subnormal_functions(Out, X):
    put(Out, 0, tl.rsqrt(get(X)))
    put(Out, 1, tl.sqrt(get(X)))
    put(Out, 2, tl.log(get(X)))
    put(Out, 3, tl.ceil(get(X)))


# Functions


@case(f32, 128, R().abs() + 0.1, ulps=16)
def math_functions(Out, X):
    x = get(X)
    put(Out, 0, tl.exp(x))
    put(Out, 1, tl.log(x + 1))
    put(Out, 2, tl.sin(x))
    put(Out, 3, tl.rsqrt(x))
    put(Out, 4, tl.erf(x))
    put(Out, 5, tl.sigmoid(x))
    put(Out, 6, tl.exp2(x))
    put(Out, 7, 1 / x)


@case(f32, 32, R().abs(), R())
def correctly_rounded_functions(Out, X, Y):
    put(Out, 0, tl.sqrt_rn(get(X)))
    put(Out, 1, tl.div_rn(get(X), get(Y)))


@case(
    f32,
    16,
    T([5.5, -5.5, 1e10, 123456.7, 1.0, 6.0, 1e30, 0.9]),
    T([2, 2, 3, 0.1, INF, -4, 7, 0.3]),
    ulps=4,
)
def float_remainder(Out, X, Y):
    put(Out, 0, get(X) % get(Y))


@case(f32, 16, T([1 + 2**-12]), T([1 + 2**-11]), differs=ROUNDING)
def multiply_add_is_fused(Out, X, Y):
    put(Out, 0, get(X) * get(X) - get(Y))


@case(f64, 32, T([1 + 2**-30], f64), T([1 + 2**-12]))
def explicit_fma(Out, D, X):
    put(Out, 0, tl.fma(get(D), get(D), -(get(D) + get(D) - 1)))
    put(Out, 1, tl.fma(get(X), get(X), -(get(X) + get(X) - 1)))


@case(f32, 96, EDGES)
def libdevice_rounding(Out, X):
    x = get(X)
    put(Out, 0, libdevice.round(x))
    put(Out, 1, libdevice.rint(x))
    put(Out, 2, libdevice.trunc(x))
    put(Out, 3, libdevice.isnan(x).to(tl.int32) + 2 * libdevice.isinf(x).to(tl.int32))
    put(Out, 4, libdevice.signbit(tl.where(x == x, x, 0.0)) != 0)
    put(Out, 5, libdevice.saturatef(x) + 1)


@case(f32, 96, EDGES, ulps=16)
def libdevice_functions(Out, X):
    x = get(X)
    put(Out, 0, libdevice.tanh(x))
    put(Out, 1, libdevice.pow(x, 3.0))
    put(Out, 2, libdevice.log1p(x))
    put(Out, 3, libdevice.expm1(x))
    put(Out, 4, libdevice.fmod(x, 0.75))
    put(Out, 5, libdevice.atan2(x, -1.0))


@case(f32, 32, T([-2, 2, -0.5, 3]), T([1e38, 2, 3e38, 4]), ulps=64)
def libdevice_fast_functions(Out, X, Y):
    put(Out, 0, libdevice.fast_powf(get(X), 2.0))
    put(Out, 1, libdevice.fast_dividef(get(Y), get(Y)))


# Dot products


@case(f32, 1024, R(32, 32), R(32, 32), differs=ROUNDING, ulps=32, summed=True)
def dot_float32_default(Out, A, B):
    tl.store(tile(Out, 32), tl.dot(tl.load(tile(A, 32)), tl.load(tile(B, 32))))


@case(f32, 1024, R(32, 32), R(32, 32), ulps=32, summed=True)
def dot_float32_ieee(Out, A, B):
    tl.store(
        tile(Out, 32), tl.dot(tl.load(tile(A, 32)), tl.load(tile(B, 32)), input_precision="ieee")
    )


@case(f32, 1024, R(32, 32, dtype=bf16), R(32, 32, dtype=bf16), ulps=32, summed=True)
def dot_bf16(Out, A, B):
    tl.store(tile(Out, 32), tl.dot(tl.load(tile(A, 32)), tl.trans(tl.load(tile(B, 32)))))


@case(f32, 4096, R(64, 64, dtype=e4m3), R(64, 64, dtype=e4m3), ulps=4096, summed=True)
def dot_fp8(Out, A, B):
    tl.store(tile(Out, 64), tl.dot(tl.load(tile(A, 64)), tl.load(tile(B, 64))))


@case(i32, 1024, *torch.randint(-128, 128, (2, 32, 32), dtype=i8, generator=_generator))
def dot_int8(Out, A, B):
    tl.store(tile(Out, 32), tl.dot(tl.load(tile(A, 32)), tl.load(tile(B, 32))))


# Reductions, scans and shapes


@case(f32, 48, T([100, 120, 127], i8), T([3e4, 2e4], f16), T([1, 2, 4], bf16))
def sums_of_narrow_types(Out, J, H, B):
    put(Out, 0, tl.sum(get(J), 0))
    put(Out, 1, tl.sum(get(H), 0))
    put(Out, 2, tl.sum(get(B), 0))


@case(f32, 32, R(16, 16), ulps=16, summed=True)
def sums_along_each_axis(Out, X):
    put(Out, 0, tl.sum(tl.load(tile(X, 16)), 0))
    put(Out, 1, tl.sum(tl.load(tile(X, 16)), 1))


@case(i64, 80, SIGNED, T([100, 120, 127], i8))
def integer_scans(Out, X, J):
    put(Out, 0, tl.cumsum(get(X), 0))
    put(Out, 1, tl.cumsum(get(X), 0, reverse=True))
    put(Out, 2, tl.cumsum(get(J), 0))
    put(Out, 3, tl.xor_sum(get(X), 0))
    put(Out, 4, tl.max(get(X).to(tl.uint32), 0))


@triton.jit
def compose(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@case(i32, 32, DIVISORS, SIGNED)
def scan_that_does_not_commute(Out, A, B):
    put(Out, 0, tl.associative_scan((get(A), get(B)), 0, compose)[1])
    put(Out, 1, tl.associative_scan((get(A), get(B)), 0, compose, reverse=True)[1])


@case(f32, 64, R(), torch.randperm(16, generator=_generator).to(i32))
def sort_flip_gather(Out, X, J):
    put(Out, 0, tl.sort(get(X)))
    put(Out, 1, tl.sort(get(X), descending=True))
    put(Out, 2, tl.flip(get(X), 0))
    put(Out, 3, tl.gather(get(X), get(J), 0))


@case(f32, 48, R())
def join_split_permute(Out, X):
    a, b = tl.split(tl.reshape(get(X), (8, 2)))
    put(Out, 0, tl.interleave(b, a))
    put(Out, 1, tl.reshape(tl.permute(tl.reshape(get(X), (2, 4, 2)), (2, 0, 1)), (16,)))
    put(Out, 2, tl.reshape(tl.trans(tl.join(a, b)), (16,)))


@case(i32, 32, torch.randint(-4, 40, (128,), dtype=i32, generator=_generator))
def histogram_with_strays_masked(Out, X):
    x = tl.load(X + tl.arange(0, 128))
    tl.store(Out + tl.arange(0, 32), tl.histogram(x, 32, (x >= 0) & (x < 32)))


@case(i32, 32, torch.arange(-64, 64, dtype=i32), differs=UNDEFINED)
def histogram_with_strays(Out, X):
    tl.store(Out + tl.arange(0, 32), tl.histogram(tl.load(X + tl.arange(0, 128)), 32))


# Memory


@case(f32, 64, R(), R(dtype=e4m3), T([5], i8))
def masked_loads_with_other(Out, X, F, J):
    i = tl.arange(0, 16)
    put(Out, 0, tl.load(X + i, mask=i < 5, other=float("-inf")))
    put(Out, 1, tl.load(F + i, mask=i < 5, other=0.0).to(tl.float32))
    put(Out, 2, tl.load(J + i, mask=i < 5, other=-1.5))
    put(Out, 3, tl.load(X + 15 + (-i).to(tl.int8)))


@case(f32, 16, R(), differs=UNDEFINED)
def masked_load_without_other(Out, X):
    i = tl.arange(0, 16)
    put(Out, 0, tl.load(X + i, mask=i < 5))


@case(u8, 16, T([0, 1, 2, 256, 0.5, -1]))
def store_to_bool(Out, X):
    tl.store(Out.to(tl.pointer_type(tl.int1)) + tl.arange(0, 16), get(X).to(tl.int32))


@case(f32, 1024, R(1024), (torch.arange(1024) // 4 * 4).to(i32), differs=UNDEFINED)
def false_hint_of_contiguity(Out, X, J):
    i = tl.arange(0, 1024)
    tl.store(Out + i, tl.load(X + tl.max_contiguous(tl.multiple_of(tl.load(J + i), 4), 4)))


@case(i32, 16, DIVISORS, grid=(3,))
def integer_atomics(Out, X):
    i = tl.arange(0, 16)
    tl.atomic_add(Out + i % 4, get(X), mask=i != 3)
    tl.atomic_max(Out + 4 + i % 4, get(X))
    tl.atomic_min(Out + 8 + i % 4, get(X))
    tl.atomic_xor(Out + 12 + i % 2, get(X))
    tl.atomic_add(Out + 14, 1)
    tl.atomic_cas(Out + 15, 0, 9)


@case(f32, 48, EDGES, fill=-1.0)
def float_atomics(Out, X):
    i = tl.arange(0, 16)
    tl.atomic_max(Out + i, get(X))
    tl.atomic_min(Out + 16 + i, get(X))
    tl.atomic_add(Out + 32 + i, get(X))


@case(bf16, 16, T([1], bf16), grid=(8,), fill=252.0)
def bf16_atomic_add_stalls(Out, X):
    tl.atomic_add(Out + tl.arange(0, 16), get(X))


@case(f32, 256, R(10, 12))
def block_pointer_padding(Out, X):
    block = tl.make_block_ptr(X, (10, 12), (12, 1), (-2, 4), (16, 16), (1, 0))
    tl.store(tile(Out, 16), tl.load(block, boundary_check=(0, 1), padding_option="zero"))


@case(f32, 256, R(10, 12))
def descriptor_load_pads(Out, X):
    descriptor = tl.make_tensor_descriptor(X, [10, 12], [12, 1], [16, 16])
    tl.store(tile(Out, 16), descriptor.load([2, 4]))


@case(f32, 256, R(16, 16), fill=7.0)
def descriptor_store_clips(Out, X):
    tl.make_tensor_descriptor(Out, [10, 12], [16, 1], [16, 16]).store([0, 0], tl.load(tile(X, 16)))


@case(f32, 256, R(16, 16), fill=7.0, differs=QUIRK)
def descriptor_store_clips_ragged_rows(Out, X):
    tl.make_tensor_descriptor(Out, [10, 10], [16, 1], [16, 16]).store([0, 0], tl.load(tile(X, 16)))


# Random numbers


@case(i64, 48, 1234, 2**40 + 5)
def random_integers(Out, seed, wide):
    i = tl.arange(0, 16)
    put(Out, 0, tl.randint(seed, i))
    put(Out, 1, tl.randint(wide, i))
    put(Out, 2, tl.randint(-seed, i.to(tl.int64) + wide))


@case(f32, 16, 1234)
def random_uniform(Out, seed):
    put(Out, 0, tl.rand(seed, tl.arange(0, 16)))


@case(f32, 16, 1234, ulps=32, summed=True)
def random_normal(Out, seed):
    put(Out, 0, tl.randn(seed, tl.arange(0, 16)))


# Control flow


@case(i32, 48, 5, 0)
def loops(Out, n, none):
    total = 0
    for i in range(n, -1, -2):
        total = total * 10 + i
    put(Out, 0, total)
    for _ in range(none):
        total += 1
    put(Out, 1, total)
    while total > 7:
        total //= 3
    put(Out, 2, total)


@triton.jit
def sign_of(n):
    if n < 0:
        return -7
    return 7


@case(i32, 32, -3, 4)
def branches_and_returns(Out, a, b):
    put(Out, 0, sign_of(a) // 2)
    put(Out, 1, (-7 if a < 0 and b > 0 else 9) // 2)
    if b > 0:
        return
    put(Out, 1, 99)


@case(i32, 24, grid=(2, 3, 4))
def program_ids(Out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tl.store(Out + (z * tl.num_programs(1) + y) * tl.num_programs(0) + x, x * 100 + y * 10 + z)

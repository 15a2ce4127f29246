"""Per-row mixing statistics: a one-pass fused kernel against a split-K kernel and a reduction.

Each bf16 row is projected onto 24 fp32 weight rows and RMS-scaled. With three scales and a bias,
the 24 values become 4 pre gates, 4 post gates and a 4x4 matrix that Sinkhorn iterations normalise.

The two implementations agree bit for bit because no sum leaves its order to the compiler:
- Both add the same slices of K in the same order, through the same helpers.
- Long sums, the sum of squares too, are IEEE `tl.dot`s, which walk K in order. The order of a
  `tl.sum` follows the layout, and the compiler picks that for each kernel.
- Short sums are made of pairs, and a + b is b + a.
- Multiplications and additions are not contracted into FMAs.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

import vkpass

FULL_WIDTH = 20480
SMALL_WIDTH = 256
ROW_TILE = 32
K_TILE = 32
LAUNCH = {"ROW_TILE": ROW_TILE, "num_warps": 4, "enable_fp_fusion": False}

EPS = tl.constexpr(1e-6)
SINKHORN_ITERATIONS = tl.constexpr(20)

Statistics = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@triton.jit
def slice_sums(
    X, W, row, live, stride, start, K: tl.constexpr, SLICE: tl.constexpr, K_TILE: tl.constexpr
):
    """The sums over one slice of K, 16 columns each: 8 gates, the matrix, and the squares."""
    column = tl.arange(0, 16)[None, :]
    gates = tl.zeros((row.shape[0], 16), tl.float32)
    matrix = tl.zeros((row.shape[0], 16), tl.float32)
    squares = tl.zeros((row.shape[0], 16), tl.float32)
    ones = tl.full((K_TILE, 16), 1.0, tl.float32)
    for offset in range(0, SLICE, K_TILE):
        k = start + offset + tl.arange(0, K_TILE)
        x = tl.load(X + row * stride + k[None, :], mask=live, other=0.0).to(tl.float32)
        weights = W + column * K + k[:, None]
        gates = tl.dot(x, tl.load(weights), gates, input_precision="ieee")
        matrix = tl.dot(x, tl.load(weights + 8 * K), matrix, input_precision="ieee")
        squares = tl.dot(x * x, ones, squares, input_precision="ieee")
    return gates, matrix, squares


@triton.jit
def row_sums(matrix):
    pairs = tl.reshape(matrix, (matrix.shape[0], 4, 2, 2))
    return tl.sum(tl.sum(pairs, 3), 2)[:, :, None]


@triton.jit
def column_sums(matrix):
    pairs = tl.reshape(matrix, (matrix.shape[0], 2, 2, 4))
    return tl.sum(tl.sum(pairs, 2), 1)[:, None, :]


@triton.jit
def store_statistics(
    gates, matrix, squares, Scales, Bias, Pre, Post, Mix, row, live, K: tl.constexpr
):
    column = tl.arange(0, 16)[None, :]
    inverse_rms = tl.rsqrt(squares / K + EPS)

    scale = tl.where(column < 4, tl.load(Scales), tl.load(Scales + 1))
    gates = tl.sigmoid(gates * inverse_rms * scale + tl.load(Bias + column))
    tl.store(Pre + row * 4 + column, gates + EPS, mask=live & (column < 4))
    tl.store(Post + row * 4 + column - 4, gates * 2, mask=live & (column >= 4) & (column < 8))

    logits = matrix * inverse_rms * tl.load(Scales + 2) + tl.load(Bias + 8 + column)
    logits = tl.reshape(logits, (row.shape[0], 4, 4))
    mix = tl.exp(logits - tl.max(logits, 2)[:, :, None])
    for _ in range(SINKHORN_ITERATIONS):
        mix = mix / (row_sums(mix) + EPS)
        mix = mix / (column_sums(mix) + EPS)
    tl.store(Mix + row * 16 + column, tl.reshape(mix, (row.shape[0], 16)), mask=live)


@triton.jit(do_not_specialize=["rows"])
def fused_kernel(
    X, W, Scales, Bias, Pre, Post, Mix, rows, stride,
    K: tl.constexpr, SLICE: tl.constexpr, ROW_TILE: tl.constexpr, K_TILE: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE))[:, None]
    gates = tl.zeros((ROW_TILE, 16), tl.float32)
    matrix = tl.zeros((ROW_TILE, 16), tl.float32)
    squares = tl.zeros((ROW_TILE, 16), tl.float32)
    for start in range(0, K, SLICE):
        sums = slice_sums(X, W, row, row < rows, stride, start, K, SLICE, K_TILE)
        gates += sums[0]
        matrix += sums[1]
        squares += sums[2]
    store_statistics(gates, matrix, squares, Scales, Bias, Pre, Post, Mix, row, row < rows, K)


@triton.jit(do_not_specialize=["rows"])
def split_kernel(
    X, W, Partial, rows, stride,
    K: tl.constexpr, SLICE: tl.constexpr, ROW_TILE: tl.constexpr, K_TILE: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE))[:, None]
    split = tl.program_id(1)
    sums = slice_sums(X, W, row, row < rows, stride, split * SLICE, K, SLICE, K_TILE)
    place = Partial + (row * (K // SLICE) + split) * 48 + tl.arange(0, 16)[None, :]
    tl.store(place, sums[0], mask=row < rows)
    tl.store(place + 16, sums[1], mask=row < rows)
    tl.store(place + 32, sums[2], mask=row < rows)


@triton.jit(do_not_specialize=["rows"])
def reduce_kernel(
    Partial, Scales, Bias, Pre, Post, Mix, rows,
    K: tl.constexpr, SLICE: tl.constexpr, ROW_TILE: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE))[:, None]
    gates = tl.zeros((ROW_TILE, 16), tl.float32)
    matrix = tl.zeros((ROW_TILE, 16), tl.float32)
    squares = tl.zeros((ROW_TILE, 16), tl.float32)
    for split in range(K // SLICE):
        place = Partial + (row * (K // SLICE) + split) * 48 + tl.arange(0, 16)[None, :]
        gates += tl.load(place, mask=row < rows, other=0.0)
        matrix += tl.load(place + 16, mask=row < rows, other=0.0)
        squares += tl.load(place + 32, mask=row < rows, other=0.0)
    store_statistics(gates, matrix, squares, Scales, Bias, Pre, Post, Mix, row, row < rows, K)


def slice_width(width: int) -> int:
    """At least two tiles wide. With one, the compiler would fold the total into the dot."""
    size = 1280 if width % 1280 == 0 else 2 * K_TILE
    if width <= 0 or width % size:
        raise vkpass.UsageError(f"the width should be a multiple of {size}, not {width}")
    return size


def empty_statistics(x: torch.Tensor) -> Statistics:
    empty = partial(x.new_empty, dtype=torch.float32)
    return empty(len(x), 4), empty(len(x), 4), empty(len(x), 4, 4)


def fused(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor
) -> Statistics:
    rows, width = x.shape
    outputs = empty_statistics(x)
    fused_kernel[(triton.cdiv(rows, ROW_TILE),)](
        x, weight, scales, bias, *outputs, rows, x.stride(0),
        K=width, SLICE=slice_width(width), K_TILE=K_TILE, **LAUNCH,
    )  # fmt: skip
    return outputs


def split_k(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor
) -> Statistics:
    rows, width = x.shape
    sizes = {"K": width, "SLICE": slice_width(width), **LAUNCH}
    tiles, splits = triton.cdiv(rows, ROW_TILE), width // slice_width(width)
    sums = x.new_empty(rows, splits, 48, dtype=torch.float32)
    outputs = empty_statistics(x)
    split_kernel[(tiles, splits)](x, weight, sums, rows, x.stride(0), K_TILE=K_TILE, **sizes)
    reduce_kernel[(tiles,)](sums, scales, bias, *outputs, rows, **sizes)
    return outputs


def inputs(
    rows: int,
    *,
    width: int = SMALL_WIDTH,
    device: str = "cpu",
    checkpoint: str | None = None,
    prefix: str = "",
) -> tuple[torch.Tensor, ...]:
    """Rows of a wider buffer, with outlier channels, a zero row and negative zeros."""
    if checkpoint is None:
        weight = torch.randn(24, width, device=device) / width**0.5
        scales, bias = torch.rand(3, device=device) + 0.5, torch.randn(24, device=device)
    else:
        weight, scales, bias = stored_weights(checkpoint, prefix, device)
    x = torch.randn(rows, weight.shape[1], device=device, dtype=torch.bfloat16)
    x[:, 5::97] *= 300
    x[:, 3::61] = -0.0
    x[1:2] = 0.0
    x[2:3] = -0.0
    return vkpass.strided_rows(x), weight, scales, bias


def stored_weights(checkpoint: str, prefix: str, device: str) -> Statistics:
    names = [f"{prefix}{name}" for name in ("weight", "scales", "bias")]
    weight, scales, bias = vkpass.checkpoint_weights(checkpoint, names, device=device).values()
    shapes = [tuple(tensor.shape) for tensor in (weight, scales, bias)]
    if [shapes[0][:-1], *shapes[1:]] != [(24,), (3,), (24,)]:
        raise vkpass.UsageError(f"{names} should have shapes (24, K), (3,), (24,), not {shapes}")
    return weight.float(), scales.float(), bias.float()


def build(
    *,
    device: str = "cpu",
    width: int | None = None,
    rows: list[int] | None = None,
    checkpoint: str | None = None,
    prefix: str = "",
) -> dict[str, Any]:
    """A fused mixing-statistics kernel against split-K: full size on a GPU, small on a CPU."""
    small = torch.device(device).type == "cpu"
    width = width or (SMALL_WIDTH if small else FULL_WIDTH)
    rows = rows or (vkpass.boundary_sizes(32, dense=0) if small else vkpass.boundary_sizes())
    return {
        "reference": split_k,
        "candidate": fused,
        "args": partial(inputs, width=width, device=device, checkpoint=checkpoint, prefix=prefix),
        "sweep": {"rows": rows},
        "exact": True,
    }

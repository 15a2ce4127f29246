"""The ops of `torch_kernels`, as Triton kernels.

A program works on a tile of whole rows. Each tensor comes with all its strides, and launchers
check shapes, so no layout makes a kernel leave its arguments. A fused op is its unfused kernel
with one more flag. No kernel uses `tl.maximum` or `tl.clamp`, which drop NaN on a GPU.
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vkpass.models import torch_kernels

_FP8_MAX = tl.constexpr(torch_kernels.FP8_MAX)
_TILE_ELEMENTS = 2048
_MAX_TILE_ROWS = 16


@triton.jit
def _tile(tokens, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    return rows, columns, (rows < tokens) & (columns < width)


@triton.jit
def _load(pointers, mask):
    """Load as float32, or as float64 from a float64 tensor."""
    x = tl.load(pointers, mask=mask, other=0.0)
    if pointers.dtype.element_ty != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def _quantised(x, scale):
    y = x / _load(scale + tl.arange(0, 1), tl.arange(0, 1) < 1)[None, :]
    return tl.where(y > _FP8_MAX, _FP8_MAX, tl.where(y < -_FP8_MAX, -_FP8_MAX, y))


@triton.jit
def _silu(x):
    return x / (1.0 + tl.exp(-x))


@triton.jit
def _quant_kernel(
    result, result_row, result_step, input, input_row, input_step, scale, tokens, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _tile(tokens, width, ROWS, BLOCK)
    x = _load(input + rows * input_row + columns * input_step, mask)
    tl.store(result + rows * result_row + columns * result_step, _quantised(x, scale), mask=mask)


@triton.jit
def _silu_and_mul_kernel(
    result, result_row, result_step, input, input_row, input_step, scale, tokens, width,
    QUANTISE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _tile(tokens, width, ROWS, BLOCK)
    gates = input + rows * input_row + columns * input_step
    y = _silu(_load(gates, mask)) * _load(gates + width * input_step, mask)
    if QUANTISE:
        y = _quantised(y.to(input.dtype.element_ty).to(y.dtype), scale)
    tl.store(result + rows * result_row + columns * result_step, y, mask=mask)


@triton.jit
def _rms_norm_kernel(
    result, result_row, result_step, input, input_row, input_step,
    residual, residual_row, residual_step, weight, weight_step, scale, eps, tokens, width,
    ADD: tl.constexpr, QUANTISE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _tile(tokens, width, ROWS, BLOCK)
    x = _load(input + rows * input_row + columns * input_step, mask)
    if ADD:
        sums = residual + rows * residual_row + columns * residual_step
        total = (x + _load(sums, mask)).to(residual.dtype.element_ty)
        tl.store(sums, total, mask=mask)
        x = total.to(x.dtype)
    # The compiler may order this sum differently under each flag. Float64 hides the order.
    squares = tl.sum((x * x).to(tl.float64), axis=1).to(x.dtype)[:, None]
    y = x / tl.sqrt(squares / width + eps) * _load(weight + columns * weight_step, columns < width)
    if QUANTISE:
        y = _quantised(y.to(input.dtype.element_ty).to(y.dtype), scale)
    tl.store(result + rows * result_row + columns * result_step, y, mask=mask)


@triton.jit
def _add_and_amax_kernel(
    largest, residual, residual_row, residual_step, input, input_row, input_step, tokens, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _tile(tokens, width, ROWS, BLOCK)
    sums = residual + rows * residual_row + columns * residual_step
    x = _load(input + rows * input_row + columns * input_step, mask) + _load(sums, mask)
    tl.store(sums, x, mask=mask)
    is_nan = x != x
    peak = tl.max(tl.where(is_nan, 0.0, tl.abs(x)), axis=1) + tl.sum(
        tl.where(is_nan, x, 0.0), axis=1
    )
    tl.store(largest + rows, peak[:, None], mask=rows < tokens)


@triton.jit
def _rotary_kernel(
    x, x_row, x_step, positions, positions_step, table, table_row, table_step, context, tokens,
    pairs, HALF: tl.constexpr, NEOX: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _tile(tokens, pairs, ROWS, BLOCK)
    position = tl.load(positions + rows * positions_step, mask=rows < tokens, other=0)
    known = mask & (position >= 0) & (position < context)
    cosines = table + position * table_row + columns % HALF * table_step
    cos, sin = _load(cosines, known), _load(cosines + HALF * table_step, known)
    if NEOX:
        firsts = x + rows * x_row + (columns + columns // HALF * HALF) * x_step
        seconds = firsts + HALF * x_step
    else:
        firsts = x + rows * x_row + 2 * columns * x_step
        seconds = firsts + x_step
    first, second = _load(firsts, mask), _load(seconds, mask)
    tl.store(firsts, first * cos - second * sin, mask=mask)
    tl.store(seconds, second * cos + first * sin, mask=mask)


@triton.jit
def _store_rows_kernel(
    cache, cache_row, cache_step, input, input_row, input_step, slots, slots_step, context,
    tokens, width, SCAN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _tile(tokens, width, ROWS, BLOCK)
    slot = tl.load(slots + rows * slots_step, mask=rows < tokens, other=0)
    wins = (slot >= 0) & (slot < context)
    for start in range(0, tokens, SCAN):
        others = start + tl.arange(0, SCAN)[None, :]
        theirs = tl.load(slots + others * slots_step, mask=others < tokens, other=-1)
        later = (theirs == slot) & (others > rows)
        wins = wins & (tl.sum(later.to(tl.int32), axis=1)[:, None] == 0)
    x = _load(input + rows * input_row + columns * input_step, mask)
    tl.store(cache + slot * cache_row + columns * cache_step, x, mask=mask & wins)


@triton.jit
def _scaled_mm_kernel(
    result, result_row, result_step, a, a_row, a_step, b, b_row, b_step, scale_a, scale_b,
    tokens, width, depth, ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    if a.dtype.element_ty == tl.float64:
        total = total.to(tl.float64)
    for start in range(0, depth, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        across, down = inner[None, :], inner[:, None]
        left = _load(a + rows * a_row + across * a_step, (rows < tokens) & (across < depth))
        right = _load(b + down * b_row + columns * b_step, (down < depth) & (columns < width))
        if a.dtype.element_ty == tl.float64:  # not every GPU has a float64 dot
            total += tl.sum(left[:, :, None] * right[None, :, :], axis=1)
        else:
            total += tl.dot(left, right, input_precision="ieee")
    total *= tl.load(scale_a).to(total.dtype) * tl.load(scale_b).to(total.dtype)
    mask = (rows < tokens) & (columns < width)
    tl.store(result + rows * result_row + columns * result_step, total, mask=mask)


@triton.jit
def gated_layer_norm_kernel(
    result, result_row, result_step, mean, mean_step, rstd, rstd_step,
    input, input_row, input_step, weight, weight_step, bias, bias_step,
    gate, gate_row, gate_step, tokens, width,
    EPS: tl.constexpr, HAS_BIAS: tl.constexpr, HAS_GATE: tl.constexpr, STORE_MEAN: tl.constexpr,
    NORM_BEFORE_GATE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _tile(tokens, width, ROWS, BLOCK)
    x = _load(input + rows * input_row + columns * input_step, mask)
    if HAS_GATE:
        factor = _silu(_load(gate + rows * gate_row + columns * gate_step, mask))
        if not NORM_BEFORE_GATE:
            x = x * factor
    centre = tl.sum(x, axis=1)[:, None] / width
    centred = tl.where(mask, x - centre, 0.0)
    scale = 1.0 / tl.sqrt(tl.sum(centred * centred, axis=1)[:, None] / width + EPS)
    y = centred * scale * _load(weight + columns * weight_step, columns < width)
    if HAS_BIAS:
        y = y + _load(bias + columns * bias_step, columns < width)
    if HAS_GATE and NORM_BEFORE_GATE:
        y = y * factor
    tl.store(result + rows * result_row + columns * result_step, y, mask=mask)
    tl.store(rstd + rows * rstd_step, scale, mask=rows < tokens)
    if STORE_MEAN:
        tl.store(mean + rows * mean_step, centre, mask=rows < tokens)


def _strided(tensor: Tensor | None, *shape: int) -> tuple[Any, ...]:
    """A tensor and its strides, as kernel arguments."""
    if tensor is None:
        return (None, *(0 for _ in shape))
    if tuple(tensor.shape) != shape:
        raise ValueError(f"expected a tensor of shape {shape}, not {tuple(tensor.shape)}")
    return (tensor, *tensor.stride())


def _scalar(scale: Tensor | None) -> Tensor | None:
    if scale is not None and scale.numel() != 1:
        raise ValueError(f"expected one scale, not a tensor of shape {tuple(scale.shape)}")
    return scale


def _tiling(tokens: int, width: int) -> tuple[Sequence[int], dict[str, int]]:
    """The grid and the tile's size."""
    block = 16
    while block < width:  # This guards on a range of a symbolic width, not on its value.
        block *= 2
    rows = max(1, min(_MAX_TILE_ROWS, _TILE_ELEMENTS // block))
    return ((tokens + rows - 1) // rows,), {"ROWS": rows, "BLOCK": block}


def static_fp8_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    shape = input.shape
    grid, tile = _tiling(*shape)
    _quant_kernel[grid](
        *_strided(result, *shape), *_strided(input, *shape), _scalar(scale), *shape, **tile
    )


def scaled_mm(result: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> None:
    (tokens, depth), width = a.shape, b.shape[-1]
    # The interpreter's cost is per operation, so it is given larger tiles than fit a GPU.
    block, step = (256, 128) if a.is_cpu else (64, 16)
    _scaled_mm_kernel[triton.cdiv(tokens, 16), triton.cdiv(width, block)](
        *_strided(result, tokens, width), *_strided(a, tokens, depth), *_strided(b, depth, width),
        _scalar(scale_a), _scalar(scale_b), tokens, width, depth, ROWS=16, BLOCK=block, DEPTH=step,
    )  # fmt: skip


def silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor | None) -> None:
    tokens, width = result.shape
    grid, tile = _tiling(tokens, width)
    _silu_and_mul_kernel[grid](
        *_strided(result, tokens, width), *_strided(input, tokens, 2 * width), _scalar(scale),
        tokens, width, QUANTISE=scale is not None, **tile,
    )  # fmt: skip


def silu_and_mul(result: Tensor, input: Tensor) -> None:
    silu_and_mul_quant(result, input, None)


def fused_add_rms_norm_quant(
    result: Tensor,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    scale: Tensor | None,
    eps: float,
) -> None:
    shape = input.shape
    grid, tile = _tiling(*shape)
    _rms_norm_kernel[grid](
        *_strided(result, *shape), *_strided(input, *shape), *_strided(residual, *shape),
        *_strided(weight, shape[1]), _scalar(scale), eps, *shape,
        ADD=residual is not None, QUANTISE=scale is not None, **tile,
    )  # fmt: skip


def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    fused_add_rms_norm_quant(input, input, residual, weight, None, eps)


def rms_norm_quant(
    result: Tensor, input: Tensor, weight: Tensor, scale: Tensor, eps: float
) -> None:
    fused_add_rms_norm_quant(result, input, None, weight, scale, eps)


def rms_norm(result: Tensor, input: Tensor, weight: Tensor, eps: float) -> None:
    fused_add_rms_norm_quant(result, input, None, weight, None, eps)


def add_and_amax(residual: Tensor, input: Tensor) -> Tensor:
    shape = residual.shape
    largest = residual.new_empty(shape[:-1])
    grid, tile = _tiling(*shape)
    _add_and_amax_kernel[grid](
        largest, *_strided(residual, *shape), *_strided(input, *shape), *shape, **tile
    )
    return largest


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, head_size: int, neox: bool
) -> None:
    tokens, context = len(positions), len(cos_sin)
    for tensor in (query, key):
        pairs = tensor.shape[-1] // head_size * (head_size // 2)
        grid, tile = _tiling(tokens, pairs)
        _rotary_kernel[grid](
            *_strided(tensor, tokens, 2 * pairs), *_strided(positions, tokens),
            *_strided(cos_sin, context, head_size), context, tokens, pairs,
            HALF=head_size // 2, NEOX=neox, **tile,
        )  # fmt: skip


def store_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    for rows, cache in ((key, key_cache), (value, value_cache)):
        tokens, (context, width) = len(slots), cache.shape
        grid, tile = _tiling(tokens, width)
        _store_rows_kernel[grid](
            *_strided(cache, context, width), *_strided(rows, tokens, width),
            *_strided(slots, tokens), context, tokens, width, SCAN=128, **tile,
        )  # fmt: skip


def gated_layer_norm(
    result: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    eps: float,
    norm_before_gate: bool,
) -> None:
    tokens, width = input.shape
    grid, tile = _tiling(tokens, width)
    gated_layer_norm_kernel[grid](
        *_strided(result, tokens, width), *_strided(mean, tokens), *_strided(rstd, tokens),
        *_strided(input, tokens, width), *_strided(weight, width), *_strided(bias, width),
        *_strided(gate, tokens, width), tokens, width,
        EPS=eps, HAS_BIAS=bias is not None, HAS_GATE=gate is not None, STORE_MEAN=mean is not None,
        NORM_BEFORE_GATE=norm_before_gate, **tile,
    )  # fmt: skip

"""The FP8 quantisers and the scaled product.

Like vLLM's native quantiser, these keep a NaN, and no dynamic scale is below `SMALLEST_SCALE`. The
CUDA kernels differ among themselves in both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vkpass.integrations.vllm.references.operands import DENSE, EVEN_ROWS, FLOAT32
from vkpass.integrations.vllm.references.table import need, not_covered, reference, store

LARGEST = 448.0
SMALLEST_SCALE = 1 / (LARGEST * 512)


def quantise(out: Tensor, x: Tensor, scale: Tensor) -> None:
    not_covered(out.dtype == torch.int8, "a quantiser to int8")
    store(out, (x.float() * scale.float().reciprocal()).clamp(-LARGEST, LARGEST))


def quantise_static(out: Tensor, x: Tensor, scale: Tensor) -> None:
    need(scale.numel() == 1, "one scale")
    quantise(out, x, scale.reshape(()))


def in_groups(x: Tensor, size: int) -> Tensor:
    need(size > 0 and x.shape[-1] % size == 0, f"rows that divide into groups of {size}")
    return x.float().reshape(x.shape[:-1].numel(), x.shape[-1] // size, size)


def scales_of(groups: Tensor, upper_bound: Tensor | None = None) -> Tensor:
    top = groups.abs().amax(-1, keepdim=True)
    if upper_bound is not None:
        top = top.minimum(upper_bound.reshape(()))
    return (top / LARGEST).clamp_min(SMALLEST_SCALE)


def quantise_rows(out: Tensor, x: Tensor, scale: Tensor, upper_bound: Tensor | None) -> None:
    rows = in_groups(x, x.shape[-1])
    found = scales_of(rows, upper_bound)
    store(scale.view(-1)[: len(found)], found)
    quantise(out, rows, found)


def store_scales(out: Tensor, scales: Tensor, column_stride: int | None) -> None:
    """A kernel writes by rows or by columns as it is told to, whatever strides `out` has."""
    rows, groups, _ = scales.shape
    need(out.numel() >= rows * groups, f"room for {rows * groups} scales")
    strides = (groups, 1) if column_stride is None else (1, column_stride)
    out.as_strided((rows, groups), strides).copy_(scales.squeeze(-1))


def spread(scale: Tensor, shape: Sequence[int], group: Sequence[int] | None = None) -> Tensor:
    """One scale for each element of a matrix, or as many as broadcast to it."""
    for dim, size in enumerate(shape):
        if 1 < scale.shape[dim] < size:
            block = group[dim] if group else size // scale.shape[dim]
            need(-(-size // block) == scale.shape[dim], f"one scale for each block of {block}")
            scale = scale.repeat_interleave(block, dim).narrow(dim, 0, size)
        need(scale.shape[dim] in (1, size), "scales that fit the matrix")
    return scale


@reference(result=EVEN_ROWS, input=EVEN_ROWS, scale=FLOAT32)
def static_scaled_fp8_quant(
    result: Tensor, input: Tensor, scale: Tensor, group_shape: Sequence[int] | None = None
) -> None:
    if scale.numel() == 1:
        return quantise_static(result, input, scale)
    x = input.reshape(-1, input.shape[-1])
    if scale.dim() == 1:
        need(group_shape is not None and len(group_shape) == 2, "a group_shape for 1D scales")
        per_row = (group_shape or ())[1] in (-1, x.shape[1])
        scale = scale[:, None] if per_row else scale[None]
    for size, count, given in zip(x.shape, scale.shape, group_shape or (), strict=False):
        need(size == count * (size if given == -1 else given), "a group_shape that fits the scales")
    return quantise(result, x, spread(scale, x.shape))


@reference(result=EVEN_ROWS, input=EVEN_ROWS, scale=FLOAT32)
def dynamic_scaled_fp8_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    quantise_rows(result, input.reshape(1, -1), scale, None)


@reference(result=EVEN_ROWS, input=EVEN_ROWS, scale=FLOAT32)
def dynamic_per_token_scaled_fp8_quant(
    result: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None
) -> None:
    quantise_rows(result, input, scale, scale_ub)


@reference(input=DENSE, output_q=DENSE)
def per_token_group_fp8_quant(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool,
    dummy_is_scale_transposed: bool = False,
    dummy_is_tma_aligned: bool = False,
) -> None:
    groups = in_groups(input, group_size)
    scales = (groups.abs().amax(-1, keepdim=True).clamp_min(eps) / fp8_max).clamp_min(
        SMALLEST_SCALE
    )
    if scale_ue8m0:
        scales = scales.log2().ceil().exp2()
    store(output_s, scales)  # this kernel does read the strides
    store(output_q, (groups * scales.reciprocal()).clamp(fp8_min, fp8_max))


@reference(a_scales=FLOAT32, b_scales=FLOAT32, bias=DENSE)
def cutlass_scaled_mm(
    out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None
) -> None:
    need(a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0], "two matrices that fit")
    (rows, _), (_, columns) = a.shape, b.shape
    need(out.shape == (rows, columns), "a result of the product's shape")
    need(a.stride(1) == out.stride(1) == b.stride(0) == 1, "a by rows and b by columns")
    need(out.stride(0) % 16 == b.stride(1) % 16 == 0, "strides that are multiples of 16")
    if a_scales.numel() in (1, rows) and b_scales.numel() in (1, columns):
        product = (a.float() @ b.float()) * a_scales.reshape(-1, 1) * b_scales.reshape(1, -1)
    else:
        need(a_scales.dim() == b_scales.dim() == 2, "2D scales for blocks")
        left = a.float() * spread(a_scales, a.shape, (1, 128))
        product = left @ (b.float() * spread(b_scales, b.shape, (128, 128)))
    need(bias is None or bias.shape == (columns,), "one bias for each column")
    out.copy_(product if bias is None else product + bias)

"""The examples of `check_memory` and `check_triton`. Each function returns `(fn, args)`."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vkpass.models import gated_layer_norm
from vkpass.models.layers import Device, DType, Parts

Example = tuple[Callable[..., Any], tuple[Tensor, ...]]

FLAGS = ("bias", "gate", "store_mean", "norm_before_gate")


@triton.jit
def add_rms_norm_kernel(X, Residual, Weight, columns, eps, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside, offsets = column < columns, tl.program_id(0).to(tl.int64) * columns + column
    total = tl.load(X + offsets, mask=inside, other=0.0).to(tl.float32)
    total += tl.load(Residual + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(Residual + offsets, total, mask=inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / columns + eps)
    tl.store(X + offsets, normed * tl.load(Weight + column, mask=inside), mask=inside)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Like many production kernels, this assumes that `residual` has the shape of `x`."""
    rows, columns = x.shape
    block = triton.next_power_of_2(columns)
    add_rms_norm_kernel[(rows,)](x, residual, weight, columns, 1e-6, BLOCK=block)
    return x, residual


def fused_add_rms_norm(
    *, residual_columns: int = 32, dtype: DType = "float16", device: Device = "cpu"
) -> Example:
    """A norm over 32 columns. With `residual_columns=16` it runs off the end of the residual."""
    parts = Parts(dtype, "triton", device, seed=0)
    inputs = parts.normal(128, 32), parts.normal(128, residual_columns), parts.normal(32, mean=1.0)
    return add_rms_norm, inputs


def short_residual(*, dtype: DType = "float16", device: Device = "cpu") -> Example:
    """The faulty call, which `check_memory` refutes."""
    return fused_add_rms_norm(residual_columns=16, dtype=dtype, device=device)


def gated_layer_norms(*, dtype: DType = "float16", device: Device = "cpu") -> Example:
    """`gated-layer-norm` at (8, 128), once for each combination of its flags."""
    norms = torch.nn.ModuleList()
    gated = []
    for values in product((True, False), repeat=len(FLAGS)):
        flags: dict[str, Any] = dict(zip(FLAGS, values, strict=True))
        norms.append(gated_layer_norm.build(dtype=dtype, device=device, **flags)[0])
        gated.append(flags["gate"])

    def every_combination(x: Tensor, gate: Tensor) -> list[Any]:
        return [norm(x, gate if on else None) for norm, on in zip(norms, gated, strict=True)]

    return every_combination, gated_layer_norm.build(dtype=dtype, device=device)[1]

"""NVFP4: two 4-bit floats in a byte, and an FP8 scale for each 16 values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vkpass.integrations.vllm.references.fp8 import LARGEST, in_groups
from vkpass.integrations.vllm.references.operands import DENSE, FLOAT32
from vkpass.integrations.vllm.references.table import (
    TABLE,
    need,
    reference,
    store,
)

_BLOCK = 16
_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_FP8 = torch.float8_e4m3fn


def quantise(
    out: Tensor, out_scale: Tensor, x: Tensor, global_scale: Tensor, swizzled: bool = True
) -> None:
    need(global_scale.numel() == 1, "one global scale")
    need(2 * out.shape[-1] >= x.shape[-1], "a byte for each two values")
    groups = in_groups(F.pad(x, (0, 2 * out.shape[-1] - x.shape[-1])), _BLOCK)
    factor = global_scale.float().reshape(())
    scales = (groups.abs().amax(-1) / 6 * factor).clamp(-LARGEST, LARGEST).to(_FP8)
    rounded = scales.float().unsqueeze(-1)
    codes = _encoded(groups * torch.where(rounded == 0, 0, factor / rounded)).flatten(1)
    store(out, codes[:, ::2] | codes[:, 1::2] << 4)
    bits = scales.view(torch.uint8)
    store(out_scale.view(torch.uint8), _swizzled(bits) if swizzled else bits)


def _encoded(x: Tensor) -> Tensor:
    """The code of the nearest value, or in a tie the even code."""
    size = x.abs()
    code = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4))
    return (
        code.nan_to_num(7).round().clamp_max(7).to(torch.uint8) | x.signbit().to(torch.uint8) << 3
    )


def _swizzled(scales: Tensor) -> Tensor:
    """In tiles of 128 rows by 4 columns, as the tensor cores read them."""
    padded = F.pad(scales, (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3)


def _decoded(packed: Tensor, swizzled: Tensor) -> Tensor:
    rows, groups = packed.shape[0], packed.shape[1] * 2 // _BLOCK
    down, across = -(-rows // 128), -(-groups // 4)
    need(swizzled.numel() == down * across * 512, "scales that are padded to whole tiles")
    tiles = swizzled.float().reshape(down, across, 32, 4, 4).transpose(1, 3)
    scales = tiles.reshape(down * 128, across * 4)[:rows, :groups, None]
    codes = torch.stack((packed & 15, packed >> 4), -1).view(rows, groups, _BLOCK)
    values = scales.new_tensor([*_MAGNITUDES, *(-size for size in _MAGNITUDES)])
    return (values[codes.long()] * scales).flatten(1)


@reference(overload="out", input=DENSE, input_scale=FLOAT32)
def scaled_fp4_quant(
    input: Tensor,
    input_scale: Tensor,
    is_sf_swizzled_layout: bool,
    *,
    output: Tensor,
    output_scale: Tensor,
) -> None:
    quantise(output, output_scale, input, input_scale, is_sf_swizzled_layout)


def _into_new_tensors(
    input: Tensor, input_scale: Tensor, is_sf_swizzled_layout: bool
) -> tuple[Tensor, Tensor]:
    from vllm._custom_ops import create_fp4_output_tensors

    rows = input.shape[:-1].numel()
    out, scale = create_fp4_output_tensors(rows, input.shape[-1], "cpu", is_sf_swizzled_layout)
    quantise(out, scale, input, input_scale, is_sf_swizzled_layout)
    return out, scale


TABLE["_C.scaled_fp4_quant.default"] = _into_new_tensors


@reference()
def cutlass_scaled_fp4_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    alpha: Tensor,
    bias: Tensor | None = None,
) -> None:
    need(a.dim() == b.dim() == 2 and a.shape[1] == b.shape[1], "two matrices that fit")
    product = _decoded(a, block_scale_a) @ _decoded(b, block_scale_b).T * alpha.reshape(())
    store(out, product if bias is None else product + bias)

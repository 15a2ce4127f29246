"""The reference implementation of each op, in PyTorch.

Arithmetic is in float32, or float64 for float64 tensors, and results take the dtype of the tensor
that receives them. A fused op rounds where the unfused pair does, so it gives the same bits.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


def _wide(x: Tensor) -> Tensor:
    # Contiguous, so that the order of a sum does not depend on the caller's strides.
    return (x if x.dtype == torch.float64 else x.float()).contiguous()


def _silu_and_mul(input: Tensor) -> Tensor:
    gate, up = _wide(input).chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def _rms_norm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = _wide(input)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * _wide(weight)


def static_fp8_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    result.copy_((_wide(input) / _wide(scale)).clamp(-FP8_MAX, FP8_MAX))


def scaled_mm(result: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> None:
    result.copy_(_wide(a) @ _wide(b) * (_wide(scale_a) * _wide(scale_b)))


def silu_and_mul(result: Tensor, input: Tensor) -> None:
    result.copy_(_silu_and_mul(input))


def silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    static_fp8_quant(result, _silu_and_mul(input).to(input.dtype), scale)


def rms_norm(result: Tensor, input: Tensor, weight: Tensor, eps: float) -> None:
    result.copy_(_rms_norm(input, weight, eps))


def rms_norm_quant(
    result: Tensor, input: Tensor, weight: Tensor, scale: Tensor, eps: float
) -> None:
    static_fp8_quant(result, _rms_norm(input, weight, eps).to(input.dtype), scale)


def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    residual.copy_(_wide(input) + _wide(residual))
    rms_norm(input, residual, weight, eps)


def fused_add_rms_norm_quant(
    result: Tensor, input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, eps: float
) -> None:
    residual.copy_(_wide(input) + _wide(residual))
    static_fp8_quant(result, _rms_norm(residual, weight, eps).to(input.dtype), scale)


def add_and_amax(residual: Tensor, input: Tensor) -> Tensor:
    """Add to the residual, and return the largest magnitude in each of its rows."""
    residual.copy_(_wide(input) + _wide(residual))
    return _wide(residual).abs().amax(-1).to(residual.dtype)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, head_size: int, neox: bool
) -> None:
    """Rotate pairs within each head: (i, i + half) for NeoX, and (2i, 2i + 1) for GPT-J."""
    cos, sin = _wide(cos_sin.index_select(0, positions)).unsqueeze(1).chunk(2, dim=-1)
    for tensor in (query, key):
        heads = tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size))
        first, second = heads.chunk(2, dim=-1) if neox else (heads[..., ::2], heads[..., 1::2])
        x, y = _wide(first), _wide(second)
        rotated = x * cos - y * sin, y * cos + x * sin
        first.copy_(rotated[0])
        second.copy_(rotated[1])


def store_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Write each token's row to its slot. If tokens share a slot the last wins, also on a GPU."""
    tokens = torch.arange(len(slots), device=slots.device)
    last = tokens.new_zeros(len(key_cache)).scatter_reduce(0, slots.long(), tokens, "amax")[slots]
    key_cache[slots] = key[last].to(key_cache.dtype)
    value_cache[slots] = value[last].to(value_cache.dtype)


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
    factor = 1.0 if gate is None else torch.nn.functional.silu(_wide(gate))
    x = _wide(input) if norm_before_gate else _wide(input) * factor
    centre = x.mean(-1, keepdim=True)
    scale = torch.rsqrt((x - centre).square().mean(-1, keepdim=True) + eps)
    y = (x - centre) * scale * _wide(weight)
    if bias is not None:
        y = y + _wide(bias)
    result.copy_(y * factor if norm_before_gate else y)
    rstd.copy_(scale.squeeze(-1))
    if mean is not None:
        mean.copy_(centre.squeeze(-1))

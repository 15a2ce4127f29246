"""Activations, alone and fused with a quantiser."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vkpass.integrations.vllm.references import fp8, nvfp4
from vkpass.integrations.vllm.references.operands import DENSE, FLOAT32, HALF
from vkpass.integrations.vllm.references.table import (
    TABLE,
    checking,
    need,
    reference,
    store,
)


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    need(x.shape[-1] % 2 == 0, "rows with two halves")
    return x.chunk(2, -1)


def _gated(x: Tensor, activation: Callable[[Tensor], Tensor] = F.silu) -> Tensor:
    gate, up = _halves(x)
    return activation(gate) * up


def _silu_of_second(x: Tensor) -> Tensor:
    up, gate = _halves(x)
    return up * F.silu(gate)


def _fatrelu(x: Tensor, threshold: float) -> Tensor:
    return _gated(x, lambda gate: F.threshold(gate, threshold, 0.0))


def _clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, beta: float) -> Tensor:
    gate = gate.clamp_max(limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def _interleaved_swiglu(x: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    return _clamped_swiglu(x[..., ::2], x[..., 1::2], limit, alpha, 1.0)


_tanh_gelu = partial(F.gelu, approximate="tanh")

# vLLM has these only as methods of its layers, which need a config to exist.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "mul_and_silu": _silu_of_second,
    "gelu_and_mul": lambda x: _gated(x, F.gelu),
    "gelu_tanh_and_mul": lambda x: _gated(x, _tanh_gelu),
    "fatrelu_and_mul": _fatrelu,
    "swigluoai_and_mul": _interleaved_swiglu,
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "relu_squared": lambda x: F.relu(x).square(),
}


def _store_as_input(out: Tensor, value: Tensor) -> None:
    need(out.dtype == value.dtype, "a result of the input's dtype")
    store(out, value)


def _writing(formula: Callable[..., Tensor]) -> Callable[..., None]:
    def kernel(out: Tensor, input: Tensor, *options: Any) -> None:
        _store_as_input(out, formula(input, *options))

    return checking(kernel, out=DENSE, input=DENSE)


TABLE.update({f"_C.{name}.default": _writing(formula) for name, formula in _FORMULAS.items()})


@reference(result=DENSE, input=DENSE)
def silu_and_mul(result: Tensor, input: Tensor) -> None:
    _store_as_input(result, _gated(input))


@reference(result=DENSE, input=DENSE)
def silu_and_mul_with_clamp(
    result: Tensor, input: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0
) -> None:
    gate, up = _halves(input)
    _store_as_input(result, _clamped_swiglu(gate, up, limit, alpha, beta))


@reference(result=DENSE, input=DENSE | HALF, scale=FLOAT32)
def silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    fp8.quantise_static(result, _gated(input), scale)


@reference(out=DENSE, input=DENSE | HALF, scales=FLOAT32)
def silu_and_mul_per_block_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> None:
    need(group_size in (64, 128), "groups of 64 or 128")
    groups = fp8.in_groups(_gated(input), group_size)
    # This kernel bounds the scale, where the others bound the largest value.
    found = fp8.scales_of(groups, None if scale_ub is None else scale_ub * fp8.LARGEST)
    fp8.store_scales(scales, found, len(groups) if is_scale_transposed else None)
    fp8.quantise(out, groups, found)


@reference(input=DENSE | HALF, input_global_scale=FLOAT32)
def silu_and_mul_nvfp4_quant(
    result: Tensor, result_block_scale: Tensor, input: Tensor, input_global_scale: Tensor
) -> None:
    nvfp4.quantise(result, result_block_scale, _gated(input), input_global_scale)

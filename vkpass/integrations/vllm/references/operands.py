"""What a kernel takes for granted about an operand. Join two requirements with `|`.

A kernel walks raw memory with the few strides that it is given, and often checks none of the
others. Plain torch follows any strides, so it would hide a pass that hands over another layout.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Requirement = dict[str, Callable[[Tensor], bool]]


def _has_dense_rows(x: Tensor) -> bool:
    return x.is_contiguous() or x.shape[-1] == 1 or x.stride(-1) == 1


def _has_even_rows(x: Tensor) -> bool:
    """Row `i` starts at `i * stride(-2)`, however many dimensions count the rows."""
    return x.is_contiguous() or all(
        x.shape[dim] == 1 or x.stride(dim) == x.stride(-2) * x.shape[dim + 1 : -1].numel()
        for dim in range(x.dim() - 2)
    )


def _has_dense_heads(x: Tensor) -> bool:
    return x.is_contiguous() or x.shape[-2] == 1 or x.stride(-2) == x.shape[-1]


DENSE: Requirement = {"contiguous memory": lambda x: x.is_contiguous()}
DENSE_ROWS: Requirement = {"contiguous rows": _has_dense_rows}
EVEN_ROWS = DENSE_ROWS | {"evenly spaced rows": _has_even_rows}
DENSE_TOKENS = DENSE_ROWS | {"contiguous heads": _has_dense_heads}
INDICES = DENSE | {"int64": lambda x: x.dtype == torch.int64}

# The float64 method runs a reference with wider operands than a graph could give it.
FLOAT32: Requirement = {"float32": lambda x: x.dtype in (torch.float32, torch.float64)}
HALF: Requirement = {"float16 or bfloat16": lambda x: x.dtype != torch.float32}

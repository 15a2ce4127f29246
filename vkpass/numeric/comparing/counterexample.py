"""Describe a failing run as a `Counterexample`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d

from vkpass.numeric.elements import as_real, comparable
from vkpass.results import Counterexample, Label
from vkpass.values.example import describe
from vkpass.values.tensors import is_strided

_MAP_SIZE = (32, 64)
_SHOWN_VALUES = 8


def counterexample(
    trial: str, seed: int, names: Sequence[str], values: Sequence[Any]
) -> Counterexample:
    described = [f"{name}: {_summary(value)}" for name, value in zip(names, values, strict=True)]
    return Counterexample(trial, seed, described, inputs=tuple(values), names=tuple(names))


def _summary(value: Any) -> str:
    if is_strided(value) and not value.is_meta and 0 < value.numel() <= _SHOWN_VALUES:
        with suppress(RuntimeError):  # torch cannot read this dtype, or the GPU has failed.
            numbers = as_real(value.detach()).flatten().tolist()
            return f"{describe(value)} = [{', '.join(f'{number:.4g}' for number in numbers)}]"
    return describe(value)


def locate(
    example: Counterexample, label: Label, expected: Any, actual: Any, error: Tensor
) -> None:
    """Add the worst element of one tensor, and a map of its error."""
    expected, actual = (comparable(torch.as_tensor(value)) for value in (expected, actual))
    # The error may be that of the float64 runs, so prefer an element that differs natively too.
    shown = torch.where(expected != actual, error, 0)
    worst = (shown if shown.any() else error).argmax()
    index = tuple(int(i) for i in torch.unravel_index(worst, error.shape))
    example.point_at(label)
    example.index = list(index)
    example.expected, example.actual = (repr(side[index].item()) for side in (expected, actual))
    rows = error.double().reshape(-1, error.shape[-1] if error.dim() else 1)
    size = tuple(map(min, rows.shape, _MAP_SIZE))
    cells = adaptive_max_pool2d(rows[None] / rows.max().clamp(min=1e-300), size)[0]
    example.error_map = ((cells.nan_to_num(1) * 1000).ceil() / 1000).tolist()

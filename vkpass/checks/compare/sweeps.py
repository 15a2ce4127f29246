"""Sweeps for `compare`: their points, and ready-made sizes, layouts and weights."""

import itertools
import math
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import torch

from vkpass.checks.compare.checkpoints import checkpoint_weights
from vkpass.results import UsageError

__all__ = ["Point", "boundary_sizes", "checkpoint_weights", "label", "points", "strided_rows"]

Point = dict[str, Any]

MOST_POINTS = 100_000


def boundary_sizes(limit: int = 8192, *, dense: int = 96) -> list[int]:
    """Every size from 1 to `dense`, then each power of two up to `limit` with its neighbours."""
    _check_count("limit", limit, least=1)
    _check_count("dense", dense, least=0)
    around_powers = {2**n + step for n in range(limit.bit_length()) for step in (-1, 0, 1)}
    return sorted({*range(1, min(dense, limit) + 1), *around_powers} - {0})


def strided_rows(tensor: torch.Tensor, *, padding: int = 64) -> torch.Tensor:
    """A copy of `tensor` whose rows are views of a buffer that is `padding` elements wider.

    The gaps hold NaN, or the largest integer, so a kernel that reads them gets a wrong result.
    """
    if not isinstance(tensor, torch.Tensor) or tensor.dim() < 2:
        found = f"shape {tuple(tensor.shape)}" if torch.is_tensor(tensor) else type(tensor).__name__
        raise UsageError(f"strided_rows needs a tensor with rows and columns, not {found}")
    _check_count("padding", padding, least=1)
    *rows, width = tensor.shape
    wide = tensor.new_full((*rows, width + padding), _conspicuous(tensor.dtype))
    wide[..., :width] = tensor.detach()
    return wide[..., :width].detach().requires_grad_(tensor.requires_grad)


def _conspicuous(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def _check_count(name: str, value: Any, *, least: int) -> None:
    if type(value) is not int or value < least:
        raise UsageError(f"{name} should be an integer of at least {least}, not {value!r}")


def points(sweep: Any) -> list[Point]:
    """Every combination of the sweep's values, smallest first.

    A point's size is the product of its sizes. Options keep the order in which they were given.
    """
    if not isinstance(sweep, Mapping) or not sweep:
        raise UsageError(f'sweep should be a dict such as {{"rows": [1, 2, 33]}}, not {sweep!r}')
    axes = {name: _axis(name, values) for name, values in sweep.items()}
    if math.prod(map(len, axes.values())) > MOST_POINTS:
        raise UsageError(f"the sweep has more than {MOST_POINTS:,} points")
    grid = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return sorted(grid, key=lambda point: math.prod(map(_size, point.values())))


def _axis(name: Any, values: Any) -> list[Any]:
    if not isinstance(name, str):
        raise UsageError(f"the keys of sweep are the factory's keywords, and {name!r} is not one")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise UsageError(f"sweep[{name!r}] should be a list of values, such as [{values!r}]")
    if hasattr(values, "tolist"):  # a tensor or an array
        return _axis(name, values.tolist())
    listed = list(itertools.islice(values, MOST_POINTS + 1))
    if not listed:
        raise UsageError(f"sweep[{name!r}] is empty, so nothing would be compared")
    return sorted(listed, key=_size)


def _size(value: Any) -> int:
    """An integer's magnitude, a shape's element count, and 1 for an option."""
    if isinstance(value, tuple | list):
        return math.prod(map(_size, value))
    return abs(int(value)) if isinstance(value, Integral) and not isinstance(value, bool) else 1


def label(point: Point) -> str:
    """A point as keywords: "rows=33, dtype=torch.float16"."""
    return ", ".join(f"{name}={_short(value)}" for name, value in point.items())


def _short(value: Any) -> str:
    text = getattr(value, "__name__", None) or " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."

"""The hard inputs: one row for each way of drawing values."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = Callable[[Tensor, torch.Generator], Tensor]
"""Turns standard normal noise into values. It may write to the noise."""


@dataclass(frozen=True)
class Recipe:
    name: str
    activations: Shape | None = None
    """For the activations. Other floats are redrawn at their own scale, and keep their sign."""
    any_sign: bool = False
    integers: bool = False
    """Also redraw the integers that are data, and shuffle those that are indices."""
    large: bool = False
    """May come near overflow, where sound rewrites differ."""
    extreme: bool = False
    """So large that only a difference in float64 counts."""


def _chosen(noise: Tensor, share: float, generator: torch.Generator) -> Tensor:
    return torch.rand(noise.shape, generator=generator, device=noise.device) < share


def _rows(noise: Tensor) -> Tensor:
    return noise.view(-1, noise.shape[-1] if noise.dim() else 1)


def _outliers(noise: Tensor, generator: torch.Generator) -> Tensor:
    rows = _rows(noise)
    width = rows.shape[1]
    picks = torch.randint(width, (1 + width // 128,), generator=generator, device=noise.device)
    rows[:, picks] *= 300
    return noise


def _zeros(noise: Tensor, generator: torch.Generator) -> Tensor:
    rows = _rows(noise)
    height, width = rows.shape
    rows[_chosen(rows, 0.1, generator)] = -0.0
    rows[height // 2, : (width + 1) // 2] = 0.0
    if height > 1:
        rows[0] = 0.0
    if height > 3:
        rows[1] = rows[1, 0].clone() + 0.5
        rows[-1] = -0.0
    return noise


def _ties(noise: Tensor, generator: torch.Generator) -> Tensor:
    return (noise * 3).round() / 2


def with_specials(values: Tensor, generator: torch.Generator) -> Tensor:
    """NaN and both infinities, in different rows where there are enough."""
    rows = _rows(values)
    height, width = rows.shape
    columns = torch.randperm(width, generator=generator, device=values.device)
    for number, special in enumerate((-torch.inf, torch.inf, torch.nan)):
        rows[number % height, columns[number % width]] = special
    return values


GIVEN = "given inputs"
SPECIALS = "NaN and infinity"
SIZES = "other sizes"

REDRAWN = Recipe("redrawn values")

RECIPES = (
    REDRAWN,
    Recipe("random signs", any_sign=True, integers=True),
    Recipe("scale 0.001", lambda noise, _: noise * 1e-3),
    Recipe("values near -3.5", lambda noise, _: noise * 0.25 - 3.5),
    Recipe("zero rows and blocks", _zeros),
    Recipe("multiples of 0.5", _ties, integers=True),
    Recipe("scale 40", lambda noise, _: noise * 40, large=True),
    Recipe("outlier channels", _outliers, large=True),
    Recipe("scale 10000", lambda noise, _: noise * 1e4, large=True, extreme=True),
)

ALL_TRIALS = (GIVEN, *(recipe.name for recipe in RECIPES), SPECIALS, SIZES)

FEW_TRIALS = (GIVEN, REDRAWN.name, SIZES)
"""Enough to expose an op that lies, or hidden state, behind a proof."""

"""The hard inputs: one row for each way of drawing values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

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
    integers: Literal["kept", "redrawn", "repeated", "large"] = "kept"
    """Unless kept, data is redrawn and indices are shuffled, or else drawn with repeats."""
    exact_scales: bool = False
    """Make the other floats powers of two, so that ties survive a scaling."""
    large: bool = False
    """Far from the usual scale, where overflow or saturation makes sound rewrites differ."""
    extreme: bool = False
    """So far that only a difference in float64 counts."""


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
    """Mostly multiples of 1/2, and some of 1/4 down to 1/64."""
    places = torch.randint(-4, 7, noise.shape, generator=generator, device=noise.device)
    steps = places.clamp(min=1).exp2()
    return (noise * 1.5 * steps).round() / steps


def with_specials(values: Tensor, generator: torch.Generator, *, infinities: bool) -> Tensor:
    """NaN and both infinities, in different rows where there are enough."""
    rows = _rows(values)
    height, width = rows.shape
    columns = torch.randperm(width, generator=generator, device=values.device)
    specials = (-torch.inf, torch.inf, torch.nan) if infinities else (torch.nan,)
    for number, special in enumerate(specials):
        rows[number % height, columns[number % width]] = special
    if height > 4 and infinities:
        rows[3] = -torch.inf  # as a mask that hides everything
    return values


GIVEN = "given inputs"
SPECIALS = "NaN and infinity"
LARGE_INTEGERS = "large integers"
LANDMARKS = "values that the program tests for"
INDEX_ENDS = "first, last and negative indices"
REPEATED_WRITE = "an index written twice"
SIZES = "other sizes"
FAR_SIZES = "much larger sizes"
RANDOM_SIGNS = "random signs"

REDRAWN = Recipe("redrawn values")
OTHER_MASKS = Recipe("other masks", integers="redrawn")

RECIPES = (
    REDRAWN,
    Recipe(RANDOM_SIGNS, any_sign=True, integers="redrawn"),
    Recipe("scale 0.001", lambda noise, _: noise * 1e-3),
    Recipe("values near -3.5", lambda noise, _: noise * 0.25 - 3.5),
    Recipe("zero rows and blocks", _zeros),
    Recipe("short fractions", _ties, integers="repeated", exact_scales=True),
    Recipe("scale 40", lambda noise, _: noise * 40, large=True),
    Recipe("outlier channels", _outliers, large=True),
    Recipe("scale 10000", lambda noise, _: noise * 1e4, large=True, extreme=True),
    Recipe("scale 1e-8", lambda noise, _: noise * 1e-8, large=True, extreme=True),
    Recipe(LARGE_INTEGERS, integers="large", large=True, extreme=True),
)

OTHER_SCALES = {"scale 0.001": 1e-3, "scale 40": 40.0}
"""The recipes that arguments other than the activations get too, in a trial of their own."""

AIMED_TRIALS = (LANDMARKS, INDEX_ENDS, REPEATED_WRITE)
"""Made from what the given inputs were seen to do. Most programs need none."""

ALL_TRIALS = (GIVEN, *(r.name for r in RECIPES), *AIMED_TRIALS, SPECIALS, SIZES, FAR_SIZES)

FEW_TRIALS = (GIVEN, REDRAWN.name, SIZES)
"""Enough to expose an op that lies, or hidden state, behind a proof."""

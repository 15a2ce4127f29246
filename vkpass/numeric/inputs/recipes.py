"""The kinds of trial, and the recipes by which some of them draw their values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from vkpass.results.verdict import Word


class TrialKind(Word):
    """The kinds of input that two programs are run on. A report shows the values."""

    GIVEN = "given inputs"
    REDRAWN = "redrawn values"
    RANDOM_SIGNS = "random signs"
    SMALL = "scale 0.001"
    NEGATIVE = "values near -3.5"
    ZEROS = "zero rows and blocks"
    TIES = "short fractions"
    LARGE = "scale 40"
    OUTLIERS = "outlier channels"
    HUGE = "scale 10000"
    TINY = "scale 1e-8"
    LARGE_INTEGERS = "large integers"
    THRESHOLDS = "values that the program tests for"
    INDEX_ENDS = "first, last and negative indices"
    REPEATED_WRITE = "an index written twice"
    SPECIALS = "NaN and infinity"
    SIZES = "other sizes"
    FAR_SIZES = "much larger sizes"


ALL_TRIALS = tuple(TrialKind)

FEW_TRIALS = (TrialKind.GIVEN, TrialKind.REDRAWN, TrialKind.SIZES)
"""These run even after a proof, to expose an op that breaks its schema or keeps hidden state."""

TARGETED_TRIALS = (TrialKind.THRESHOLDS, TrialKind.INDEX_ENDS, TrialKind.REPEATED_WRITE)
"""These are built from how the program used the given inputs. Most programs need none."""


@dataclass(frozen=True)
class Recipe:
    kind: TrialKind
    activations: Callable[[Tensor, torch.Generator], Tensor] | None = None
    """Turns standard normal noise into the activations, and may write to the noise.

    Other floats are redrawn at their own scale, and positive ones stay positive.
    """
    any_sign: bool = False
    integers: Literal["kept", "redrawn", "repeated", "large"] = "kept"
    """Unless "kept", data is redrawn and indices are shuffled. "repeated" also repeats some."""
    exact_scales: bool = False
    """Make the other floats powers of two, so that ties survive a scaling."""
    large: bool = False
    """Far from the usual scale, where overflow or saturation makes sound rewrites differ."""
    extreme: bool = False
    """So far from the usual scale that only a difference in float64 counts."""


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
    rows[torch.rand(rows.shape, generator=generator, device=rows.device) < 0.1] = -0.0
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
        rows[3] = -torch.inf  # like a mask that hides a whole row
    return values


REDRAWN = Recipe(TrialKind.REDRAWN)

RECIPES = (
    REDRAWN,
    Recipe(TrialKind.RANDOM_SIGNS, any_sign=True, integers="redrawn"),
    Recipe(TrialKind.SMALL, lambda noise, _: noise * 1e-3),
    Recipe(TrialKind.NEGATIVE, lambda noise, _: noise * 0.25 - 3.5),
    Recipe(TrialKind.ZEROS, _zeros),
    Recipe(TrialKind.TIES, _ties, integers="repeated", exact_scales=True),
    Recipe(TrialKind.LARGE, lambda noise, _: noise * 40, large=True),
    Recipe(TrialKind.OUTLIERS, _outliers, large=True),
    Recipe(TrialKind.HUGE, lambda noise, _: noise * 1e4, large=True, extreme=True),
    Recipe(TrialKind.TINY, lambda noise, _: noise * 1e-8, large=True, extreme=True),
    Recipe(TrialKind.LARGE_INTEGERS, integers="large", large=True, extreme=True),
)

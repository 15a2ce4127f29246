"""Measures of the difference between two tensors, and the fault that a check reports."""

from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from vkpass.numeric.elements import as_pairs
from vkpass.results import Kind, Verdict

CHUNK = 1 << 18
"""The most elements that are converted to float64 at once."""


class Cause(Enum):
    """The check that found a fault."""

    BITS = auto()
    SPECIAL = auto()
    """A NaN or an infinity appeared or disappeared."""
    FUNCTION = auto()
    """The float64 runs differ."""
    ERROR = auto()
    """The candidate is too far from the oracle."""
    RANGE = auto()
    """The candidate is grossly wrong on large values, which the original handles."""
    ROUNDING = auto()
    """A rounding that shapes the result was removed or changed."""


@dataclass
class Fault:
    """What is wrong with one result. `message` continues a sentence that starts with its label."""

    kind: Kind
    message: str
    error: Tensor
    """For each element, how wrong it is."""
    certain: bool
    """False if rounding could have caused it by chance, so it must repeat on fresh inputs."""
    cause: Cause = Cause.BITS
    verdict: Verdict | None = Verdict.REFUTED
    """None for a warning."""
    in_float64: bool = False
    """It was measured between the two float64 runs."""
    gross: bool = False
    """The error is large compared with the result."""
    more_finite: bool = False
    """The candidate has a number where the reference has NaN or infinity."""


def distance(left: Tensor, right: Tensor) -> Tensor:
    gap = (left.double() - right.double()).abs_()
    return gap if left.is_floating_point() else torch.where(left != right, gap.clamp(min=1), 0)


def relative_gap(base: Tensor, other: Tensor) -> float:
    """The L2 distance over the norm of `base`, where both are finite."""
    gap = size = 0.0
    chunks = (as_pairs(tensor).reshape(-1).split(CHUNK) for tensor in (base, other))
    for first, second in zip(*chunks, strict=True):
        left, right = first.double(), second.double()
        finite = left.isfinite() & right.isfinite()
        gap += float(torch.where(finite, left - right, 0).square().sum())
        size += float(torch.where(finite, left, 0).square().sum())
    return gap**0.5 / max(size**0.5, 1e-300)


def share(mask: Tensor) -> str:
    return f"{int(mask.count_nonzero())} of {mask.numel()} elements"

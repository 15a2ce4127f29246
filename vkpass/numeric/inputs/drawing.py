"""Draw new values for the inputs of an example, keeping their layouts and aliasing."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.inputs.recipes import Recipe, with_specials
from vkpass.numeric.inputs.resizing import without_repeats
from vkpass.numeric.running.indices import IntegerRoles, is_integer
from vkpass.numeric.running.subjects import fresh_copies
from vkpass.numeric.running.widening import widened_storage
from vkpass.ops.declarations import Domain
from vkpass.values.example import Example
from vkpass.values.tensors import is_packed, is_strided

_SAMPLE = 4096
_FEWEST_TO_SAMPLE = 4
_LARGEST_TYPICAL = 1e4  # larger values are taken for an additive mask
_LARGEST_INTEGER = 2.0**40

Change = Callable[[Tensor, torch.Generator], Tensor]
"""Gets the present values of one input, and returns its new values."""


def is_float(value: Any) -> bool:
    """True for a real or complex tensor that has elements and supports arithmetic."""
    return (
        is_strided(value)
        and value.numel() > 0
        and not (is_integer(value) or is_packed(value.dtype))
    )


def activations(example: Example) -> list[int]:
    """The inputs that get extreme values. In a weight or a scale, those would hide all else."""
    floats = [i for i, v in enumerate(example.values) if is_float(v) and v.element_size() > 1]
    floats = [i for i in floats if i not in example.pinned]
    given = [i for i in floats if i not in example.weights]
    for group in (given, floats):
        for wanted in (lambda t: t.dim() > 1, lambda t: t.numel() > 1):
            if found := [i for i in group if wanted(example.values[i])]:
                return found
    return floats


def _scale_of(tensor: Tensor) -> tuple[float | None, bool]:
    """The median magnitude apart from zeros and mask values, and whether all are positive."""
    flat = without_repeats(tensor).flatten()
    sample = flat[:: 1 + flat.numel() // _SAMPLE]
    sample = sample.abs() if sample.is_complex() else sample.double()
    sizes = sample.abs()
    sizes = sizes[(sizes != 0) & (sizes < _LARGEST_TYPICAL)]
    return float(sizes.median()) if sizes.numel() else None, bool((sample > 0).all())


def _resample(given: Tensor, generator: torch.Generator) -> Tensor:
    """Sample with replacement. A channel with a scale of its own keeps that scale."""
    given = given.float() if given.is_floating_point() and given.element_size() == 1 else given
    given = given.unsqueeze(0)  # all values as one channel, if no other dimension will do

    def rows(dim: int) -> Tensor:
        return given.movedim(dim, 0).reshape(given.shape[dim], -1)

    def spread(dim: int) -> float:
        return float(rows(dim).abs().double().nan_to_num(0, 0, 0).mean(1).std(correction=0))

    dims = [
        dim for dim, size in enumerate(given.shape) if given.numel() >= _FEWEST_TO_SAMPLE * size
    ]
    dim = 0 if is_integer(given) else max(dims, key=spread, default=0)
    source = rows(dim)
    picks = torch.randint(source.shape[1], source.shape, generator=generator, device=given.device)
    return source.gather(1, picks).view(given.movedim(dim, 0).shape).movedim(0, dim)[0]


class InputGenerator:
    """A seeded source of input values. Each method returns a list with every input."""

    def __init__(self, example: Example, seed: int) -> None:
        self._example, self._seed = example, seed
        self._activations = cache(lambda: activations(example))
        self._scale = cache(lambda position: _scale_of(example.values[position]))
        self._generators: dict[torch.device, torch.Generator] = {}

    def reseeded(self, seed: int) -> "InputGenerator":
        """A generator with another seed, which reuses what this one measured of the example."""
        other = copy(self)
        other._seed, other._generators = seed, {}
        return other

    def _generator(self, tensor: Tensor) -> torch.Generator:
        if tensor.device not in self._generators:
            self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(self._seed)
        return self._generators[tensor.device]

    def _noise(self, tensor: Tensor) -> Tensor:
        dtype = torch.float64 if tensor.element_size() >= 8 else torch.float32
        generator = self._generator(tensor)
        return torch.randn(tensor.shape, generator=generator, device=tensor.device, dtype=dtype)

    def _fill(self, values: list[Any], draw: Callable[[int, Tensor], Tensor | None]) -> list[Any]:
        with torch.no_grad():
            for position, value in enumerate(values):
                drawable = is_strided(value) and value.numel() and not is_packed(value.dtype)
                if drawable and position not in self._example.pinned:
                    target = without_repeats(value)
                    drawn = draw(position, target)
                    if drawn is not None:
                        domain = self._example.domains.get(position)
                        target.copy_(self._within(drawn, domain, target) if domain else drawn)
        return values

    def by_recipe(
        self,
        recipe: Recipe,
        *,
        roles: IntegerRoles | None = None,
        special: Collection[int] = (),
        factors: Collection[int] = (),
        values: list[Any] | None = None,
    ) -> list[Any]:
        """Draw by `recipe`, into `values` or else into copies of the example's.

        The inputs at the `special` positions get NaN, and also infinity unless they are
        `factors`. Without `roles`, integers keep their values.
        """

        def draw(position: int, target: Tensor) -> Tensor | None:
            generator = self._generator(target)
            if is_integer(target):
                return self._integers_by_recipe(recipe, roles, position, target)
            if recipe.activations and position in self._activations():
                drawn = recipe.activations(self._noise(target), generator)
            else:
                drawn = self._like(position, target, recipe.any_sign)
                if recipe.exact_scales:
                    drawn = drawn.sign() * drawn.abs().log2().round().exp2()
            if target.is_complex():
                drawn = torch.complex(
                    drawn, self._noise(target) * drawn.abs().mean() * (drawn != 0)
                )
                if position in special:  # libraries disagree on what an infinite part gives
                    drawn.view(-1)[:1] *= math.nan
                return drawn
            largest = torch.finfo(target.dtype).max
            drawn = drawn.clamp_(-largest, largest)
            if position not in special:
                return drawn
            return with_specials(drawn, generator, infinities=position not in factors)

        return self._fill(fresh_copies(self._example.values) if values is None else values, draw)

    def resampled(self, roles: IntegerRoles | None = None) -> list[Any]:
        """Draw each input from its domain, or else from its own given values. Weights stay."""

        def draw(position: int, target: Tensor) -> Tensor | None:
            if position in self._example.weights:
                return None
            if position in self._example.domains:  # `_within` replaces each NaN by a valid value
                return torch.full_like(target, math.nan, dtype=torch.float64)
            if is_integer(target):
                if roles is None or position in roles.fixed:
                    return None
                if position in roles.distinct or not target.is_cpu:
                    return self._shuffled(target, repeats=False)
            return _resample(target, self._generator(target))

        return self._fill(fresh_copies(self._example.values), draw)

    def edited(self, values: list[Any], changes: Mapping[int, Change]) -> list[Any]:
        """Change some of `values` in place."""

        def draw(position: int, target: Tensor) -> Tensor | None:
            return (
                changes[position](target, self._generator(target)) if position in changes else None
            )

        return self._fill(values, draw)

    def _like(self, position: int, target: Tensor, any_sign: bool) -> Tensor:
        noise, (typical, positive) = self._noise(target), self._scale(position)
        if typical is None:
            return noise
        if positive and not any_sign:
            return noise.mul_(0.4).exp_().mul_(typical)
        return noise.mul_(typical * 1.5)  # the median of |randn| is 0.67

    def _uniform(self, target: Tensor) -> Tensor:
        generator = self._generator(target)
        return torch.rand(target.shape, generator=generator, device=target.device).double()

    def _integers_by_recipe(
        self, recipe: Recipe, roles: IntegerRoles | None, position: int, target: Tensor
    ) -> Tensor | None:
        if position in self._example.domains:  # `_within` replaces each NaN by a valid value
            return torch.full_like(target, math.nan, dtype=torch.float64)
        if recipe.integers == "kept" or roles is None or position in roles.fixed:
            return None
        if position in roles.indices:
            repeats = recipe.integers == "repeated" and position not in roles.distinct
            return self._shuffled(target, repeats)
        if position in roles.bounded:
            return self._in_same_range(target)
        drawn = self._integers(target, large=recipe.integers == "large")
        if recipe.integers == "repeated" and target.dtype == torch.bool and target.dim():
            rows = drawn.view(-1, drawn.shape[-1])
            rows[-1], rows[0] = True, False
        return drawn

    def _integers(self, target: Tensor, *, large: bool) -> Tensor:
        if target.dtype == torch.bool:
            return self._noise(target) > 0
        limits, noise = torch.iinfo(target.dtype), self._noise(target).double()
        if large:  # spread over all magnitudes
            drawn = noise.sign() * min(limits.max, _LARGEST_INTEGER) ** self._uniform(target).sqrt()
        else:
            drawn = noise * min(max(float(target.double().abs().max()), 9.0), 2.0**31) / 2
        drawn = drawn.round()
        # Dividing by zero would waste the trial, so only an input that had zeros gets some.
        if bool((target != 0).all()):
            drawn[drawn == 0] = 1
        return (drawn if limits.min < 0 else drawn.abs()).clamp(limits.min, limits.max)

    def _in_same_range(self, target: Tensor) -> Tensor:
        given = target.double()
        low, high = float(given.min()), float(given.max())
        # An input of all zeros or all ones would hide most faults, so its range is widened.
        span = 4 if low == high and low in (0, 1) else high - low + 1
        drawn = (low + self._uniform(target) * span).floor()
        if target.dim() != 1 or bool((given.diff() < 0).any()) or low == high:
            return drawn
        drawn = drawn.sort().values
        drawn[0], drawn[-1] = low, high  # a sorted vector may hold offsets, which need their ends
        return drawn

    def _shuffled(self, target: Tensor, repeats: bool) -> Tensor | None:
        if not target.is_cpu:  # a bad index would leave the device unusable
            return None
        order = torch.randperm(target.numel(), generator=self._generator(target))
        if repeats:
            order[1::2] = order[: len(order) - 1 : 2]
        return target.flatten()[order].view(target.shape)

    def _within(self, drawn: Tensor, domain: Domain, target: Tensor) -> Tensor:
        """Replace each value that lies outside `domain` by a uniform draw from it."""
        lowest, highest = domain
        low = lowest if math.isfinite(lowest) else min(highest, 0.0) - 4
        high = highest if math.isfinite(highest) else max(lowest, 0.0) + 4
        share = self._uniform(target)
        if is_integer(target):
            inside = (math.ceil(low) + share * (math.floor(high) - math.ceil(low) + 1)).floor()
        else:
            inside = low + share * (high - low)
        # Rounding to the dtype must not carry a value out of the domain.
        candidates = [value.to(target.dtype).double() for value in (drawn, inside)]
        fits = [(value >= lowest) & (value <= highest) for value in candidates]
        fits[0] &= drawn.isfinite()
        fallback = torch.where(fits[1], candidates[1], (low + high) / 2)
        return torch.where(fits[0], candidates[0], fallback)

    def jittered(self, values: Sequence[Any]) -> list[Any]:
        """Nearby values, with the same zeros, signs and scales."""

        def draw(position: int, target: Tensor) -> Tensor | None:
            if is_integer(target):
                return None
            if target.is_complex():
                return target * (1 + 0.05 * self._noise(target))
            limit = torch.finfo(target.dtype).max
            moved = target.double() * (1 + 0.05 * self._noise(target))
            return torch.where(moved.abs() <= limit, moved, target.double())

        return self._fill(fresh_copies(values), draw)

    def perturbed(
        self, values: Sequence[Any], amount: float | None, *, wide: bool, sign: int
    ) -> list[Any]:
        """Move each float by a relative `amount`, or by about its dtype's epsilon if None."""

        def draw(position: int, target: Tensor) -> Tensor | None:
            own = values[position]
            if is_integer(target) or (amount is None and own.element_size() == 1):
                return None
            rounding = torch.finfo(own.dtype).eps * (0.5 if wide else 1.0)
            factor = self._noise(target).double().mul_((amount or rounding) * sign).add_(1)
            return target * factor if target.is_complex() else factor.mul_(target)

        copies = fresh_copies(values, widened_storage) if wide else fresh_copies(values)
        return self._fill(copies, draw)

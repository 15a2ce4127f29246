"""Drawing new values into the layouts of an example."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vkpass.compat.core import storage_id
from vkpass.numeric.inputs.recipes import Recipe, with_specials
from vkpass.numeric.running.indices import IntegerRoles, is_integer
from vkpass.numeric.running.subjects import fresh_copies
from vkpass.numeric.running.widening import widened_storage
from vkpass.ops.declarations import Domain
from vkpass.values.example import Example
from vkpass.values.sizes import Assignment, SymbolicLayout, evaluate
from vkpass.values.tensors import by_storage, copy_autograd_flags, extent, is_packed, is_strided

_SAMPLE = 4096
_LARGEST_TYPICAL = 1e4  # beyond it the values are a mask, not a scale
_LARGEST_INTEGER = 2.0**40
_MOST_ELEMENTS = 1 << 22

Edit = Callable[[Tensor, torch.Generator], Tensor]


def is_float(value: Any) -> bool:
    return (
        is_strided(value)
        and value.numel() > 0
        and not (is_integer(value) or is_packed(value.dtype))
    )


def activations(example: Example) -> list[int]:
    """The inputs that get extreme values. Tiny weights and scales would only flush all to zero."""
    floats = [i for i, v in enumerate(example.values) if is_float(v) and v.element_size() > 1]
    floats = [i for i in floats if i not in example.pinned]
    given = [i for i in floats if i not in example.weights]
    for group in (given, floats):
        for wanted in (lambda t: t.dim() > 1, lambda t: t.numel() > 1):
            if found := [i for i in group if wanted(example.values[i])]:
                return found
    return floats


@dataclass(frozen=True)
class _Scale:
    typical: float | None
    """The median size of the values, if any has a size that says something."""
    positive: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Scale":
        flat = _without_repeats(tensor).flatten()
        sample = flat[:: 1 + flat.numel() // _SAMPLE]
        sample = sample.abs() if sample.is_complex() else sample.double()
        sizes = sample.abs()
        sizes = sizes[(sizes != 0) & (sizes < _LARGEST_TYPICAL)]
        if not sizes.numel():
            return cls(None, False)
        return cls(float(sizes.median()), bool((sample > 0).all()))


class InputGenerator:
    """One seeded draw. Each method returns new values for every input."""

    def __init__(self, example: Example, seed: int) -> None:
        self._example, self._seed = example, seed
        self._focus = cache(lambda: activations(example))
        self._scale = cache(lambda position: _Scale.of(example.values[position]))
        self._generators: dict[torch.device, torch.Generator] = {}

    def reseeded(self, seed: int) -> "InputGenerator":
        """Another draw, which need not measure the example again."""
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
                    target = _without_repeats(value)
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
        """The `special` floats get NaN, and infinity too unless they are `factors`.

        Without `roles`, integers are kept.
        """
        example, focus = self._example, self._focus()

        def draw(position: int, target: Tensor) -> Tensor | None:
            generator = self._generator(target)
            if is_integer(target):
                if position in example.domains:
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
            if recipe.activations and position in focus:
                drawn = recipe.activations(self._noise(target), generator)
            else:
                drawn = self._like(self._scale(position), target, recipe.any_sign)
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

        return self._fill(fresh_copies(example.values) if values is None else values, draw)

    def edited(self, values: list[Any], edits: Mapping[int, Edit]) -> list[Any]:
        """Change some of `values` in place."""

        def draw(position: int, target: Tensor) -> Tensor | None:
            return edits[position](target, self._generator(target)) if position in edits else None

        return self._fill(values, draw)

    def _like(self, scale: _Scale, target: Tensor, any_sign: bool) -> Tensor:
        noise = self._noise(target)
        if scale.typical is None:
            return noise
        if scale.positive and not any_sign:
            return noise.mul_(0.4).exp_().mul_(scale.typical)
        return noise.mul_(scale.typical * 1.5)  # the median of |randn| is 0.67

    def _uniform(self, target: Tensor) -> Tensor:
        generator = self._generator(target)
        return torch.rand(target.shape, generator=generator, device=target.device).double()

    def _integers(self, target: Tensor, *, large: bool) -> Tensor:
        if target.dtype == torch.bool:
            return self._noise(target) > 0
        limits, noise = torch.iinfo(target.dtype), self._noise(target).double()
        if large:  # of every magnitude
            drawn = noise.sign() * min(limits.max, _LARGEST_INTEGER) ** self._uniform(target).sqrt()
        else:
            drawn = noise * min(max(float(target.double().abs().max()), 9.0), 2.0**31) / 2
        drawn = drawn.round()
        # A zero divisor would void the whole trial, so zeros appear only where there were some.
        if bool((target != 0).all()):
            drawn[drawn == 0] = 1
        return (drawn if limits.min < 0 else drawn.abs()).clamp(limits.min, limits.max)

    def _in_same_range(self, target: Tensor) -> Tensor:
        given = target.double()
        low, high = float(given.min()), float(given.max())
        # All zeros or all ones would hide anything.
        span = 4 if low == high and low in (0, 1) else high - low + 1
        drawn = (low + self._uniform(target) * span).floor()
        if target.dim() != 1 or bool((given.diff() < 0).any()) or low == high:
            return drawn
        drawn = drawn.sort().values
        drawn[0], drawn[-1] = low, high  # as offsets need
        return drawn

    def _shuffled(self, target: Tensor, repeats: bool) -> Tensor | None:
        if not target.is_cpu:  # a bad index would leave the device unusable
            return None
        order = torch.randperm(target.numel(), generator=self._generator(target))
        if repeats:
            order[1::2] = order[: len(order) - 1 : 2]
        return target.flatten()[order].view(target.shape)

    def _within(self, drawn: Tensor, domain: Domain, target: Tensor) -> Tensor:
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
        """Each float moved by a relative `amount`, or else by about a rounding of its own dtype."""

        def draw(position: int, target: Tensor) -> Tensor | None:
            own = values[position]
            if is_integer(target) or (amount is None and own.element_size() == 1):
                return None
            rounding = torch.finfo(own.dtype).eps * (0.5 if wide else 1.0)
            factor = self._noise(target).double().mul_((amount or rounding) * sign).add_(1)
            return target * factor if target.is_complex() else factor.mul_(target)

        copies = fresh_copies(values, widened_storage) if wide else fresh_copies(values)
        return self._fill(copies, draw)


def resized(example: Example, assignment: Assignment) -> list[Any] | None:
    """The example at other dynamic sizes, its values repeated. None if that is no valid layout."""
    assert example.sizes is not None
    described = list(zip(example.values, example.sizes.inputs, strict=True))
    layouts = {
        id(value): symbolic.at(assignment)
        if isinstance(symbolic, SymbolicLayout)
        else (list(value.shape), list(value.stride()), value.storage_offset())
        for value, symbolic in described
        if is_strided(value)
    }
    groups = by_storage(example.values)
    needed = {
        key: max(extent(*layouts[id(tensor)]) * tensor.element_size() for tensor in group)
        for key, group in groups.items()
    }
    had = sum(group[0].untyped_storage().nbytes() for group in groups.values())
    if sum(needed.values()) > max(4 * had, _MOST_ELEMENTS):
        return None
    storages = {
        key: torch.zeros(needed[key], dtype=torch.uint8, device=group[0].device).untyped_storage()
        for key, group in groups.items()
    }
    values = []
    for value, symbolic in described:
        if not is_strided(value):
            values.append(value if symbolic is None else evaluate(symbolic, assignment))
            continue
        sizes, strides, offset = layouts[id(value)]
        made = value.new_empty(0).detach().set_(storages[storage_id(value)], offset, sizes, strides)
        if _may_overlap(made) and not _may_overlap(value):
            return None
        if made.numel() and value.numel():
            source = value.detach()
            for dim, size in enumerate(_without_repeats(made).shape):
                picks = torch.arange(size, device=value.device) % value.shape[dim]
                source = source[(slice(None),) * dim + (picks,)]
            _without_repeats(made).copy_(source)
        values.append(copy_autograd_flags(made, value))
    return values


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor takes writes only through one of its repeats."""
    if all(tensor.stride()):
        return tensor.detach()
    return tensor.detach()[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def _may_overlap(tensor: Tensor) -> bool:
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step:
            if step < reach:
                return True
            reach += step * (size - 1)
    return False

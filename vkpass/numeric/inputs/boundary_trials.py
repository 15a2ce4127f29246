"""Trials that target the thresholds of one program, and the edge cases of its indexing."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.inputs.boundaries import BoundarySearch, Target
from vkpass.numeric.inputs.drawing import Change, InputGenerator, activations, is_float
from vkpass.numeric.inputs.observations import Observations
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.indices import IntegerRoles, is_integer
from vkpass.numeric.running.subjects import Subject
from vkpass.values.example import Example
from vkpass.values.tensors import is_strided

_OTHER_SCALES = {TrialKind.SMALL: 1e-3, TrialKind.LARGE: 40.0}
_MOST_LIMITS = 8
_MOST_ALONE = 6
_LARGE = 16
_SMALL, _SIGN_TRIALS = 8, 4


def targets(
    example: Example,
    wanted: Collection[TrialKind],
    seen: Observations,
    subjects: Sequence[Subject],
    generator: Callable[[], InputGenerator],
) -> Iterator[Target]:
    """`generator` repeats the draw that the changes will be applied to."""
    roles, uses = seen.roles, seen.reference
    free = {
        position
        for position, value in enumerate(example.values)
        if position not in example.pinned and _may_change(example, roles, position, value)
    }
    # A custom op may expect the given range, and a domain is drawn from anyway.
    indices = (free & roles.indices) - roles.bounded - example.domains.keys()
    indices = {position for position in indices if example.values[position].element_size() > 1}
    if TrialKind.RANDOM_SIGNS in wanted:
        yield from _with_other_signs(example, free - roles.indices - roles.bounded)
    # The recipes scale only the activations, which leaves out a vector next to a matrix.
    rest = free - example.weights - seen.factors - set(activations(example))
    rest = {i for i in rest if is_float(example.values[i]) and example.values[i].itemsize > 1}
    for recipe, factor in _OTHER_SCALES.items():
        if recipe in wanted and rest:
            changes: dict[int, Change] = dict.fromkeys(rest, partial(_scaled, factor=factor))
            yield Target(f"{recipe} in the other inputs", changes, recipe, large=factor > 1)
    if TrialKind.THRESHOLDS in wanted:
        yield from _at_thresholds(example, seen, free)
        if subjects:
            yield from BoundarySearch(example, subjects, generator, seen, free).targets()
    if TrialKind.INDEX_ENDS in wanted:
        ends: dict[int, Change] = {}
        for position in indices & uses.extents.keys():
            extent, *others = sorted(uses.extents[position])
            signed = not others and position not in uses.unsigned
            ends[position] = partial(_at_the_ends, extent=max(extent, 1), signed=signed)
        if ends:
            yield Target(TrialKind.INDEX_ENDS.value, ends, TrialKind.INDEX_ENDS)
    if TrialKind.REPEATED_WRITE in wanted:
        written = [example.values[position] for position in indices & roles.distinct]
        lengths = {len(index) for index in written if index.dim() == 1 and len(index) > 1}
        shapes = {position: example.values[position].shape for position in free}
        rows = [position for position, shape in shapes.items() if shape and shape[0] in lengths]
        if rows:
            kind = TrialKind.REPEATED_WRITE
            yield Target(kind.value, dict.fromkeys(rows, _first_row_twice), kind)


def _may_change(example: Example, roles: IntegerRoles, position: int, value: Any) -> bool:
    if not (is_strided(value) and value.numel()):
        return False
    if not is_integer(value) or position in example.domains:
        return is_integer(value) or is_float(value)
    # A bad index would leave any other device unusable.
    addresses = position in roles.indices or position in roles.bounded
    return position not in roles.fixed and (value.is_cpu or not addresses)


def _with_other_signs(example: Example, free: set[int]) -> Iterator[Target]:
    """Flip the sign of each small input. Neighbours get separate trials, as flips can cancel."""
    small = [i for i in sorted(free) if example.values[i].numel() <= _SMALL]
    small = [i for i in small if not example.values[i].is_complex()]
    small = [i for i in small if example.domains.get(i, (-1, 1))[0] < 0]
    for group in filter(None, (small[turn::_SIGN_TRIALS] for turn in range(_SIGN_TRIALS))):
        changes: dict[int, Change] = {i: partial(_opposite, given=example.values[i]) for i in group}
        others = " and others" if group[1:] else ""
        name = f"the other sign in {example.names[group[0]]}{others}"
        yield Target(name, changes, TrialKind.RANDOM_SIGNS)


def _opposite(values: Tensor, generator: torch.Generator, *, given: Tensor) -> Tensor:
    if values.dtype == torch.bool:
        return ~values
    sizes = values.double().abs()
    if is_integer(values):
        sizes = (sizes + 1).clamp(max=torch.iinfo(values.dtype).max)
    negative = bool((given.detach().double() < 0).all())
    return sizes if negative or not values.dtype.is_signed else -sizes


def _scaled(values: Tensor, generator: torch.Generator, *, factor: float) -> Tensor:
    scaled = values * factor
    return torch.where(scaled.isfinite(), scaled, values)


def _at_thresholds(example: Example, seen: Observations, free: set[int]) -> Iterator[Target]:
    together: dict[int, Change] = {}
    roles, alone, floats = seen.roles, [], []
    for position in sorted(free):
        value = example.values[position]
        limits = [limit for limit in seen.thresholds(position) if _fits(limit, value)]
        if is_float(value) and position in activations(example):
            limits = [limit for limit in limits if limit]  # zeros have a trial of their own
        plant = partial(_planted, distinct=position in roles.distinct)
        # One index that the original rejects would waste the trial for the other values.
        may_be_rejected = position in roles.indices or position in roles.bounded
        if may_be_rejected or value.numel() < len(limits[:_MOST_LIMITS]):
            alone += [(position, limit, partial(plant, limits=[limit])) for limit in limits]
        elif limits:
            together[position] = partial(plant, limits=limits[:_MOST_LIMITS])
            floats += limits if is_float(value) else []
    if together:
        large = any(abs(limit) > _LARGE for limit in floats)
        yield Target(TrialKind.THRESHOLDS.value, together, planted=bool(floats), large=large)
    for position, limit, change in islice(alone, _MOST_ALONE):
        planted = is_float(example.values[position])
        name, large = f"{limit} in {example.names[position]}", planted and abs(limit) > _LARGE
        yield Target(name, {position: change}, planted=planted, large=large)


def _fits(limit: float, tensor: Tensor) -> bool:
    if tensor.dtype == torch.bool or tensor.is_complex():
        return False
    if tensor.is_floating_point():
        return tensor.element_size() > 1
    info = torch.iinfo(tensor.dtype)
    return limit == int(limit) and info.min <= limit <= info.max


def _planted(
    values: Tensor, generator: torch.Generator, *, limits: Sequence[float], distinct: bool
) -> Tensor:
    """Put each limit once in each row. More would make ties, which a sort may break either way."""
    if distinct and not (limits := [limit for limit in limits if not (values == limit).any()]):
        return values.clone()
    rows = values.reshape(-1, values.shape[-1] if values.dim() and not distinct else values.numel())
    height, count = len(rows), min(len(limits), rows.shape[1])
    places = torch.rand(rows.shape, generator=generator, device=rows.device).argsort(1)[:, :count]
    turns = torch.arange(height * count, device=rows.device).view(height, count) % len(limits)
    planted = torch.tensor(limits, dtype=rows.dtype, device=rows.device)[turns]
    return rows.scatter(1, places, planted).view(values.shape)


def _at_the_ends(
    indices: Tensor, generator: torch.Generator, *, extent: int, signed: bool
) -> Tensor:
    """The least index becomes the first and the greatest the last. Distinct ones stay distinct."""
    indices = indices.long() % extent
    last = indices == indices.max()
    moved = torch.where(last, extent - 1, torch.where(indices == indices.min(), 0, indices))
    chosen = torch.rand(indices.shape, generator=generator, device=indices.device) < 0.3
    return torch.where(last | chosen, moved - extent, moved) if signed else moved


def _first_row_twice(values: Tensor, generator: torch.Generator) -> Tensor:
    """Repeat the first row. If the indices and the data both do, either write may win."""
    return torch.cat([values[:1], values[:1], values[2:]])[: len(values)]

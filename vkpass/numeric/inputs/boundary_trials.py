"""Trials that are aimed at one program's landmarks, and at the edges of its indexing."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.inputs.boundaries import BoundarySearch
from vkpass.numeric.inputs.drawing import Change, InputGenerator, activations, is_float
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.indices import IntegerRoles, is_integer
from vkpass.numeric.running.subjects import Subject
from vkpass.numeric.running.thresholds import Landmarks
from vkpass.values.example import Example
from vkpass.values.tensors import is_strided

_OTHER_SCALES = {TrialKind.SMALL: 1e-3, TrialKind.LARGE: 40.0}
_MOST_MARKS = 8
_MOST_ALONE = 6
_LARGE = 16
_SMALL, _SIGN_TRIALS = 8, 4


@dataclass(frozen=True)
class Aim:
    kind: TrialKind
    name: str
    change: Callable[[InputGenerator, list[Any]], list[Any]]
    """Changes freshly drawn values."""
    planted: bool = False
    large: bool = False
    native: bool = False


def aims(
    example: Example,
    wanted: Collection[str],
    roles: IntegerRoles,
    landmarks: Landmarks,
    subjects: Sequence[Subject],
    drawer: Callable[[], InputGenerator],
) -> Iterator[Aim]:
    """`drawer` starts the draw that a search for a boundary changes."""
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
    # The recipes go into the activations, which leaves out a vector beside a matrix.
    rest = free - example.weights - landmarks.factors - set(activations(example))
    rest = {i for i in rest if is_float(example.values[i]) and example.values[i].itemsize > 1}
    for recipe, factor in _OTHER_SCALES.items():
        if recipe in wanted and rest:
            edits: dict[int, Change] = dict.fromkeys(rest, partial(_scaled, factor=factor))
            yield Aim(recipe, f"{recipe} in the other inputs", _editing(edits), large=factor > 1)
    if TrialKind.THRESHOLDS in wanted:
        yield from _at_landmarks(example, roles, landmarks, free)
    if TrialKind.THRESHOLDS in wanted and subjects:
        for point in BoundarySearch(example, subjects, drawer, roles, landmarks, free).points():
            yield Aim(
                TrialKind.THRESHOLDS,
                point.name,
                _editing(point.edits),
                point.on_the_limit,
                point.large,
                point.native,
            )
    if TrialKind.INDEX_ENDS in wanted:
        ends: dict[int, Change] = {}
        for position in indices & landmarks.extents.keys():
            extent, *others = sorted(landmarks.extents[position])
            signed = not others and position not in landmarks.unsigned
            ends[position] = partial(_at_the_ends, extent=max(extent, 1), signed=signed)
        if ends:
            yield Aim(TrialKind.INDEX_ENDS, TrialKind.INDEX_ENDS.value, _editing(ends))
    if TrialKind.REPEATED_WRITE in wanted:
        written = [example.values[position] for position in indices & roles.distinct]
        lengths = {len(index) for index in written if index.dim() == 1 and len(index) > 1}
        shapes = {position: example.values[position].shape for position in free}
        rows = [position for position, shape in shapes.items() if shape and shape[0] in lengths]
        if rows:
            yield Aim(
                TrialKind.REPEATED_WRITE,
                TrialKind.REPEATED_WRITE.value,
                _editing(dict.fromkeys(rows, _first_row_twice)),
            )


def _may_change(example: Example, roles: IntegerRoles, position: int, value: Any) -> bool:
    if not (is_strided(value) and value.numel()):
        return False
    if not is_integer(value) or position in example.domains:
        return is_integer(value) or is_float(value)
    # A bad index would leave any other device unusable.
    addresses = position in roles.indices or position in roles.bounded
    return position not in roles.fixed and (value.is_cpu or not addresses)


def _editing(edits: Mapping[int, Change]) -> Callable[[InputGenerator, list[Any]], list[Any]]:
    return lambda drawer, values: drawer.edited(values, edits)


def _with_other_signs(example: Example, free: set[int]) -> Iterator[Aim]:
    """Random signs may leave a few elements as they were. Apart, as two signs can cancel."""
    small = [i for i in sorted(free) if example.values[i].numel() <= _SMALL]
    small = [i for i in small if not example.values[i].is_complex()]
    small = [i for i in small if example.domains.get(i, (-1, 1))[0] < 0]
    for group in filter(None, (small[turn::_SIGN_TRIALS] for turn in range(_SIGN_TRIALS))):
        edits: dict[int, Change] = {i: partial(_opposite, given=example.values[i]) for i in group}
        others = " and others" if group[1:] else ""
        yield Aim(
            TrialKind.RANDOM_SIGNS,
            f"the other sign in {example.names[group[0]]}{others}",
            _editing(edits),
        )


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


def _at_landmarks(
    example: Example, roles: IntegerRoles, landmarks: Landmarks, free: set[int]
) -> Iterator[Aim]:
    together: dict[int, Change] = {}
    alone, floats = [], []
    for position in sorted(free & landmarks.values.keys()):
        value = example.values[position]
        marks = [mark for mark in landmarks.values[position] if _fits(mark, value)]
        if is_float(value) and position in activations(example):
            marks = [mark for mark in marks if mark]  # zeros have a trial of their own
        plant = partial(_planted, distinct=position in roles.distinct)
        if position in roles.indices or position in roles.bounded:
            # One value that the original refuses would void the trial for the others.
            alone += [(position, mark, partial(plant, marks=[mark])) for mark in marks]
        elif value.numel() < len(marks[:_MOST_MARKS]):  # they do not fit at once
            alone += [(position, mark, partial(plant, marks=[mark])) for mark in marks]
        elif marks:
            together[position] = partial(plant, marks=marks[:_MOST_MARKS])
            floats += marks if is_float(value) else []
    if together:
        large = any(abs(mark) > _LARGE for mark in floats)
        yield Aim(
            TrialKind.THRESHOLDS,
            TrialKind.THRESHOLDS.value,
            _editing(together),
            planted=bool(floats),
            large=large,
        )
    for position, mark, edit in islice(alone, _MOST_ALONE):
        planted = is_float(example.values[position])
        name, large = f"{mark} in {example.names[position]}", planted and abs(mark) > _LARGE
        yield Aim(TrialKind.THRESHOLDS, name, _editing({position: edit}), planted, large)


def _fits(mark: float, tensor: Tensor) -> bool:
    if tensor.dtype == torch.bool or tensor.is_complex():
        return False
    if tensor.is_floating_point():
        return tensor.element_size() > 1
    limits = torch.iinfo(tensor.dtype)
    return mark == int(mark) and limits.min <= mark <= limits.max


def _planted(
    values: Tensor, generator: torch.Generator, *, marks: Sequence[float], distinct: bool
) -> Tensor:
    """Each mark once in each row: more would make ties, which a sort may break either way."""
    if distinct and not (marks := [mark for mark in marks if not (values == mark).any()]):
        return values.clone()
    rows = values.reshape(-1, values.shape[-1] if values.dim() and not distinct else values.numel())
    height, count = len(rows), min(len(marks), rows.shape[1])
    places = torch.rand(rows.shape, generator=generator, device=rows.device).argsort(1)[:, :count]
    turns = torch.arange(height * count, device=rows.device).view(height, count) % len(marks)
    planted = torch.tensor(marks, dtype=rows.dtype, device=rows.device)[turns]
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
    """With the index's row repeated in every input, it does not matter which write wins."""
    return torch.cat([values[:1], values[:1], values[2:]])[: len(values)]

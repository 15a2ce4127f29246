"""The sequence of inputs that two programs are run on."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from vkpass.numeric.inputs.boundary_trials import Aim, aims
from vkpass.numeric.inputs.drawing import InputGenerator, activations, is_float
from vkpass.numeric.inputs.other_sizes import SizeChooser
from vkpass.numeric.inputs.recipes import RECIPES, REDRAWN, Recipe, TrialKind
from vkpass.numeric.inputs.resizing import resized
from vkpass.numeric.running.indices import IntegerRoles, is_integer
from vkpass.numeric.running.subjects import Subject
from vkpass.numeric.running.thresholds import Landmarks
from vkpass.values.example import Example
from vkpass.values.sizes import Assignment, holds

_SPECIALS_ALONE, _NAN_THROUGHOUT = 3, 2


@dataclass(frozen=True)
class Trial:
    kind: TrialKind
    draw: Callable[[int], Sequence[Any]]
    """Draw 0 is the trial itself, and later ones are fresh draws of the same kind."""
    title: str = ""
    audit: bool = False
    large: bool = False
    extreme: bool = False
    finite: bool = True
    new_masks: bool = False
    planted: bool = False
    native: bool = False
    """Both sides round alike, and meet a threshold that a float64 run would miss."""
    resized: bool = False
    broken_guard: Any = None
    """A guard that the pass added, and that these sizes do not meet."""

    @property
    def name(self) -> str:
        return self.title or self.kind.value


def trials(
    example: Example,
    wanted: Collection[str],
    seed: int,
    roles: IntegerRoles,
    landmarks: Landmarks,
    new_guards: Sequence[Any] = (),
    subjects: Sequence[Subject] = (),
) -> Iterator[Trial]:
    """`roles` and `landmarks` are read only after the given inputs have run."""
    first = InputGenerator(example, seed)

    def drawer(name: str, number: int) -> InputGenerator:
        return first.reseeded(hash((seed, number, *name.encode())) % 2**63)

    def given(number: int) -> Sequence[Any]:
        return (
            drawer(TrialKind.GIVEN, number).jittered(example.values) if number else example.values
        )

    def by_recipe(recipe: Recipe, name: str, special: Collection[int] = (), **flags: Any) -> Trial:
        def draw(number: int) -> Sequence[Any]:
            # An infinite factor gives infinity after a sum and NaN before it, so a sound fold of
            # a scale or a weight would show a new NaN.
            factors = landmarks.factors | example.weights
            source = drawer(name, number)
            return source.by_recipe(recipe, roles=roles, special=special, factors=factors)

        return Trial(
            TrialKind.SPECIALS if special else recipe.kind,
            draw,
            name,
            large=recipe.large,
            extreme=recipe.extreme,
            **flags,
        )

    def aimed(aim: Aim) -> Trial:
        def draw(number: int) -> Sequence[Any]:
            source = drawer(TrialKind.THRESHOLDS, number)
            return aim.change(source, source.by_recipe(REDRAWN))

        return Trial(
            aim.kind,
            draw,
            aim.name,
            large=aim.large,
            new_masks=True,
            planted=aim.planted,
            native=aim.native,
        )

    def all_nan(position: int) -> Trial:
        """A few NaNs miss a narrow slice, and what a mask hides."""
        name = f"NaN throughout {example.names[position]}"

        def draw(number: int) -> Sequence[Any]:
            source = drawer(name, number)
            values = source.by_recipe(replace(REDRAWN, integers="redrawn"), roles=roles)
            return source.edited(values, {position: lambda old, _: old * torch.nan})

        return Trial(TrialKind.SPECIALS, draw, name, finite=False)

    def at_sizes(name: str, assignment: Assignment) -> Trial:
        def draw(number: int) -> Sequence[Any]:
            values = resized(example, assignment)
            return drawer(name, number).by_recipe(REDRAWN, values=values)

        broken = next((guard for guard in new_guards if not holds(guard, assignment)), None)
        return Trial(TrialKind.SIZES, draw, name, audit=True, resized=True, broken_guard=broken)

    if TrialKind.GIVEN in wanted:
        yield Trial(TrialKind.GIVEN, given, audit=True)
    if roles.trusts_floats:  # on a GPU, where a new float could send a kernel out of bounds
        unbounded = landmarks.truncated - example.domains.keys()
        example = replace(example, pinned=example.pinned | unbounded)
        first = InputGenerator(example, seed)
    floats = [i for i, value in enumerate(example.values) if is_float(value)]
    integers = {i for i, value in enumerate(example.values) if is_integer(value)}
    has_masks = any(example.values[i].dtype == torch.bool for i in integers)
    for recipe in RECIPES:
        varies = floats or example.domains or (recipe.integers != "kept" and integers - roles.fixed)
        if recipe.integers == "large":
            varies = integers - roles.fixed - roles.indices - roles.bounded
        if recipe.kind in wanted and varies:
            yield by_recipe(
                recipe,
                recipe.kind.value,
                audit=recipe is REDRAWN,
                new_masks=has_masks and recipe.integers != "kept",
            )
    searched = partial(drawer, TrialKind.THRESHOLDS, 0)
    yield from map(aimed, aims(example, wanted, roles, landmarks, subjects, searched))
    if TrialKind.SPECIALS in wanted:
        # One tensor at a time, since a NaN in another could hide a lost one.
        free = [
            i for i in dict.fromkeys([*activations(example), *floats]) if i not in example.domains
        ]
        groups = [[i] for i in free[:_SPECIALS_ALONE]] + [free[_SPECIALS_ALONE:]]
        for group in filter(None, groups):
            where = example.names[group[0]] if len(group) == 1 else "the other inputs"
            yield by_recipe(REDRAWN, f"{TrialKind.SPECIALS} in {where}", group, finite=False)
        yield from map(all_nan, [i for i in activations(example) if i in free][:_NAN_THROUGHOUT])
    if TrialKind.SIZES in wanted and example.sizes:
        chooser = SizeChooser(example, example.sizes, roles)
        chosen = chooser.nearby(new_guards, landmarks.unreached)
        chosen += chooser.far() if TrialKind.FAR_SIZES in wanted else []
        thresholds = (
            chooser.at_thresholds(landmarks, subjects) if TrialKind.FAR_SIZES in wanted else ()
        )
        for choice in (*chooser.across_bounds(landmarks), *thresholds):
            chosen += [] if choice in chosen else [choice]
        for symbol, assignment in chosen:
            name = f"{example.sizes.name(symbol, example.names)} = {assignment[symbol]}"
            yield at_sizes(name, assignment)

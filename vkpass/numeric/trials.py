"""The sequence of inputs that two programs are run on."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import sympy
import torch

from vkpass.capture.example import Example
from vkpass.capture.sizes import Assignment, DynamicSizes, holds
from vkpass.numeric.aiming import Aim, aims
from vkpass.numeric.draw_cache import DrawCache, keep_nothing
from vkpass.numeric.drawing import Drawer, activations, is_float, resized
from vkpass.numeric.indices import IntegerRoles, is_integer
from vkpass.numeric.landmarks import Landmarks
from vkpass.numeric.recipes import (
    FAR_SIZES,
    GIVEN,
    OTHER_MASKS,
    RECIPES,
    REDRAWN,
    SIZES,
    SPECIALS,
    Recipe,
)
from vkpass.numeric.subjects import Subject

_SPECIALS_ALONE, _NAN_THROUGHOUT = 3, 2
_MOST_SIZE_TRIALS = 8
_MOST_FAR_TRIALS = 2
_FAR = 131


@dataclass(frozen=True)
class Trial:
    name: str
    draw: Callable[[int], Sequence[Any]]
    """Draw 0 is the trial itself, and later ones are fresh draws of the same kind."""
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


def trials(
    example: Example,
    wanted: Collection[str],
    seed: int,
    roles: IntegerRoles,
    landmarks: Landmarks,
    new_guards: Sequence[Any] = (),
    cache: DrawCache | None = None,
    subjects: Sequence[Subject] = (),
) -> Iterator[Trial]:
    """`roles` and `landmarks` are read only after the given inputs have run."""
    first = Drawer(example, seed)
    kept = cache.keeper(example, seed, roles) if cache else keep_nothing

    def drawer(name: str, number: int) -> Drawer:
        return first.reseeded(hash((seed, number, *name.encode())) % 2**63)

    def given(number: int) -> Sequence[Any]:
        return drawer(GIVEN, number).jittered(example.values) if number else example.values

    def by_recipe(recipe: Recipe, name: str, special: Collection[int] = (), **flags: Any) -> Trial:
        def draw(number: int) -> Sequence[Any]:
            return drawer(name, number).by_recipe(recipe, roles=roles, special=special)

        return Trial(name, kept(name, draw), large=recipe.large, extreme=recipe.extreme, **flags)

    def aimed(aim: Aim) -> Trial:
        def draw(number: int) -> Sequence[Any]:
            source = drawer(aim.name, number)
            return aim.change(source, source.by_recipe(REDRAWN))

        return Trial(aim.name, draw, large=aim.large, new_masks=True, planted=aim.planted)

    def all_nan(position: int) -> Trial:
        """A few NaNs miss a narrow slice, and what a mask hides."""
        name = f"NaN throughout {example.names[position]}"

        def draw(number: int) -> Sequence[Any]:
            source = drawer(name, number)
            values = source.by_recipe(OTHER_MASKS, roles=roles)
            return source.edited(values, {position: lambda old, _: old * torch.nan})

        return Trial(name, kept(name, draw), finite=False)

    def at_sizes(name: str, assignment: Assignment) -> Trial:
        def draw(number: int) -> Sequence[Any]:
            values = resized(example, assignment)
            return drawer(name, number).by_recipe(REDRAWN, values=values)

        broken = next((guard for guard in new_guards if not holds(guard, assignment)), None)
        return Trial(name, draw, audit=True, resized=True, broken_guard=broken)

    if GIVEN in wanted:
        yield Trial(GIVEN, given, audit=True)
    floats = [i for i, value in enumerate(example.values) if is_float(value)]
    integers = {i for i, value in enumerate(example.values) if is_integer(value)}
    has_masks = any(example.values[i].dtype == torch.bool for i in integers)
    for recipe in RECIPES:
        varies = floats or example.domains or (recipe.integers != "kept" and integers - roles.fixed)
        if recipe.integers == "large":
            varies = integers - roles.fixed - roles.indices - roles.bounded
        if recipe.name in wanted and varies:
            yield by_recipe(
                recipe,
                recipe.name,
                audit=recipe is REDRAWN,
                new_masks=has_masks and recipe.integers != "kept",
            )
    yield from map(aimed, aims(example, wanted, roles, landmarks))
    if SPECIALS in wanted:
        # One tensor at a time, since a NaN in another could hide a lost one.
        free = [
            i for i in dict.fromkeys([*activations(example), *floats]) if i not in example.domains
        ]
        groups = [[i] for i in free[:_SPECIALS_ALONE]] + [free[_SPECIALS_ALONE:]]
        for group in filter(None, groups):
            where = example.names[group[0]] if len(group) == 1 else "the other inputs"
            yield by_recipe(REDRAWN, f"{SPECIALS} in {where}", group, finite=False)
        yield from map(all_nan, [i for i in activations(example) if i in free][:_NAN_THROUGHOUT])
    if SIZES in wanted and example.sizes:
        chosen = _assignments(example, example.sizes, new_guards)
        chosen += _far_assignments(example, example.sizes) if FAR_SIZES in wanted else []
        for symbol, assignment in chosen:
            name = f"{example.sizes.name(symbol, example.names)} = {assignment[symbol]}"
            yield at_sizes(name, assignment)


def _assignments(
    example: Example, sizes: DynamicSizes, new_guards: Sequence[Any]
) -> list[tuple[Any, Assignment]]:
    """Sizes that break a new guard, then a larger one for each symbol, then a smaller one."""
    bounds = {int(n) for guard in new_guards for n in guard.atoms(sympy.Integer)}
    hints = [max(map(abs, bounds)) * 2 + 1] if bounds else []
    hints += [abs(bound) + step for bound in sorted(bounds) for step in (1, -1, 0)]
    tests: list[Callable[[Any, Assignment], bool]] = [
        *[lambda _, values: not all(holds(guard, values) for guard in new_guards)] * 2,
        lambda symbol, values: values[symbol] > sizes.traced[symbol],
        lambda symbol, values: values[symbol] < sizes.traced[symbol],
    ]
    options = {symbol: list(sizes.neighbours(symbol, hints)) for symbol in sizes.symbols}
    chosen: list[tuple[Any, Assignment]] = []
    for test in tests:
        for symbol, candidates in options.items():
            fitting = (v for v in candidates if test(symbol, v) and (symbol, v) not in chosen)
            valid = (values for values in fitting if resized(example, values) is not None)
            chosen += [(symbol, values) for values in islice(valid, 1)]
    return chosen[:_MOST_SIZE_TRIALS]


def _far_assignments(example: Example, sizes: DynamicSizes) -> list[tuple[Any, Assignment]]:
    """Past one tile of most kernels, and a multiple of none."""
    far = (
        (symbol, values)
        for symbol in sizes.symbols
        for values in islice(sizes.neighbours(symbol, [_FAR, _FAR + 1, _FAR + 5]), 1)
        if values[symbol] >= _FAR > sizes.traced[symbol] and resized(example, values) is not None
    )
    return list(islice(far, _MOST_FAR_TRIALS))

"""The sequence of inputs that two programs are run on."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import sympy

from vkpass.capture.example import Example
from vkpass.capture.sizes import Assignment, DynamicSizes, holds
from vkpass.numeric.drawing import Drawer, activations, is_float, resized
from vkpass.numeric.indices import is_integer
from vkpass.numeric.recipes import GIVEN, RECIPES, REDRAWN, SIZES, SPECIALS, Recipe

_SPECIALS_ALONE = 3
_MOST_SIZE_TRIALS = 8


@dataclass(frozen=True)
class Trial:
    name: str
    draw: Callable[[int], Sequence[Any]]
    """Draw 0 is the trial itself, and later ones are fresh draws of the same kind."""
    audit: bool = False
    large: bool = False
    extreme: bool = False
    finite: bool = True
    resized: bool = False
    broken_guard: Any = None
    """A guard that the pass added, and that these sizes do not meet."""


@dataclass
class IntegerRoles:
    """Learnt from the first run, before any trial that redraws an integer."""

    indices: set[int] = field(default_factory=set)
    fixed: set[int] = field(default_factory=set)


def trials(
    example: Example,
    wanted: Collection[str],
    seed: int,
    roles: IntegerRoles,
    new_guards: Sequence[Any] = (),
) -> Iterator[Trial]:
    def drawer(name: str, number: int) -> Drawer:
        return Drawer(example, hash((seed, number, *name.encode())) % 2**63)

    def given(number: int) -> Sequence[Any]:
        return drawer(GIVEN, number).jittered(example.values) if number else example.values

    def by_recipe(recipe: Recipe, name: str, special: Collection[int] = (), **flags: Any) -> Trial:
        def draw(number: int) -> Sequence[Any]:
            return drawer(name, number).by_recipe(
                recipe, indices=roles.indices, fixed=roles.fixed, special=special
            )

        return Trial(name, draw, large=recipe.large, extreme=recipe.extreme, **flags)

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
    for recipe in RECIPES:
        varies = floats or (recipe.integers and integers - roles.fixed) or example.domains
        if recipe.name in wanted and varies:
            yield by_recipe(recipe, recipe.name, audit=recipe is REDRAWN)
    if SPECIALS in wanted:
        # One tensor at a time, since a NaN in another could hide a lost one.
        free = [
            i for i in dict.fromkeys([*activations(example), *floats]) if i not in example.domains
        ]
        groups = [[i] for i in free[:_SPECIALS_ALONE]] + [free[_SPECIALS_ALONE:]]
        for group in filter(None, groups):
            where = example.names[group[0]] if len(group) == 1 else "the other inputs"
            yield by_recipe(REDRAWN, f"{SPECIALS} in {where}", group, finite=False)
    if SIZES in wanted and example.sizes:
        for symbol, assignment in _assignments(example, example.sizes, new_guards):
            name = f"{example.sizes.name(symbol, example.names)} = {assignment[symbol]}"
            yield at_sizes(name, assignment)


def _assignments(
    example: Example, sizes: DynamicSizes, new_guards: Sequence[Any]
) -> list[tuple[Any, Assignment]]:
    """Sizes that break a new guard, then a larger one for each symbol, then a smaller one."""
    bounds = {int(n) for guard in new_guards for n in guard.atoms(sympy.Integer)}
    hints = [abs(bound) + step for bound in sorted(bounds) for step in (1, -1, 0)]
    tests: list[Callable[[Any, Assignment], bool]] = [
        lambda symbol, values: not all(holds(guard, values) for guard in new_guards),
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

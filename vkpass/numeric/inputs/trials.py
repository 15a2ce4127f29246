"""The sequence of inputs that two programs are run on."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from vkpass.numeric.inputs.boundary_trials import targets
from vkpass.numeric.inputs.drawing import Change, InputGenerator, activations, is_float
from vkpass.numeric.inputs.observations import Observations
from vkpass.numeric.inputs.other_sizes import SizeChooser
from vkpass.numeric.inputs.recipes import RECIPES, REDRAWN, Recipe, TrialKind
from vkpass.numeric.inputs.resizing import resized
from vkpass.numeric.running.indices import IntegerRoles, is_integer
from vkpass.numeric.running.subjects import Subject
from vkpass.values.example import Example
from vkpass.values.sizes import Assignment, DynamicSizes, holds

_SPECIALS_ALONE, _NAN_THROUGHOUT = 3, 2
_DRAWS_IN_RANGE = 3


@dataclass(frozen=True)
class Trial:
    kind: TrialKind
    draw: Callable[[int], Sequence[Any]]
    """Draw 0 is the trial itself, and later ones are fresh draws of the same kind."""
    title: str = ""
    """What reports call it, if that says more than its kind."""
    audit: bool = False
    large: bool = False
    extreme: bool = False
    finite: bool = True
    new_masks: bool = False
    planted: bool = False
    """Some float lies exactly on a threshold of the program."""
    native: bool = False
    """Both sides round alike, and meet a threshold that a float64 run would miss."""
    resized: bool = False
    broken_guard: Any = None
    """A guard that the pass added, and that these sizes do not meet."""

    @property
    def name(self) -> str:
        return self.title or self.kind.value


class Trials:
    """The trials for one example. Call `seen.learn` on the first, before asking for the next."""

    def __init__(
        self, example: Example, seed: int, subjects: Sequence[Subject] = (), in_range: bool = False
    ) -> None:
        """With `in_range`, redrawn values and other sizes stay in the range of the given inputs."""
        self._in_range = in_range
        # Until a run shows how an integer input is used, it must keep its values.
        self.seen = Observations(IntegerRoles(fixed=set(range(len(example.values)))))
        self._example, self._seed, self._subjects = example, seed, subjects
        self._first = InputGenerator(example, seed)

    def of(self, wanted: Collection[TrialKind], new_guards: Sequence[Any] = ()) -> Iterator[Trial]:
        if TrialKind.GIVEN in wanted:
            yield Trial(TrialKind.GIVEN, self._given, audit=True)
        example, seen = self._example, self.seen
        if seen.roles.trusts_floats:  # on a GPU, a new float could send a kernel out of bounds
            cast = (seen.reference.truncated | seen.candidate.truncated) - example.domains.keys()
            self._example = example = replace(example, pinned=example.pinned | cast)
            self._first = InputGenerator(example, self._seed)
        recipes = [recipe for recipe in RECIPES if recipe.kind in wanted]
        if self._in_range and REDRAWN in recipes:
            recipes.remove(REDRAWN)
            for number in range(1, _DRAWS_IN_RANGE + 1):
                name = f"fresh inputs {number}, in the given range"
                yield Trial(TrialKind.REDRAWN, partial(self._resampled, name), name, audit=True)
        yield from self._by_recipes(recipes)
        first_draw = partial(self._generator, TrialKind.THRESHOLDS, 0)
        for target in targets(example, wanted, seen, self._subjects, first_draw):
            flags = {"large": target.large, "planted": target.planted, "native": target.native}
            draw = partial(self._changed, TrialKind.THRESHOLDS, REDRAWN, target.changes)
            yield Trial(target.kind, draw, target.name, new_masks=True, **flags)
        if TrialKind.SPECIALS in wanted:
            yield from self._with_specials()
        if TrialKind.SIZES in wanted and example.sizes:
            yield from self._at_other_sizes(
                example.sizes, new_guards, TrialKind.FAR_SIZES in wanted
            )

    def _by_recipes(self, recipes: Iterable[Recipe]) -> Iterator[Trial]:
        """Leaves out a recipe that would change no input."""
        example, roles = self._example, self.seen.roles
        integers = {i for i, value in enumerate(example.values) if is_integer(value)}
        has_masks = any(example.values[i].dtype == torch.bool for i in integers)
        always_varies = example.domains or any(map(is_float, example.values))
        for recipe in recipes:
            redraws = recipe.integers != "kept"
            varies = always_varies or (redraws and integers - roles.fixed)
            if recipe.integers == "large":
                varies = integers - roles.fixed - roles.indices - roles.bounded
            if varies:
                draw = partial(self._drawn, recipe.kind, recipe, ())
                trial = Trial(recipe.kind, draw, large=recipe.large, extreme=recipe.extreme)
                yield replace(trial, audit=recipe is REDRAWN, new_masks=has_masks and redraws)

    def _with_specials(self) -> Iterator[Trial]:
        """One tensor at a time gets NaN, since a NaN from another could hide a lost one."""
        example, kind = self._example, TrialKind.SPECIALS
        floats = [i for i, value in enumerate(example.values) if is_float(value)]
        first = [i for i in activations(example) if i not in example.domains]
        free = first + [i for i in floats if i not in first and i not in example.domains]
        for group in filter(None, [*([i] for i in free[:_SPECIALS_ALONE]), free[_SPECIALS_ALONE:]]):
            name = f"{kind} in {'the other inputs' if group[1:] else example.names[group[0]]}"
            yield Trial(kind, partial(self._drawn, name, REDRAWN, group), name, finite=False)
        # A few NaNs can miss a narrow slice, or lie under a mask.
        recipe = replace(REDRAWN, integers="redrawn")
        for position in first[:_NAN_THROUGHOUT]:
            name = f"NaN throughout {example.names[position]}"
            draw = partial(self._changed, name, recipe, {position: lambda old, _: old * torch.nan})
            yield Trial(kind, draw, name, finite=False)

    def _at_other_sizes(
        self, sizes: DynamicSizes, new_guards: Sequence[Any], far: bool
    ) -> Iterator[Trial]:
        chooser = SizeChooser(self._example, sizes, self.seen)
        chosen = chooser.nearby(new_guards) + (chooser.far() if far else [])
        at_thresholds = chooser.at_thresholds(self._subjects) if far else ()
        for choice in (*chooser.across_bounds(), *at_thresholds):
            chosen += [] if choice in chosen else [choice]
        for symbol, at in chosen:
            name = f"{sizes.name(symbol, self._example.names)} = {at[symbol]}"
            broken = next((guard for guard in new_guards if not holds(guard, at)), None)
            draw = partial(self._resized, name, at)
            yield Trial(TrialKind.SIZES, draw, name, audit=True, resized=True, broken_guard=broken)

    def _generator(self, salt: str, number: int) -> InputGenerator:
        """`salt` gives each trial its own values, whichever other trials run."""
        return self._first.reseeded(hash((self._seed, number, *salt.encode())) % 2**63)

    def _given(self, number: int) -> Sequence[Any]:
        values = self._example.values
        return self._generator(TrialKind.GIVEN, number).jittered(values) if number else values

    def _drawn(self, salt: str, recipe: Recipe, special: Collection[int], number: int) -> list[Any]:
        # An infinite factor gives infinity if applied after a sum and NaN if applied before it,
        # so a sound fold of a scale or a weight would show a new NaN.
        factors, roles = self.seen.factors | self._example.weights, self.seen.roles
        generator = self._generator(salt, number)
        return generator.by_recipe(recipe, roles=roles, special=special, factors=factors)

    def _changed(
        self, salt: str, recipe: Recipe, changes: Mapping[int, Change], number: int
    ) -> list[Any]:
        generator = self._generator(salt, number)
        return generator.edited(generator.by_recipe(recipe, roles=self.seen.roles), changes)

    def _resampled(self, salt: str, number: int) -> list[Any]:
        return self._generator(salt, number).resampled(self.seen.roles)

    def _resized(self, salt: str, at: Assignment, number: int) -> Any:
        if self._in_range:
            return resized(replace(self._example, values=self._resampled(salt, number)), at)
        return self._generator(salt, number).by_recipe(REDRAWN, values=resized(self._example, at))

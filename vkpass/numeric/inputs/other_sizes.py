"""Choose which other values of the dynamic sizes to try."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice, product
from typing import Any

import sympy
import torch

from vkpass.numeric.inputs.observations import Observations
from vkpass.numeric.inputs.resizing import resized
from vkpass.numeric.inputs.root_finding import crossing
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.decisions import Decision, changed, moved
from vkpass.numeric.running.indices import is_integer
from vkpass.numeric.running.subjects import Subject
from vkpass.values.example import Example
from vkpass.values.sizes import Assignment, DynamicSizes, SymbolicLayout, holds
from vkpass.values.tensors import tensors_in

_MOST_SIZE_TRIALS = 8
_MOST_FAR_TRIALS = 2
_FAR = 131
_STRIDE = 32  # keeps a size divisible by what a view may need
_MOST_SHARED, _MOST_THRESHOLDS = 2, 3
# Attention needs memory quadratic in a size, so only a changed bound is worth a large size.
_LARGEST_SHARED, _LARGEST_CHANGED = 300, 2040

Choice = tuple[Any, Assignment]
"""The symbol that changes, and the values of all."""


class SizeChooser:
    def __init__(self, example: Example, sizes: DynamicSizes, seen: Observations) -> None:
        self._example, self._sizes, self._seen, roles = example, sizes, seen, seen.roles
        self._trusted = [
            position
            for position in roles.fixed - example.domains.keys()
            if is_integer(example.values[position]) and example.values[position].element_size() > 1
        ]
        self._trusts_floats = roles.trusts_floats
        self._on_cpu = all(tensor.is_cpu for tensor in tensors_in(list(example.values)))

    def nearby(self, new_guards: Sequence[Any]) -> list[Choice]:
        """Sizes that break a new guard, then a larger one for each symbol, then a smaller one."""
        sizes = self._sizes
        bounds = {int(n) for guard in new_guards for n in guard.atoms(sympy.Integer)}
        hints = [max(map(abs, bounds)) * 2 + 1] if bounds else []
        hints += [abs(bound) + step for bound in sorted(bounds) for step in (1, -1, 0)]
        tests: list[Callable[[Any, Assignment], bool]] = [
            *[lambda _, values: not all(holds(guard, values) for guard in new_guards)] * 2,
            lambda symbol, values: values[symbol] > sizes.traced[symbol],
            lambda symbol, values: values[symbol] < sizes.traced[symbol],
        ]
        options = {symbol: list(sizes.neighbours(symbol, hints)) for symbol in sizes.symbols}
        chosen: list[Choice] = []
        for test in tests:
            for symbol, candidates in options.items():
                fitting = (v for v in candidates if test(symbol, v) and (symbol, v) not in chosen)
                chosen += [(symbol, values) for values in islice(filter(self._runs, fitting), 1)]
        # A custom op may need two sizes to be equal, which its fake does not have to say.
        together = [c for c in sizes.moved_together([2, _FAR]) if self._runs(c[1])]
        chosen = chosen[:_MOST_SIZE_TRIALS] + together[:_MOST_FAR_TRIALS]
        for guard in new_guards:
            can_break = not all(holds(guard, v) for values in options.values() for v in values)
            if can_break and all(holds(guard, values) for _, values in chosen):
                self._seen.unreached.append(
                    f"the pass assumed {guard}, and no size that breaks it could be tried; "
                    "give the size a range with mark_dynamic, or make it static"
                )
        return chosen

    def far(self) -> list[Choice]:
        """Sizes that are larger than one tile of most kernels, and no multiple of a tile."""
        sizes = self._sizes
        far = (
            (symbol, values)
            for symbol in sizes.symbols
            for values in islice(sizes.neighbours(symbol, [_FAR, _FAR + 1, _FAR + 5]), 1)
            if values[symbol] >= _FAR > sizes.traced[symbol] and self._runs(values)
        )
        return list(islice(far, _MOST_FAR_TRIALS))

    def across_bounds(self) -> Iterator[Choice]:
        """Sizes on the other side of the bound of a slice or a triangle."""
        old, new, shared = self._seen.reference.bounds, self._seen.candidate.bounds, 0
        # A size beyond one bound is also beyond the smaller ones.
        cuts = [guard for bound, _ in {*old, *new} for guard in self._sizes.guards_at(bound)]
        for bound, extent in sorted({*old, *new}):
            is_changed = ((bound, extent) in old) != ((bound, extent) in new)
            if not is_changed and (bound > _LARGEST_SHARED or shared >= _MOST_SHARED):
                continue
            counts = self._sizes.piece_counts() if is_changed and bound > extent else []
            wanted = list(self._across(bound, extent, [*cuts, *counts]))
            chosen = [(s, v) for s, v in wanted if v[s] <= _LARGEST_CHANGED and self._runs(v)]
            shared += bool(chosen) and not is_changed
            yield from chosen
            if wanted and not chosen and is_changed:
                self._seen.unreached.append(self._why_unreached(bound, wanted[0][0]))

    def _across(self, bound: int, extent: int, cuts: Sequence[Any]) -> Iterator[Choice]:
        sizes, guards = self._sizes, self._sizes.guards_at(bound)
        loose = sizes if sizes.guards_are_checked else sizes.without(cuts)
        if guards and not sizes.guards_are_checked:
            for symbol in sizes.symbols:
                options = loose.neighbours(symbol, [bound + 2, bound + 1, bound * 2, bound - 1])
                beyond = (v for v in options if not all(holds(guard, v) for guard in guards))
                yield from ((symbol, values) for values in islice(beyond, 1))
        elif bound > extent:
            for symbol in (symbol for symbol in sizes.symbols if sizes.traced[symbol] == extent):
                options = loose.neighbours(symbol, [bound + 2, bound * 2])
                yield from ((symbol, v) for v in islice(options, 1) if v[symbol] > bound)

    def at_thresholds(self, subjects: Sequence[Subject]) -> Iterator[Choice]:
        """Sizes at which a value that no input affects, such as a position, meets its limit."""
        sides = self._seen.decisions
        for subject, ours, theirs in zip(subjects, sides, sides[::-1], strict=False):
            shifted, different = moved(ours, theirs), set(changed(ours, theirs))
            first_with = {
                decision.cut: number
                for number, decision in reversed(list(enumerate(ours)))
                if not decision.sources and decision.is_one_sided and decision.cut.tie is not None
                if number in different or ours is sides[0]
            }
            numbers = sorted(first_with.values(), key=lambda number: number not in different)
            run = cache(partial(self._decisions_at, subject))
            for number, symbol in product(numbers[:_MOST_THRESHOLDS], self._sizes.symbols):
                largest = _LARGEST_CHANGED if number in different else _LARGEST_SHARED
                found = self._meeting(partial(run, symbol), number, ours[number], symbol, largest)
                yield from ((symbol, values) for values in found or ())
                if found == [] and number in shifted:
                    self._seen.unreached.append(self._why_unreached(ours[number].cut.limit, symbol))

    def _meeting(
        self,
        run: Callable[[int], Sequence[Decision]],
        number: int,
        decision: Decision,
        symbol: Any,
        largest: int,
    ) -> list[Assignment] | None:
        """The sizes at and next to the one that meets the limit. None if no size can meet it."""
        limit, traced = decision.cut.limit, self._sizes.traced[symbol]
        extreme = torch.max if decision.operand.max() < limit else torch.min

        def miss(size: float) -> float:
            made = run(int(size))[number:]
            same = made and made[0].cut == decision.cut
            return float(extreme(made[0].operand)) - limit if same else math.nan

        known: dict[float, float] = {traced: float(extreme(decision.operand)) - limit}
        known[traced + _STRIDE] = miss(traced + _STRIDE)
        slope = (known[traced + _STRIDE] - known[traced]) / _STRIDE
        estimate = traced - known[traced] / slope if slope else math.nan
        if not 2 <= estimate < math.inf:
            return None
        if not any(self._at(symbol, round(estimate) + step) for step in range(_STRIDE)):
            return None  # the sizes that are allowed end before it
        if estimate > largest:
            return []
        ceiling = min(2 * estimate + traced, largest)
        found = crossing(
            miss, known, lambda n: n if math.isnan(n) else int(min(max(n, 2), ceiling))
        )
        around = (self._at(symbol, int(size) + step) for size in found[-1:] for step in (-1, 0, 1))
        return [values for values in around if values and self._runs(values)]

    def _at(self, symbol: Any, size: int) -> Assignment | None:
        values = next(self._sizes.neighbours(symbol, [size]), None)
        return values if values and values[symbol] == size else None

    def _decisions_at(self, subject: Subject, symbol: Any, size: int) -> Sequence[Decision]:
        values = self._at(symbol, size)
        inputs = resized(self._example, values) if values and self._is_safe(values) else None
        return () if inputs is None else subject.run(inputs, Conditions(audit=True)).uses.decisions

    def _why_unreached(self, bound: float, symbol: Any) -> str:
        name = self._sizes.name(symbol, self._example.names)
        return (
            f"a bound at {bound:g} has changed, and {name} could not be tried beyond it; "
            "give inputs of such a size, or make that size static"
        )

    def _runs(self, values: Assignment) -> bool:
        return self._is_safe(values) and resized(self._example, values) is not None

    def _is_safe(self, values: Assignment) -> bool:
        """A kernel does not check its indices, and a bad one leaves a GPU unusable.

        Indices are safe only if they are the given ones, and nothing that they address shrinks.
        """
        sizes = self._sizes
        if self._on_cpu or not (self._trusted or self._trusts_floats):
            return True
        layouts = (sizes.inputs[position] for position in self._trusted)
        return all(values[symbol] >= sizes.traced[symbol] for symbol in sizes.symbols) and all(
            layout.at(values) == layout.at(sizes.traced)
            for layout in layouts
            if isinstance(layout, SymbolicLayout)
        )

"""The other values of the dynamic sizes that are tried."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import sympy

from vkpass.capture.example import Example
from vkpass.capture.sizes import Assignment, DynamicSizes, SymbolicLayout, holds
from vkpass.capture.tensors import tensors_in
from vkpass.numeric.decisions import Decision, moved
from vkpass.numeric.drawing import resized
from vkpass.numeric.indices import IntegerRoles, is_integer
from vkpass.numeric.landmarks import Landmarks

_MOST_SIZE_TRIALS = 8
_MOST_FAR_TRIALS = 2
_FAR = 131
_MOST_SHARED_BOUNDS = 2
# Attention makes the square of a size, so only a bound that has changed is worth a large one.
_LARGEST_SHARED, _LARGEST_CHANGED = 300, 2100

Choice = tuple[Any, Assignment]
"""The symbol that changes, and the values of all."""


class SizeChooser:
    def __init__(self, example: Example, sizes: DynamicSizes, roles: IntegerRoles) -> None:
        self._example, self._sizes = example, sizes
        self._trusted = [
            position
            for position in roles.fixed - example.domains.keys()
            if is_integer(example.values[position]) and example.values[position].element_size() > 1
        ]
        self._trusts_floats = roles.trusts_floats
        self._on_cpu = all(tensor.is_cpu for tensor in tensors_in(list(example.values)))

    def nearby(self, new_guards: Sequence[Any], unreached: list[str]) -> list[Choice]:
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
        chosen = chosen[:_MOST_SIZE_TRIALS]
        for guard in new_guards:
            can_break = not all(holds(guard, v) for values in options.values() for v in values)
            if can_break and all(holds(guard, values) for _, values in chosen):
                unreached.append(
                    f"the pass assumed {guard}, and no size that breaks it could be tried; "
                    "give the size a range with mark_dynamic, or make it static"
                )
        return chosen

    def far(self) -> list[Choice]:
        """Past one tile of most kernels, and a multiple of none."""
        sizes = self._sizes
        far = (
            (symbol, values)
            for symbol in sizes.symbols
            for values in islice(sizes.neighbours(symbol, [_FAR, _FAR + 1, _FAR + 5]), 1)
            if values[symbol] >= _FAR > sizes.traced[symbol] and self._runs(values)
        )
        return list(islice(far, _MOST_FAR_TRIALS))

    def across_bounds(self, landmarks: Landmarks) -> Iterator[Choice]:
        """Sizes on the other side of a slice's bound, or of a threshold on positions."""
        old, new = landmarks.reference_bounds, landmarks.candidate_bounds
        decisions = landmarks.reference_decisions, landmarks.candidate_decisions
        shifted = {decisions[0][number].cut for number in moved(*decisions)}
        limits = [
            {(abs(int(d.cut.limit)), None) for d in side if _is_beyond_positions(d)}
            for side in decisions
        ]
        shared = 0
        for bound, extent in sorted({*old, *new, *limits[0], *limits[1]}, key=lambda b: b[0]):
            key = bound, extent
            is_changed = (key in old or key in limits[0]) != (key in new or key in limits[1])
            if not is_changed and (bound > _LARGEST_SHARED or shared >= _MOST_SHARED_BOUNDS):
                continue
            wanted = list(self._across(bound, extent))
            chosen = [c for c in wanted if c[1][c[0]] <= _LARGEST_CHANGED and self._runs(c[1])]
            shared += bool(chosen) and not is_changed
            yield from chosen
            matters = extent is not None or any(abs(cut.limit) == bound for cut in shifted)
            if wanted and not chosen and is_changed and matters:
                name = self._sizes.name(wanted[0][0], self._example.names)
                landmarks.unreached.append(
                    f"a bound at {bound} has changed, and {name} could not be tried on the other "
                    "side of it; give inputs of such a size, or make that size static"
                )

    def _across(self, bound: int, extent: int | None) -> Iterator[Choice]:
        """`extent` is the size of the dimension that the bound applies to, if that is known."""
        sizes, guards = self._sizes, self._sizes.guards_at(bound)
        if guards and not sizes.guards_are_checked:
            loose = sizes.without(guards)
            for symbol in sizes.symbols:
                options = loose.neighbours(symbol, [bound + 2, bound + 1, bound * 2, bound - 1])
                beyond = (v for v in options if not all(holds(guard, v) for guard in guards))
                yield from ((symbol, values) for values in islice(beyond, 1))
        elif extent is None or bound > extent:
            for symbol in sizes.symbols:
                if sizes.traced[symbol] == extent or (not extent and sizes.traced[symbol] <= bound):
                    options = sizes.neighbours(symbol, [bound + 2, bound * 2])
                    yield from ((symbol, v) for v in islice(options, 1) if v[symbol] > bound)

    def _runs(self, values: Assignment) -> bool:
        return self._is_safe(values) and resized(self._example, values) is not None

    def _is_safe(self, values: Assignment) -> bool:
        """A kernel trusts its indices, and one that is out of range leaves a GPU unusable.

        They stay valid only if they are the given ones, and nothing that they address shrinks.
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


def _is_beyond_positions(decision: Decision) -> bool:
    """True for a limit that values such as those of `arange` reach only at a larger size."""
    if decision.sources:
        return False
    return bool((decision.operand.abs() < abs(decision.cut.limit)).all())

"""Inputs that bring a computed operand to the boundary of a decision.

A search changes one input along a line, and watches one element of the operand. The other inputs
get simple values, so that the arithmetic is exact and the boundary itself can be hit.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from vkpass.capture.example import Example
from vkpass.capture.tensors import is_plain, same_bits
from vkpass.numeric.conditions import Conditions, Outcome
from vkpass.numeric.decisions import Cut, Decision, changed, moved
from vkpass.numeric.drawing import Drawer, Edit, activations
from vkpass.numeric.indices import IntegerRoles, is_integer
from vkpass.numeric.landmarks import Landmarks
from vkpass.numeric.recipes import REDRAWN
from vkpass.numeric.root_finding import crossing
from vkpass.numeric.subjects import Subject

# How many decisions are searched for, and how many runs all of those searches may take.
_MOVED, _CHANGED, _ONE_SIDED = (8, 400), (4, 60), (3, 16)
_MOST_INPUTS = 3
_ROUNDINGS = 4
"""Within this many roundings of a limit, either outcome is right."""
_LARGE = 16

Line = Callable[[Tensor, float], Tensor]
"""Gets the simple values of an input and a number, and returns the values to try."""


def _with_element(index: int) -> Line:
    def line(values: Tensor, number: float) -> Tensor:
        flat = values.flatten().clone()
        flat[index] = number
        return flat.view(values.shape)

    return line


def _everywhere(values: Tensor, number: float) -> Tensor:
    return torch.full_like(values, number)


def _leading(values: Tensor, count: float) -> Tensor:
    """The first `count` elements are true or positive, for an operand that counts them."""
    chosen = torch.arange(values.numel(), device=values.device).view(values.shape) < count
    return chosen if values.dtype == torch.bool else torch.where(chosen, 1, -1).to(values.dtype)


_FIRST, _LAST = _with_element(0), _with_element(-1)


def _powers_of_two(values: Tensor) -> Tensor:
    return values if is_integer(values) else values.sign() * values.abs().log2().round().exp2()


_BASES: tuple[Callable[[Tensor], Tensor], ...] = (_powers_of_two, torch.zeros_like, torch.ones_like)


@dataclass(frozen=True)
class Point:
    """Inputs at or beside a boundary."""

    name: str
    edits: dict[int, Edit]
    on_the_limit: bool = False
    native: bool = False
    large: bool = False


@dataclass(frozen=True)
class _Goal:
    side: int
    number: int
    """Its place among the decisions of that side."""
    decision: Decision
    other_cut: Cut | None = None
    """Where the other side cuts the same operand."""

    def separates(self, decision: Decision) -> bool:
        """True if the two cuts disagree on this operand."""
        cuts = self.decision.cut, self.other_cut or self.decision.cut
        return not torch.equal(*(cut.outcomes(decision.operand) for cut in cuts))


class BoundarySearch:
    def __init__(
        self,
        example: Example,
        subjects: Sequence[Subject],
        drawer: Callable[[], Drawer],
        roles: IntegerRoles,
        landmarks: Landmarks,
        free: Collection[int],
    ) -> None:
        """`drawer` starts the same draw each time. Only the `free` inputs may change."""
        self._example, self._subjects, self._drawer = example, subjects, drawer
        self._roles, self._landmarks, self._free = roles, landmarks, free
        self._addresses = roles.indices | roles.bounded
        self._runs_left = 0
        self._reached = False

    def points(self) -> Iterator[Point]:
        for goals, (most, runs) in zip(self._goals(), (_MOVED, _CHANGED, _ONE_SIDED), strict=True):
            for number, goal in enumerate(goals):
                self._reached = goal.other_cut is None or goal.separates(goal.decision)
                if number < most:
                    self._runs_left = runs // min(len(goals), most)
                    yield from self._search(goal)
                if not self._reached and goal.decision.sources.isdisjoint(self._example.domains):
                    self._landmarks.unreached.append(self._why_unreached(goal))

    def _goals(self) -> list[list[_Goal]]:
        """The decisions that were moved, those that changed otherwise, and the one-sided rest."""
        sides = self._landmarks.reference_decisions, self._landmarks.candidate_decisions
        groups: list[dict[object, _Goal]] = [{}, {}, {}]
        for side, (ours, theirs) in enumerate((sides, sides[::-1])):
            other_cuts, different = moved(ours, theirs), set(changed(ours, theirs))
            for number, decision in enumerate(ours):
                planted = decision.direct and decision.sources.issubset(self._free)
                if not decision.sources or (planted and decision.is_integer):
                    continue
                goal, cut = _Goal(side, number, decision, other_cuts.get(number)), decision.cut
                if goal.other_cut:  # layers that repeat a decision are searched once
                    groups[0].setdefault(frozenset({cut, goal.other_cut}), goal)
                elif number in different and (cut.tie is not None or _is_new(cut, theirs)):
                    groups[1].setdefault((cut, side if decision.right is None else 0), goal)
                elif not (side or planted or cut.tie is None) and _is_one_sided(decision):
                    groups[2].setdefault(cut, goal)
        return [list(group.values()) for group in groups]

    def _why_unreached(self, goal: _Goal) -> str:
        names = [self._example.names[position] for position in sorted(goal.decision.sources)]
        return (
            f"a threshold at {goal.decision.cut.limit:g} has moved, and no input was found that "
            f"reaches it; give inputs that do, or a domain for {', '.join(names[:_MOST_INPUTS])}"
        )

    def _search(self, goal: _Goal) -> Iterator[Point]:
        """Stop at the first base and input that hit the boundary, from both ends of that input."""
        example, focus = self._example, activations(self._example)
        movable = goal.decision.sources.intersection(self._free)
        # Only the original can say which values a custom op takes.
        movable -= self._roles.bounded if goal.side else set()
        ranked = sorted(movable, key=lambda i: (i in example.weights, i not in focus, i))
        beside = False
        for simple, position in product(_BASES, ranked[:_MOST_INPUTS]):
            base, hit = self._base(simple, movable), False
            for line in self._lines(position):
                if hit and line is not _LAST:
                    break
                found, exact = self._along(goal, base, position, line)
                yield from found if exact or not beside else ()
                hit, beside = hit or exact, beside or bool(found)
            if hit or self._runs_left <= 0:
                return

    def _base(
        self, simple: Callable[[Tensor], Tensor], movable: Collection[int]
    ) -> dict[int, Tensor]:
        values = self._drawer().by_recipe(REDRAWN)
        base = {}
        for position in movable:
            value = values[position]
            kept = position in self._example.weights or position in self._addresses
            wide = value if is_integer(value) else value.double()
            base[position] = (_powers_of_two if kept else simple)(wide).to(value.dtype)
        return base

    def _lines(self, position: int) -> list[Line]:
        value = self._example.values[position]
        if value.dtype == torch.bool:
            return [_leading]
        if value.is_complex() or (value.is_floating_point() and value.element_size() == 1):
            return []
        if value.numel() == 1:
            return [_FIRST]
        return [_FIRST, _LAST, *(() if position in self._addresses else (_everywhere, _leading))]

    def _along(
        self, goal: _Goal, base: dict[int, Tensor], position: int, line: Line
    ) -> tuple[list[Point], bool]:
        """The points that one line gives, and whether one of them is what the search was for."""
        value, seen = base[position], {}
        whole = line is _leading or is_integer(value)

        def edits(number: float) -> dict[int, Edit]:
            tensors = {**base, position: line(value, number)}
            return {i: _replacing(tensor) for i, tensor in tensors.items()}

        def run(number: float) -> Decision | None:
            if number not in seen:
                seen[number] = self._run(goal.side, edits(number)) if self._runs_left > 0 else None
                self._runs_left -= 1
            return _decision_in(seen[number], goal)

        nearest = self._rounding(position, line)
        starts = [nearest(n) for n in ((0, math.inf) if line is _leading else (1, 2))]
        if starts[0] == starts[1]:
            starts = [nearest(-math.inf), nearest(math.inf)]
        first, second = map(run, starts)
        for far in (_LARGE**2, -(_LARGE**2)):  # a maximum, say, ignores a small element
            if first and second and first.fingerprint == second.fingerprint:
                second = run(nearest(far))
        if not (first and second and len(first.operand) == len(second.operand)):
            return [], False
        responding = ((first.operand - second.operand).abs() > 0).nonzero()
        if not len(responding):
            return [], False
        element, size = int(responding[-1 if line is _LAST else 0]), len(first.operand)

        def solve(target: float, tolerance: float = 0.0) -> list[float]:
            def miss(number: float) -> float:
                decision = run(number)
                valid = decision is not None and len(decision.operand) == size
                return float(decision.operand[element]) - target if decision and valid else math.nan

            return crossing(miss, {n: miss(n) for n in list(seen)}, nearest, tolerance)

        limit = goal.decision.cut.limit
        other = goal.other_cut.limit if goal.other_cut else limit
        between = other != limit and not goal.decision.is_integer
        numbers = solve((limit + other) / 2, abs(limit - other) / 4) if between else solve(limit)
        exact = len(numbers) == 1
        if goal.decision.is_integer and exact:
            numbers += solve(limit - 1) + (solve(limit + 1) if not goal.decision.cut.tie else [])
        elif numbers and not whole and not goal.other_cut and (at := run(numbers[0])):
            scale = max(float(at.magnitude[element]), float(at.operand.abs().nanmedian()))
            clear = 4 * _ROUNDINGS * _epsilon(seen[numbers[0]]) * (scale or 1.0)
            numbers = numbers[:exact] + [
                n for side in (clear, -clear) for n in solve(limit + side, clear / 2)[: exact or 1]
            ]
        points = []
        for number in dict.fromkeys(numbers):
            decision, outcome = run(number), seen[number]
            if decision is None or outcome is None or self._repeats_an_index(position, outcome):
                continue
            name = f"{self._example.names[position]} where a value meets {limit:g}"
            point = Point(name, edits(number), large=not whole and abs(number) > _LARGE)
            if goal.separates(decision):
                self._reached = exact = True
                native = not decision.is_integer and self._agree(edits(starts[0]))
                points.append(replace(point, on_the_limit=True, native=native))
            elif not self._rounding_decides(goal.side, outcome, point.edits):
                points.append(replace(point, on_the_limit=exact and number == numbers[0]))
        return points, bool(points) and exact and self._reached

    def _rounding(self, position: int, line: Line) -> Callable[[float], float]:
        """The nearest number that a line may put into this input."""
        value = self._example.values[position]
        if line is _leading:
            low, high = 0.0, float(value.numel())
        else:
            info = (torch.iinfo if is_integer(value) else torch.finfo)(value.dtype)
            lowest, highest = self._example.domains.get(position, (-math.inf, math.inf))
            share = 1 if is_integer(value) else 8  # overflow has trials of its own
            low = max(info.min / share, lowest, -(2.0**44))
            high = min(info.max / share, highest, 2.0**44)

        def nearest(number: float) -> float:
            if math.isnan(number):
                return number
            number = min(max(number, low), high)
            if line is _leading or is_integer(value):
                return round(number)
            return float(torch.tensor(number, dtype=value.dtype, device="cpu"))

        return nearest

    def _run(self, side: int, edits: dict[int, Edit]) -> Outcome | None:
        drawer = self._drawer()
        values = drawer.edited(drawer.by_recipe(REDRAWN), edits)
        outcome = self._subjects[side].run(values, Conditions(audit=True))
        return outcome if outcome.error is None else None

    def _repeats_an_index(self, position: int, outcome: Outcome) -> bool:
        given, tried = self._example.values[position], outcome.inputs[position]
        return position in self._roles.distinct and len(tried.unique()) < len(given.unique())

    def _agree(self, edits: dict[int, Edit]) -> bool:
        """True if both sides return the same bits."""
        old, new = (self._run(side, edits) for side in (0, 1))
        if old is None or new is None or old.outputs.keys() != new.outputs.keys():
            return False
        pairs = ((value, new.outputs[label]) for label, value in old.outputs.items())
        return all(is_plain(b) and same_bits(a, b) for a, b in pairs if is_plain(a))

    def _rounding_decides(self, side: int, outcome: Outcome, edits: dict[int, Edit]) -> bool:
        """True if an operand that the sides compute differently just misses its limit."""
        if (other := self._run(1 - side, edits)) is None:
            return False
        sides = outcome.landmarks.decisions, other.landmarks.decisions
        rounding = _ROUNDINGS * max(_epsilon(outcome), _epsilon(other))
        for ours, theirs in (sides, sides[::-1]):
            for decision in (ours[number] for number in changed(ours, theirs)):
                if decision.is_integer or decision.cut.tie is None:
                    continue
                gap = (decision.operand - decision.cut.limit).abs()
                scale = decision.magnitude.clamp(min=float(decision.operand.abs().nanmedian()))
                if ((gap > 0) & (gap <= rounding * scale)).any():
                    return True
        return False


def _replacing(tensor: Tensor) -> Edit:
    """The target of an edit leaves out the repeats of an expanded tensor."""
    return lambda target, _: tensor[tuple(slice(size) for size in target.shape)]


def _decision_in(outcome: Outcome | None, goal: _Goal) -> Decision | None:
    """None if the run failed, or took another path."""
    made = outcome.landmarks.decisions[goal.number :][:1] if outcome else []
    return made[0] if made and made[0].cut == goal.decision.cut else None


def _is_new(cut: Cut, theirs: Sequence[Decision]) -> bool:
    return not any(cut.matches(decision.cut) for decision in theirs)


def _is_one_sided(decision: Decision) -> bool:
    return len(decision.cut.outcomes(decision.operand).unique()) == 1


def _epsilon(outcome: Outcome | None) -> float:
    """The rounding of the coarsest arithmetic in a run."""
    calls = (call for calls in outcome.dtypes.values() for call in calls) if outcome else ()
    floats = {d for call in calls for d in call if d.is_floating_point and d.itemsize > 1}
    return max((torch.finfo(dtype).eps for dtype in floats), default=0.0)

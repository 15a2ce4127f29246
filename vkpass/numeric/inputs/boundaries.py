"""Search for inputs that bring a computed operand to the limit that it is compared with.

A search changes one input along a line, and follows one element of the operand. The other inputs
get simple values, so that the arithmetic is exact and the limit itself can be hit.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product

import torch
from torch import Tensor

from vkpass.numeric.inputs.drawing import Change, InputGenerator, activations
from vkpass.numeric.inputs.observations import Observations
from vkpass.numeric.inputs.recipes import REDRAWN, TrialKind
from vkpass.numeric.inputs.root_finding import crossing
from vkpass.numeric.inputs.search_lines import BASES, Line, lines_through, powers_of_two
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.decisions import Cut, Decision, changed, moved
from vkpass.numeric.running.indices import is_integer
from vkpass.numeric.running.subjects import Subject
from vkpass.values.example import Example
from vkpass.values.tensors import is_strided, same_bits

# For each group of `_goals`: how many decisions to search for, and how many runs they may take.
_MOVED, _CHANGED, _ONE_SIDED = (8, 400), (4, 96), (3, 16)
_MOST_INPUTS = 3
_ROUNDINGS = 4
"""Within this many roundings of a limit, either outcome is right."""
_LARGE, _FAR = 1e4, 256


@dataclass(frozen=True)
class Target:
    """How to turn redrawn values into the inputs of one trial. The flags are those of `Trial`."""

    name: str
    changes: Mapping[int, Change]
    kind: TrialKind = TrialKind.THRESHOLDS
    planted: bool = False
    large: bool = False
    native: bool = False


@dataclass(frozen=True)
class _Goal:
    """A decision whose limit a search tries to reach."""

    side: int
    number: int
    """Its index among the decisions of that side."""
    decision: Decision
    other_cut: Cut | None = None
    """The other side's cut for the same operand, if the pass moved it."""

    def separates(self, decision: Decision) -> bool:
        """True if the two cuts disagree on this operand."""
        cuts = self.decision.cut, self.other_cut or self.decision.cut
        return not torch.equal(*(cut.outcomes(decision.operand) for cut in cuts))


class _LineSearch:
    """Runs one side at targets of one line, and follows one element of a goal's operand."""

    def __init__(
        self,
        goal: _Goal,
        base: dict[int, Tensor],
        position: int,
        line: Line,
        run: Callable[[dict[int, Change]], Outcome | None],
    ) -> None:
        self.goal, self.position, self.line = goal, position, line
        self._base, self._run = base, run
        self._seen: dict[float, Decision | None] = {}
        self.rounding = 0.0
        self._element = self._length = 0

    def changes(self, number: float) -> dict[int, Change]:
        tensors = {**self._base, self.position: self.line.at(number)}
        return {position: _replacing(tensor) for position, tensor in tensors.items()}

    def decision(self, number: float) -> Decision | None:
        """None if the run failed, or took another path."""
        if number not in self._seen:
            outcome = self._run(self.changes(number))
            made = outcome.uses.decisions[self.goal.number :] if outcome else []
            self._seen[number] = made[0] if made and made[0].cut == self.goal.decision.cut else None
            self.rounding = max(self.rounding, _rounding(outcome))
        return self._seen[number]

    def numbers(self) -> tuple[list[float], bool]:
        """The points on the line that are worth a trial, and whether the first is an exact hit."""
        if not self._choose_element():
            return [], False
        decision, other_cut = self.goal.decision, self.goal.other_cut
        limit = decision.cut.limit
        if other_cut and other_cut.limit != limit and not decision.is_integer:
            found = self._solve((limit + other_cut.limit) / 2, abs(limit - other_cut.limit) / 4)
            return found, len(found) == 1
        # A clamp shows only well beyond its limit.
        is_clamp = decision.cut.tie is None and limit != 0
        if is_clamp and (found := self._solve(2 * limit, abs(limit) / 2)):
            return found, len(found) == 1
        found = self._solve(limit)
        hit = len(found) == 1
        if decision.is_integer and hit:
            found += self._solve(limit - 1) + ([] if decision.cut.tie else self._solve(limit + 1))
        elif found and not (other_cut or self.line.takes_whole_numbers):
            clear = self._clear_of_rounding(found[0])
            found = found if hit else []
            found += [n for gap in (clear, -clear) for n in self._solve(limit + gap, clear / 2)[:1]]
        return list(dict.fromkeys(found)), hit

    def _choose_element(self) -> bool:
        """False if no element of the operand responds."""
        start, end = self.line.starts()
        first = self.decision(start)
        for number in (end, _FAR, -_FAR):  # a maximum, say, ignores a small element
            second = self.decision(self.line.nearest(number)) if first else None
            if not (first and second and len(first.operand) == len(second.operand)):
                return False
            if responding := ((first.operand - second.operand).abs() > 0).nonzero().tolist():
                [self._element] = responding[-1 if self.line.kind == "last" else 0]
                self._length = len(first.operand)
                return True
        return False

    def _solve(self, target: float, tolerance: float = 0.0) -> list[float]:
        def miss(number: float) -> float:
            decision = self.decision(number)
            if decision is None or len(decision.operand) != self._length:
                return math.nan
            return float(decision.operand[self._element]) - target

        known = {number: miss(number) for number in self._seen}
        return crossing(miss, known, self.line.nearest, tolerance)

    def _clear_of_rounding(self, number: float) -> float:
        """A distance from the limit at which rounding no longer decides."""
        decision = self.decision(number)
        assert decision is not None
        return 4 * self.rounding * (float(decision.magnitude[self._element]) or 1.0)


class BoundarySearch:
    def __init__(
        self,
        example: Example,
        subjects: Sequence[Subject],
        generator: Callable[[], InputGenerator],
        seen: Observations,
        free: Collection[int],
    ) -> None:
        """`generator` starts the same draw each time. Only the `free` inputs may change."""
        self._example, self._subjects, self._generator = example, subjects, generator
        self._seen, self._roles, self._free = seen, seen.roles, free
        self._addresses = seen.roles.indices | seen.roles.bounded
        made = chain(*seen.decisions)
        self._meets_floats = not all(decision.is_integer for decision in made)
        self._runs_left = 0
        self._reached = False

    def targets(self) -> Iterator[Target]:
        for goals, (most, runs) in zip(self._goals(), (_MOVED, _CHANGED, _ONE_SIDED), strict=True):
            for number, goal in enumerate(goals):
                self._reached = goal.other_cut is None or goal.separates(goal.decision)
                if number < most:
                    self._runs_left = runs // min(len(goals), most)
                    yield from self._search(goal)
                if not self._reached and goal.decision.sources.isdisjoint(self._example.domains):
                    self._seen.unreached.append(self._why_unreached(goal))

    def _goals(self) -> list[list[_Goal]]:
        """Three groups: moved decisions, other changed ones, and those that always go one way."""
        sides = self._seen.decisions
        groups: list[dict[object, _Goal]] = [{}, {}, {}]
        for side, (ours, theirs) in enumerate((sides, sides[::-1])):
            other_cuts, different = moved(ours, theirs), set(changed(ours, theirs))
            for number, decision in enumerate(ours):
                planted = decision.direct and decision.sources.issubset(self._free)
                exhaustive = planted and decision.is_integer and number not in other_cuts
                if not decision.sources or exhaustive:
                    continue
                goal, cut = _Goal(side, number, decision, other_cuts.get(number)), decision.cut
                if goal.other_cut:  # layers that repeat a decision are searched once
                    groups[0].setdefault(frozenset({cut, goal.other_cut}), goal)
                elif number in different and (cut.tie is not None or _is_new(cut, theirs)):
                    groups[1].setdefault((cut, side if decision.right is None else 0), goal)
                elif not (side or planted or cut.tie is None) and decision.is_one_sided:
                    groups[2].setdefault(cut, goal)
        return [list(group.values()) for group in groups]

    def _why_unreached(self, goal: _Goal) -> str:
        names = [self._example.names[position] for position in sorted(goal.decision.sources)]
        return (
            f"a threshold at {goal.decision.cut.limit:g} has moved, and no input was found that "
            f"reaches it; give inputs that do, or a domain for {', '.join(names[:_MOST_INPUTS])}"
        )

    def _search(self, goal: _Goal) -> Iterator[Target]:
        """Try each base and input until one hits the limit. Then try that input's last element."""
        example, preferred = self._example, activations(self._example)
        movable = goal.decision.sources.intersection(self._free)
        # Only the original can say which values a custom op takes.
        movable -= self._roles.bounded if goal.side else set()
        # Scales come first, because after a norm no activation can move the operand far.
        scales = {i for i in movable & self._seen.factors if example.values[i].numel() == 1}
        ranked = sorted(
            movable, key=lambda i: (i not in scales, i in example.weights, i not in preferred, i)
        )
        beside = False
        for simple, position in product(BASES, ranked[:_MOST_INPUTS]):
            base, hit = self._base(simple, movable), False
            domain, is_index = example.domains.get(position), position in self._addresses
            for line in lines_through(base[position], domain, is_index=is_index):
                if hit and line.kind != "last":
                    break
                search = _LineSearch(
                    goal, base, position, line, partial(self._run_if_allowed, goal.side)
                )
                found, exact = self._targets_on(search)
                yield from found if exact or not beside else ()
                hit, beside = hit or exact, beside or bool(found)
            if hit or self._runs_left <= 0:
                return

    def _base(
        self, simple: Callable[[Tensor], Tensor], movable: Collection[int]
    ) -> dict[int, Tensor]:
        values = self._generator().by_recipe(REDRAWN)
        base = {}
        for position in movable:
            value = values[position].detach()
            if value.is_complex():
                base[position] = value
                continue
            kept = position in self._example.weights or position in self._addresses
            wide = value if is_integer(value) else value.double()
            base[position] = (powers_of_two if kept else simple)(wide).to(value.dtype)
        return base

    def _targets_on(self, search: _LineSearch) -> tuple[list[Target], bool]:
        """The targets that one line gives, and whether one of them reaches the goal."""
        goal, line, targets = search.goal, search.line, []
        numbers, hit = search.numbers()
        limit = goal.decision.cut.limit
        name = f"{self._example.names[search.position]} where a value meets {limit:g}"
        for number in numbers:
            decision = search.decision(number)
            if decision is None or self._repeats_an_index(search.position, line.at(number)):
                continue
            large = not line.takes_whole_numbers and abs(number) > _LARGE
            target = Target(name, search.changes(number), large=large)
            if goal.separates(decision):
                self._reached = hit = True
                native = not decision.is_integer and self._agree(search.changes(line.starts()[0]))
                targets.append(replace(target, planted=True, native=native))
            elif not (self._meets_floats and self._rounding_decides(target.changes)):
                targets.append(replace(target, planted=hit and number == numbers[0]))
        return targets, bool(targets) and hit and self._reached

    def _run_if_allowed(self, side: int, changes: Mapping[int, Change]) -> Outcome | None:
        self._runs_left -= 1
        return self._run(side, changes) if self._runs_left >= 0 else None

    def _run(self, side: int, changes: Mapping[int, Change]) -> Outcome | None:
        generator = self._generator()
        values = generator.edited(generator.by_recipe(REDRAWN), changes)
        outcome = self._subjects[side].run(values, Conditions(audit=True))
        return outcome if outcome.error is None else None

    def _repeats_an_index(self, position: int, tried: Tensor) -> bool:
        given = self._example.values[position]
        return position in self._roles.distinct and len(tried.unique()) < len(given.unique())

    def _agree(self, changes: Mapping[int, Change]) -> bool:
        """True if both sides return the same bits."""
        old, new = (self._run(side, changes) for side in (0, 1))
        if old is None or new is None or old.outputs.keys() != new.outputs.keys():
            return False
        pairs = ((value, new.outputs[label]) for label, value in old.outputs.items())
        return all(is_strided(b) and same_bits(a, b) for a, b in pairs if is_strided(a))

    def _rounding_decides(self, changes: Mapping[int, Change]) -> bool:
        """True if an operand that the sides compute differently just misses its limit."""
        old, new = (self._run(side, changes) for side in (0, 1))
        if old is None or new is None:
            return False
        sides = old.uses.decisions, new.uses.decisions
        rounding = max(_rounding(old), _rounding(new))
        for ours, theirs in (sides, sides[::-1]):
            for decision in (ours[number] for number in changed(ours, theirs)):
                if decision.is_integer or decision.cut.tie is None:
                    continue
                gap = (decision.operand - decision.cut.limit).abs()
                if ((gap > 0) & (gap <= rounding * decision.magnitude)).any():
                    return True
        return False


def _replacing(tensor: Tensor) -> Change:
    """A change that writes `tensor`, cropped if the input is expanded."""
    return lambda target, _: tensor[tuple(slice(size) for size in target.shape)]


def _is_new(cut: Cut, theirs: Sequence[Decision]) -> bool:
    return not any(cut.matches(decision.cut) for decision in theirs)


def _rounding(outcome: Outcome | None) -> float:
    """The relative error that the coarsest arithmetic of a run explains."""
    calls = (call for calls in outcome.dtypes.values() for call in calls) if outcome else ()
    floats = {d for call in calls for d in call if d.is_floating_point and d.itemsize > 1}
    return _ROUNDINGS * max((torch.finfo(dtype).eps for dtype in floats), default=0.0)

"""The inputs of the joined graph. Ranks that have equal values for an input share one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from vkpass.compat import shapes
from vkpass.compat.core import storage_id
from vkpass.compat.fakes import fake_mode_for, faking
from vkpass.ranks.exchanges import ranks_named
from vkpass.values.example import Example
from vkpass.values.sizes import DynamicSizes, SymbolicLayout
from vkpass.values.tensors import by_storage, is_strided, same_bits, whole_storage

Seat = tuple[int, int]
"""A rank, and a position among the inputs of its graph."""

Opinion = Callable[[int, int], Hashable]
"""For a seat: None to go by its values, or else a key that it shares with the seats it equals."""

Origin = Callable[[int, int], Hashable]
"""For a seat that goes by its values, a key that must be equal too."""


class Symbols:
    """One set of symbols for the dynamic sizes of all ranks, which were each traced on their own.

    A size that has the same name and traced value on two ranks varies on both together.
    """

    def __init__(self, sizes: Sequence[DynamicSizes | None]) -> None:
        self._shapes = shapes.PrivateShapes(None)
        self.mode = fake_mode_for(self._shapes)
        made: dict[Hashable, Any] = {}
        self._names: list[dict[Any, Any]] = [{} for _ in sizes]
        for own, names in zip(sizes, self._names, strict=True):
            for symbol, value in own.traced.items() if own else ():
                if (symbol.name, value) not in made:
                    made[symbol.name, value] = self._shapes.new_symbol(value)
                names[symbol] = made[symbol.name, value]
        conditions = (self.renamed(r, c) for r, s in enumerate(sizes) if s for c in s.conditions)
        self.conditions = tuple(dict.fromkeys(conditions))
        for condition in self.conditions:
            with suppress(Exception):  # The prover then knows less, and the trials still obey it.
                self._shapes.pin(condition)

    def renamed(self, rank: int, expression: Any) -> Any:
        return expression.xreplace(self._names[rank])

    def size(self, rank: int, expression: Any) -> Any:
        renamed = self.renamed(rank, expression)
        return self._shapes.scalar(renamed) if renamed.free_symbols else int(renamed)

    def translated(self, rank: int, size: torch.SymInt) -> Any:
        if shapes.shape_env_of(size) is self._shapes.env:
            return size
        return self.size(rank, shapes.expression_of(size))

    def fake(self, rank: int, value: Any, layout: Any, bases: dict[int, Tensor]) -> Any:
        """A fake of an input. `bases` keeps together the inputs that share a storage."""
        if layout is None:
            is_tensor = isinstance(value, Tensor)
            return self.mode.from_tensor(value, static_shapes=True) if is_tensor else value
        if not isinstance(layout, SymbolicLayout):
            return self.size(rank, layout)
        sizes, strides = (
            [self.size(rank, n) for n in part] for part in (layout.sizes, layout.strides)
        )
        with faking(self.mode):
            fake = torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)
            base, offset = bases.setdefault(storage_id(value), fake), self.size(rank, layout.offset)
            if base is not fake or layout.offset != 0:
                fake.set_(base.untyped_storage(), offset, sizes, strides)
        return fake


@dataclass
class JoinedInputs:
    examples: Sequence[Example]
    """The inputs of each rank's graph."""
    classes: list[list[Seat]]
    """For each input of the joined graph, the seats that it fills."""
    pinned: dict[Seat, int] = field(default_factory=dict)
    """The seats that keep their given values, and the shared input that they were."""
    copied: set[int] = field(default_factory=set)
    """The shared inputs that some rank writes. Each rank gets a copy, which is also a result."""

    @classmethod
    def of(cls, examples: Sequence[Example], opinion: Opinion, origin: Origin) -> "JoinedInputs":
        classes: list[list[Seat]] = []
        namesakes: dict[Hashable, list[tuple[Any, list[Seat]]]] = defaultdict(list)
        for rank, example in enumerate(examples):
            groups, seen = by_storage(example.values), Counter[str]()
            for position, value in enumerate(example.values):
                if not is_strided(value):
                    classes.append([(rank, position)])
                    continue
                key = opinion(rank, position)
                layout = value.shape, value.stride(), value.dtype, value.storage_offset()
                seen[name := example.names[position]] += 1  # Two views may have one name.
                source = origin(rank, position) if key is None else None
                known = namesakes[name, seen[name], layout, key, source]
                # Inputs that share a storage must all be shared, or none of them.
                bits = whole_storage(value) if groups[storage_id(value)][1:] else value
                equal = (s for b, s in known if key is not None or _same_values(b, bits))
                if (seats := next(equal, None)) is None:
                    classes.append(seats := [])
                    known.append((bits, seats))
                seats.append((rank, position))
        return cls(examples, classes)

    def written(self, shared: Collection[int]) -> "JoinedInputs":
        """These inputs, once the graphs are known to write to some that are `shared`."""
        result = replace(
            self, classes=[*self.classes], pinned={**self.pinned}, copied={*self.copied}
        )
        for number in shared:
            (rank, position), *others = seats = self.classes[number]
            values = self.examples[rank].values
            value = values[position]
            is_alone = len(by_storage(values)[storage_id(value)]) == 1
            if is_alone and torch.empty_like(value, device="meta").stride() == value.stride():
                result.copied.add(number)
            else:  # A copy would have another layout, so the ranks keep their given, equal values.
                result.classes[number] = seats[:1]
                result.classes += [[seat] for seat in others]
                result.pinned |= dict.fromkeys(seats, number)
        return result

    def name(self, number: int) -> str:
        seats = self.classes[number]
        name = self.examples[seats[0][0]].names[seats[0][1]]
        everywhere = len(seats) == len(self.examples)
        return name if everywhere else f"{name} on {ranks_named(rank for rank, _ in seats)}"

    def keys(self) -> list[Hashable]:
        """For each input, a key that it shares only with inputs that always equal it."""
        keys: list[Hashable] = []
        for number, ((rank, position), *_) in enumerate(self.classes):
            value = self.examples[rank].values[position]
            own = repr(value) if isinstance(value, int | float) else number
            keys.append(self.pinned.get((rank, position), own))
        return keys

    def example(self) -> Example:
        firsts = [(self.examples[seats[0][0]], seats[0][1]) for seats in self.classes]
        numbered = list(enumerate(firsts))
        return Example(
            [_plain(example.values[position]) for example, position in firsts],
            [self.name(number) for number in range(len(firsts))],
            frozenset(n for n, (example, position) in numbered if position in example.weights),
            frozenset(n for n, (example, position) in numbered if position in example.donated),
            {n: example.domains[p] for n, (example, p) in numbered if p in example.domains},
            pinned=frozenset(n for n, seats in enumerate(self.classes) if seats[0] in self.pinned),
        )

    def fakes(self, symbols: Symbols, sizes: Sequence[DynamicSizes | None]) -> list[Any]:
        bases: dict[int, Tensor] = {}
        fakes = []
        for value, ((rank, position), *_) in zip(self.example().values, self.classes, strict=True):
            own = sizes[rank]
            fakes.append(symbols.fake(rank, value, own.inputs[position] if own else None, bases))
        return fakes

    def shared(self) -> Mapping[tuple[int, ...], list[str]]:
        """The names of the inputs that are equal, by the ranks on which they are."""
        found = defaultdict(list)
        for seats in (seats for seats in self.classes if seats[1:]):
            rank, position = seats[0]
            found[tuple(rank for rank, _ in seats)].append(self.examples[rank].names[position])
        return found


def _same_values(left: Tensor, right: Tensor) -> bool:
    return not left.is_meta and same_bits(left, right)


def _plain(value: Any) -> Any:
    """Gradients are nodes of the joined graph, so its inputs need none."""
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value

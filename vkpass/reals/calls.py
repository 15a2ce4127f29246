"""The meaning of one call of a built-in op: by a rule, as a move, or as an unknown function."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from vkpass.compat.core import schema_of
from vkpass.ops import effects
from vkpass.reals import rules
from vkpass.reals.algebra import Algebra
from vkpass.reals.memory import Memory
from vkpass.reals.numbers import Real, Sign
from vkpass.values.tensors import tensors_in


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_aggregate(value, lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf)


@dataclass
class Call:
    """One call of a built-in op. Each method gives the meaning of its results, or None."""

    algebra: Algebra
    op: Any
    name: str
    bound: dict[str, Any]
    values: dict[int, Real]
    """The contents of each operand before the call, by the operand's id."""
    results: list[Tensor]

    def __post_init__(self) -> None:
        self.bound = {name: value for name, value in self.bound.items() if name != "out"}

    def _cast(self, tensor: Any) -> Real:
        source, target = tensor.dtype, self.results[0].dtype
        return rules.cast(self.algebra, self.values[id(tensor)], source, target)

    def by_rule(self) -> Sequence[Real] | None:
        if self.name in rules.CASTS:
            return [self._cast(list(self.bound.values())[rules.CASTS[self.name]])]
        given = {tensor.dtype for tensor in tensors_in(self.bound)}
        made = {tensor.dtype for tensor in self.results}
        if given <= rules.FLOATS and self.name in rules.COMPARISONS:
            table = rules.COMPARISONS
        elif given | made == {torch.bool}:
            table = rules.LOGIC
        else:
            table = rules.ARITHMETIC if made <= rules.FLOATS else {}
        masks = tensors_in([self.bound.get(name) for name in ("condition", "mask")])
        if self.name not in table or any(mask.dtype != torch.bool for mask in masks):
            return None
        lifted = dict(map_tensors(lambda tensor: self.values[id(tensor)], self.bound))
        keywords = [each.name for each in schema_of(self.op).arguments if each.kwarg_only]
        options = {name: lifted.pop(name) for name in keywords if name in lifted}
        meaning = table[self.name](self.algebra, *lifted.values(), **options)
        return [meaning] if isinstance(meaning, Real) else meaning

    def as_move(self, memory: Memory) -> Sequence[Real] | None:
        """Run the op on the positions of the elements, to learn where each one goes.

        An index must be a constant, since one sample would miss the rare values of any other.
        """
        if self.name not in rules.MOVES or self.bound.get("value") or "dtype" in self.bound:
            return None
        copied = list(self.bound)[: rules.MOVES[self.name]]
        rest = {name: value for name, value in self.bound.items() if name not in copied}
        if effects.declared_writes(self.op) or not all(map(memory.is_constant, tensors_in(rest))):
            return None
        sources: list[Real] = []

        def positions(tensor: Tensor) -> Tensor:
            start = 1 + sum(source.shape.numel() for source in sources)  # 0 is for padding
            sources.append(self._cast(tensor))
            return torch.arange(start, start + tensor.numel()).view(tensor.shape)

        numbered = map_tensors(positions, [self.bound[name] for name in copied])
        origins = self.op(*numbered, **rest)

        def gathered(*parts: Tensor) -> Tensor:
            flat = (part.reshape(-1) for part in parts)
            return torch.cat([parts[0].new_zeros(1), *flat])[origins]

        moved = self.algebra.move(gathered, *sources)
        return [moved if origins.all() else replace(moved, sign=min(moved.sign, Sign.NOT_NEGATIVE))]

    def uninterpreted(self) -> Sequence[Real]:
        """The op is some function of its arguments and their dtypes."""
        operands = [self.values[id(tensor)] for tensor in tensors_in(self.bound)]
        made = self.results[0].dtype
        if torch.Tag.pointwise in self.op.tags and len(self.results) == 1:
            call = self.algebra.partial_call if made.is_floating_point else self.algebra.call
            return [call(self._key(0), *operands)]
        results = enumerate(self.results)
        return [self.algebra.opaque(self._key(n), x.shape, *operands) for n, x in results]

    def _key(self, number: int) -> Hashable:
        described = map_tensors(lambda x: (x.dtype, x.shape), self.bound)
        return self.op.namespace, self.name, repr(described), number, self.results[number].dtype

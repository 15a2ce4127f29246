"""The dynamic sizes of a graph's inputs, and other values that they may take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import GraphModule

from vkpass.compat.shapes import assumed, expression_of, shape_env_of, traced_values
from vkpass.ops.observing import traced_value
from vkpass.values.snapshot import placeholders

Assignment = Mapping[Any, int]
"""A value for each sympy symbol."""

Layout = tuple[list[int], list[int], int]
"""Sizes, strides and offset."""

_INEQUALITIES = (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)


@dataclass(frozen=True)
class SymbolicLayout:
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any

    def at(self, values: Assignment) -> Layout:
        sizes, strides = (
            [evaluate(e, values) for e in part] for part in (self.sizes, self.strides)
        )
        return sizes, strides, evaluate(self.offset, values)


@dataclass(frozen=True)
class DynamicSizes:
    """A snapshot of the `ShapeEnv`, which all copies of a graph share and a pass can narrow."""

    inputs: Sequence[Any]
    """For each placeholder: a tensor's `SymbolicLayout`, a size's expression, or None if static."""
    symbols: tuple[Any, ...]
    traced: Assignment
    conditions: tuple[Any, ...]
    replaced: Mapping[Any, Any]
    """Symbols that are known to be functions of others."""
    guards: tuple[Any, ...] = ()
    """The conditions that tracing added, as opposed to the ranges that were declared."""
    guards_are_checked: bool = True
    """False if the graph may be called at sizes that break a guard of its trace."""

    @classmethod
    def of(cls, module: GraphModule) -> "DynamicSizes | None":
        values = [traced_value(node) for node in placeholders(module)]
        symbolic = [size for value in values for size in _sizes_in(value)]
        if not symbolic:
            return None
        shape_env = shape_env_of(symbolic[0])
        traced = traced_values(shape_env)
        free = {symbol for size in symbolic for symbol in expression_of(size).free_symbols}
        replaced = {s: shape_env.replace(s) for s in shape_env.replacements if s in traced}
        symbols = tuple(symbol for symbol in traced if symbol in free)
        inputs = [_describe(value, traced) for value in values]
        guards = tuple(guard.expr for guard in shape_env.guards)
        return cls(inputs, symbols, traced, tuple(assumed(shape_env)), replaced, guards)

    def allows(self, values: Assignment) -> bool:
        return all(holds(condition, values) for condition in self.conditions)

    def also_assuming(self, conditions: Sequence[Any]) -> "DynamicSizes":
        return replace(self, conditions=(*self.conditions, *conditions))

    def guards_at(self, bound: int) -> list[Any]:
        """The guards that tracing may have added for a slice or a split with this bound."""
        return [
            guard
            for guard in self.guards
            if isinstance(guard, _INEQUALITIES) or _chunks(guard) == 1
            if bound in map(abs, guard.atoms(sympy.Integer))
        ]

    def piece_counts(self) -> list[Any]:
        """The guards that tracing may have added for the number of chunks of a split."""
        return [guard for guard in self.guards if _chunks(guard) >= 1]

    def without(self, guards: Sequence[Any]) -> "DynamicSizes":
        """Drop some guards, and the ranges that they may have narrowed."""
        symbols = {symbol for guard in guards for symbol in guard.free_symbols}
        ranges = (c for c in self.conditions if isinstance(c, _INEQUALITIES))
        narrowed = (c for c in ranges if c not in self.guards and c.free_symbols <= symbols)
        dropped = {*guards, *narrowed}
        kept = [condition for condition in self.conditions if condition not in dropped]
        return replace(self, conditions=(*kept, *(sympy.Ge(symbol, 2) for symbol in symbols)))

    def neighbours(self, symbol: Any, hints: Sequence[int] = ()) -> Iterator[Assignment]:
        """Allowed assignments that change `symbol` alone: to `hints` first, then nearby."""
        traced = self.traced[symbol]
        nearby = (traced + 1, traced + 2, traced * 2, traced + 8, 2, 3, traced // 2, traced - 1)
        for value in dict.fromkeys((*hints, *nearby)):
            if value != traced and (values := self.with_value(self.traced, symbol, value)):
                yield values

    def moved_together(self, values: Sequence[int]) -> Iterator[tuple[Any, Assignment]]:
        """Allowed assignments in which symbols that were equal in the trace stay equal."""
        for traced in dict.fromkeys(self.traced[symbol] for symbol in self.symbols):
            first, *others = (symbol for symbol in self.symbols if self.traced[symbol] == traced)
            for value in (value for value in values if others and value != traced):
                base = {**self.traced, **dict.fromkeys(others, value)}
                if moved := self.with_value(base, first, value):
                    yield first, moved

    def with_value(self, base: Assignment, symbol: Any, value: int) -> Assignment | None:
        """`base` with one symbol changed, and those that follow from it. None if not allowed."""
        values = {**base, symbol: value}
        try:
            values.update({s: evaluate(e, values) for s, e in self.replaced.items()})
        except (TypeError, ZeroDivisionError):
            return None
        return values if self.allows(values) else None

    def shared(self, input_names: Sequence[str]) -> Iterator[list[str]]:
        """The groups of sizes that share a symbol because they were equal in the trace."""
        for symbol in self.symbols:
            places = [
                f"{name}.shape[{dim}]"
                for name, described in zip(input_names, self.inputs, strict=True)
                if isinstance(described, SymbolicLayout)
                for dim, size in enumerate(described.sizes)
                if size == symbol
            ]
            if len(places) > 1:
                yield places

    def name(self, symbol: Any, input_names: Sequence[str]) -> str:
        """A symbol in the user's terms, such as "x.shape[0]"."""
        for name, described in zip(input_names, self.inputs, strict=True):
            if isinstance(described, SymbolicLayout) and symbol in described.sizes:
                return f"{name}.shape[{described.sizes.index(symbol)}]"
        return str(symbol)


def evaluate(size: Any, values: Assignment) -> int:
    return int(size.xreplace(values) if size.free_symbols else size)


def size_for(size: torch.SymInt, module: GraphModule, inputs: Sequence[Any]) -> int:
    """The value of a symbolic size when the graph runs on these inputs."""
    values = traced_values(shape_env_of(size))
    for node, value in zip(placeholders(module), inputs, strict=True):
        traced = traced_value(node)
        is_tensor = isinstance(traced, torch.Tensor)
        for symbolic, real in (
            zip(traced.shape, value.shape, strict=True) if is_tensor else [(traced, value)]
        ):
            if isinstance(symbolic, torch.SymInt) and expression_of(symbolic).is_Symbol:
                values[expression_of(symbolic)] = real
    return evaluate(expression_of(size), values)


def holds(condition: Any, values: Assignment) -> bool:
    try:
        return bool(condition.subs(values).doit())
    except (TypeError, ValueError, ZeroDivisionError, AssertionError):
        return False


def _chunks(guard: Any) -> int:
    """The number of chunks that a guard such as `Eq((s0 + 3) // 4, 2)` fixes, or else 0."""
    counts = isinstance(guard, sympy.Eq) and guard.rhs.is_Integer and not guard.lhs.is_Symbol
    return int(guard.rhs) if counts else 0


def _sizes_in(value: Any) -> list[torch.SymInt]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        sizes = [*value.shape, *value.stride(), value.storage_offset()]
    else:
        sizes = [value]
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def _describe(value: Any, traced: Assignment) -> Any:
    sizes = _sizes_in(value)
    if not sizes or any(not expression_of(size).free_symbols <= traced.keys() for size in sizes):
        return None
    if isinstance(value, torch.SymInt):
        return expression_of(value)
    shape, strides = (tuple(map(expression_of, part)) for part in (value.shape, value.stride()))
    return SymbolicLayout(shape, strides, expression_of(value.storage_offset()))

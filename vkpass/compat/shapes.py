"""Symbolic sizes, and the private parts of `ShapeEnv`."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from vkpass.compat import require

Min = require("torch.utils._sympy.functions:Min")
Max = require("torch.utils._sympy.functions:Max")
FloorDiv = require("torch.utils._sympy.functions:FloorDiv")
_ValueRanges = require("torch.utils._sympy.value_ranges:ValueRanges")
_UNBOUNDED = require("torch.utils._sympy.numbers:int_oo")
_SymNode = require("torch.fx.experimental.sym_node:SymNode")
# The fields of a ShapeEnv that hold facts about symbols. Its settings and caches are not copied.
_KNOWLEDGE = (
    "backed_var_to_val",
    "var_to_val",
    "var_to_range",
    "var_to_range_sloc",
    "var_to_sources",
    "var_to_stack",
    "replacements",
    "replacements_slocs",
    "divisible",
    "size_like",
    "axioms",
    "guards",
    "unbacked_inputs",
    "unbacked_alloc_order",
    "unbacked_symint_counter",
    "unbacked_symfloat_counter",
)


class PrivateShapes:
    """A copy of the user's `ShapeEnv`, so that new guards do not reach the original."""

    def __init__(self, example: Any, hints: Mapping[Any, Any] | None = None) -> None:
        """Copy the `ShapeEnv` of the symbolic scalar `example`, or start empty if it is None.

        With `hints`, the guards are evaluated again as if the graph had been traced at those sizes.
        """
        self.env: Any = ShapeEnv()
        known = vars(example.node.shape_env) if example is not None else {}
        for name in _KNOWLEDGE:
            if name in known:
                setattr(self.env, name, copy.copy(known[name]))
        self.hints: Any = _hints(self.env)
        self.pinned: dict[Any, Any] = {}
        if hints is not None:
            self._move_to(hints)

    def _move_to(self, hints: Mapping[Any, Any]) -> None:
        env, guards = self.env, self.guards()
        for symbol, size in hints.items():
            if size != self.hints[symbol]:
                self.hints[symbol], bounds = size, env.var_to_range[symbol]
                lower = bounds.lower if bounds.lower <= size else 2
                upper = bounds.upper if size <= bounds.upper else _UNBOUNDED
                env.var_to_range[symbol] = _ValueRanges(lower, upper)
        env.guards, env.axioms, env.divisible = [], {}, set()
        for guard in guards:
            env.evaluate_expr(guard)
        self.pinned = dict(env.replacements)

    def guards(self) -> list[Any]:
        """The guards on backed symbols that are not yet trivially true."""
        guards = dict.fromkeys(g.expr.xreplace(self.env.replacements) for g in self.env.guards)
        symbols = {guard: getattr(guard, "free_symbols", None) for guard in guards}
        return [guard for guard, free in symbols.items() if free and free <= self.hints.keys()]

    def case(self, symbols: Any) -> list[Any]:
        """The guards, and an equation for each of `symbols` that the guards fix to one value."""
        return [*self.guards(), *self.pins(symbols)]

    def pins(self, symbols: Any) -> list[Any]:
        return [sympy.Eq(s, value) for s, value in self.env.replacements.items() if s in symbols]

    def pin(self, equation: Any) -> None:
        self.env.evaluate_expr(equation)
        self.pinned = dict(self.env.replacements)

    def new_symbol(self, hint: int) -> Any:
        """A backed size that is independent of all others."""
        source = require("torch._dynamo.source:ConstantSource")(f"size{len(self.hints)}")
        return self.env.create_symbol(hint, source, DimDynamic.DYNAMIC)

    def scalar(self, expression: Any, kind: type = int) -> Any:
        """The SymInt, SymFloat or SymBool for a sympy expression."""
        backed = expression.free_symbols <= self.hints.keys()
        hint = kind(expression.xreplace(self.hints)) if backed else None
        wrapper = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[kind]
        return wrapper(_SymNode(expression, self.env, kind, hint))

    def surely(self, condition: Any) -> bool:
        """True if a sympy condition follows from what is known. Adds no guard."""
        return bool(self.env._maybe_evaluate_static(condition))

    def has_symbols(self) -> bool:
        return bool(self.env.var_to_range)

    def unguarded(self) -> Any:
        """A context in which a question about sizes is answered from their hints alone."""
        return self.env.suppress_guards()

    def conditions(self) -> list[Any]:
        """Every guard and run-time assertion so far."""
        asserted = (a.expr for group in self.env.deferred_runtime_asserts.values() for a in group)
        return [*(guard.expr for guard in self.env.guards), *asserted]

    def take_fresh_symbols(self) -> list[Any]:
        """The data-dependent sizes made since the last call."""
        fresh = list(self.env.pending_fresh_unbacked_symbols)
        self.env.pending_fresh_unbacked_symbols.clear()
        return fresh

    def assume(self, condition: torch.SymBool) -> None:
        torch._check(condition)


@contextmanager
def shape_env_kept(shape_env: Any) -> Iterator[None]:
    """Forget, on exit, whatever the block has made the user's `ShapeEnv` assume."""
    state = vars(shape_env)
    saved = {k: copy.copy(v) for k, v in state.items() if isinstance(v, dict | list | set)}
    try:
        yield
    finally:
        state.update(saved)
        for name in [name for name in state if name.endswith("_version_counter")]:
            state[name] += 1  # Its caches are keyed by these.


def expression_of(scalar: Any) -> Any:
    """The sympy form of an int or a symbolic scalar, simplified by what its `ShapeEnv` knows."""
    return sympy.Integer(scalar) if isinstance(scalar, int) else scalar.node.expr


def size_hint(size: int | torch.SymInt) -> int | None:
    """The value that a size was traced with, if it has one. Adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def shape_env_of(size: torch.SymInt) -> Any:
    return size.node.shape_env


def _hints(shape_env: Any) -> Any:
    return vars(shape_env).get("backed_var_to_val", vars(shape_env).get("var_to_val"))


def traced_values(shape_env: Any) -> dict[Any, int]:
    """The value that each backed symbol had in the trace."""
    return {symbol: int(value) for symbol, value in _hints(shape_env).items() if value.is_Integer}


def assumed(shape_env: Any) -> list[Any]:
    """Every condition on backed symbols: guards, ranges, and symbols that were replaced."""
    traced = traced_values(shape_env)
    conditions = [guard.expr for guard in shape_env.guards]
    for symbol in traced:
        if symbol in shape_env.replacements:
            conditions.append(sympy.Eq(symbol, shape_env.replacements[symbol], evaluate=False))
        if (bounds := shape_env.var_to_range.get(symbol)) is not None:
            if bounds.lower.is_Integer:
                conditions.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
            if bounds.upper.is_Integer:
                conditions.append(sympy.Le(symbol, bounds.upper, evaluate=False))
    return [c for c in dict.fromkeys(conditions) if c.free_symbols <= traced.keys()]

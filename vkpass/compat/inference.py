"""The private names that the prover needs: a ShapeEnv of its own, and fake-tensor inference."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from vkpass.compat import optional, patched, private
from vkpass.compat.core import FakeTensorMode, OpOverloadPacket, no_dispatch_modes

Min = private("torch.utils._sympy.functions:Min")
Max = private("torch.utils._sympy.functions:Max")
FloorDiv = private("torch.utils._sympy.functions:FloorDiv")
has_registered_effect = private("torch._higher_order_ops.effects:has_effects")
no_autocast = private("torch._C:_DisableAutocast")
python_dispatcher = private("torch._dispatch.python:enable_python_dispatcher")
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
log_api_usage = private("torch._C:_log_api_usage_once")
_ValueRanges = private("torch.utils._sympy.value_ranges:ValueRanges")
_UNBOUNDED = private("torch.utils._sympy.numbers:int_oo")
_SymNode = private("torch.fx.experimental.sym_node:SymNode")
_resolve_packet = private("torch._C:_jit_resolve_packet")
_fake_log = logging.getLogger("torch._subclasses.fake_tensor")

# What a ShapeEnv knows. Its settings, caches and records of where things came from stay behind.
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
    """A ShapeEnv that starts with what the user's knows, and keeps its new guards to itself."""

    def __init__(self, example: Any, hints: Mapping[Any, Any] | None = None) -> None:
        """`example` is a symbolic scalar of the user's, or None for a graph of static sizes.

        With `hints`, it knows what it would know had the graph been traced at those sizes.
        """
        self.env: Any = ShapeEnv()
        known = vars(example.node.shape_env) if example is not None else {}
        for name in _KNOWLEDGE:
            if name in known:
                setattr(self.env, name, copy.copy(known[name]))
        self.hints: Any = vars(self.env).get("backed_var_to_val", vars(self.env).get("var_to_val"))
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
        """The guards that still ask something of the sizes that have hints."""
        guards = dict.fromkeys(g.expr.xreplace(self.env.replacements) for g in self.env.guards)
        symbols = {guard: getattr(guard, "free_symbols", None) for guard in guards}
        return [guard for guard, free in symbols.items() if free and free <= self.hints.keys()]

    def case(self, symbols: Any) -> list[Any]:
        """The guards, and an equation for each of `symbols` that they have pinned."""
        return [*self.guards(), *self.pins(symbols)]

    def pins(self, symbols: Any) -> list[Any]:
        return [sympy.Eq(s, value) for s, value in self.env.replacements.items() if s in symbols]

    def pin(self, equation: Any) -> None:
        self.env.evaluate_expr(equation)
        self.pinned = dict(self.env.replacements)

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


def expression_of(scalar: Any) -> Any:
    return scalar.node.expr


def fake_mode_for(shapes: PrivateShapes) -> Any:
    """A mode that runs no kernel. Its cache is off, as that forgets which results are aliases."""
    mode = FakeTensorMode(
        shape_env=shapes.env, allow_fallback_kernels=False, allow_non_fake_inputs=True
    )
    mode.cache_enabled = False
    return mode


@contextmanager
def faking(mode: Any, symbolic: bool) -> Iterator[None]:
    """Run ops on fake tensors, out of sight of other modes, and without logging their errors."""
    with (
        no_dispatch_modes(),
        patched(_fake_log, "disabled", True),
        torch.no_grad(),
        mode,
        python_dispatcher() if symbolic else nullcontext(),
    ):
        yield


def is_composite(op: Any) -> bool:
    """True for an op that is defined by the ops it calls, and so may return what they return."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def is_packet(target: Any) -> bool:
    return isinstance(target, OpOverloadPacket)


def overload_for(packet: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return getattr(packet, _resolve_packet(packet._qualified_op_name, *args, **kwargs))


def generalized_scatters() -> tuple[Any, ...]:
    """The Python functions that Inductor's reinplacing puts in a graph for a while."""
    names = ("_generalized_scatter", "_inplace_generalized_scatter")
    return tuple(optional(f"torch._inductor.fx_passes.reinplace:{name}") for name in names)


@cache
def native_functions() -> frozenset[Any]:
    """torch's functions that are generated from operator schemas."""
    spaces = [private(f"torch._C:{name}") for name in ("_VariableFunctions", "_nn")]
    members = (getattr(space, name) for space in spaces for name in dir(space))
    return frozenset(member for member in members if callable(member))

"""Finds sizes at which a guard fails.

Tracing `x[-16:]` on 8 rows guards on `rows < 16`, and under that guard the slice is all of `x`. But
the traced graph is right for any number of rows, and some runtimes drop their guards. So the proof
is repeated wherever a guard fails and the original graph still runs.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph

from vkpass.compat.core import pytree

Hints = Mapping[Any, Any]
"""A sympy integer for each symbol."""

_SMALLEST = 2  # torch specialises on sizes 0 and 1, so a symbol is never that small.
_DOUBLINGS = 24
_NO_BOUND = 2**31 - 2  # code writes the largest int32 or int64 for a slice with an open end
_SLICES: dict[Any, int] = {
    torch.ops.aten.slice: 2,
    torch.ops.aten.slice_copy: 2,
    torch.ops.aten.slice_scatter: 3,
}
"""The slicing ops, each with the position of its first bound among its arguments."""


def holds(condition: Any, hints: Hints) -> bool:
    try:
        return bool(condition.xreplace(hints))
    except (TypeError, ZeroDivisionError):  # it has no truth value at these sizes
        return False


def sizes_that_break(
    guards: Sequence[Any], hints: Hints, symbols: Collection[Any], split: Collection[Any]
) -> Iterator[Hints]:
    """For each guard, sizes that break it by changing one symbol, and break few other guards.

    An equality guard says that two shapes agree, which a kernel may need even if its fake does not
    check. So equalities are kept. The exceptions are those on the symbols in `split`, which may
    only fix the number of chunks.
    """
    kept = [g for g in guards if isinstance(g, sympy.Eq) and g.free_symbols.isdisjoint(split)]
    for guard in guards:
        nearby = [
            {**hints, symbol: sympy.Integer(size)}
            for symbol in sorted(guard.free_symbols & set(symbols), key=str)
            for size in _candidates(guard, int(hints[symbol]))
        ]
        breaking = [sizes for sizes in nearby if not holds(guard, sizes)]
        breaking = [sizes for sizes in breaking if all(holds(g, sizes) for g in kept)]
        # Try both directions: a split has fewer chunks below its guard, and more above.
        for grows in (True, False):
            if side := [s for s in breaking if any(s[k] > hints[k] for k in hints) == grows]:
                yield min(side, key=lambda sizes: sum(not holds(g, sizes) for g in guards))


def changed_bounds(before: Graph, after: Graph) -> set[int]:
    """The constant bounds of slices that one graph has more often than the other.

    The guard of a split restricts the size so much that a slice adds no guard of its own.
    """
    old, new = _bounds(before), _bounds(after)
    return {bound for bound in old | new if old[bound] != new[bound]}


def _bounds(graph: Graph) -> Counter[int]:
    found: list[Any] = []
    for node in graph.nodes:
        arguments = pytree.tree_leaves((node.args, node.kwargs))
        if first := _SLICES.get(getattr(node.target, "overloadpacket", None)):
            found += [*node.args[first:], *node.kwargs.values()]
        found += [n for a in arguments if isinstance(a, slice) for n in (a.start, a.stop, a.step)]
    return Counter(abs(n) for n in found if type(n) is int and _SMALLEST <= abs(n) < _NO_BOUND)


def _candidates(guard: Any, size: int) -> list[int]:
    """Sizes at which a guard might change its value, nearest to `size` first."""
    marks = {size, _SMALLEST, *(abs(int(number)) for number in guard.atoms(sympy.Integer))}
    marks |= {size << n for n in range(_DOUBLINGS)} | {size >> n for n in range(_DOUBLINGS)}
    near = {mark + step for mark in marks for step in (-1, 0, 1)}
    return sorted((n for n in near if _SMALLEST <= n < _NO_BOUND), key=lambda n: (abs(n - size), n))

"""Finds a 32-bit offset that wraps, in a launch on meta tensors.

The programs at the corners of the grid run with integers that widen where they would overflow. If
any did, they run again as on a GPU. Only a difference between the accesses of the two runs counts,
so a hash may overflow, and so may a lane that is masked off.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from vkpass.compat.triton_compiler import is_tritons_own
from vkpass.compat.triton_launches import KernelCall
from vkpass.kernels import blocks, control
from vkpass.kernels.arithmetic import Function, Rule, aligned
from vkpass.kernels.batch import Access, Batch, Kernel
from vkpass.kernels.evaluator import EFFECT_RULES, PURE_RULES, KernelError, interpret, kernel_of
from vkpass.kernels.formats import Array
from vkpass.kernels.hollow import Contents, HollowMemory
from vkpass.kernels.ir import Op
from vkpass.kernels.undefined import defined
from vkpass.results import KernelFault, OutOfBounds, Undecidable

_MOST_WHILE_ITERATIONS = 64
_PROBES = 16

_WIDENED = [
    f"arith.{name}"
    for name in ("addi", "subi", "muli", "shli", "shrsi", "divsi", "remsi", "minsi", "maxsi")
] + ["arith.andi", "arith.ori", "arith.trunci"]
_TAKE_ANY_WIDTH = {
    *("arith.cmpi", "arith.select", "arith.extsi", "arith.extui"),
    *("tt.addptr", "tt.make_tensor_ptr", "tt.advance", "tt.call", "scf.while"),
    *blocks.MOVES,
}
"""Any op that is in neither table gets the low 32 bits of its operands."""


@dataclass(frozen=True)
class Wrap:
    effect: str
    """What one program does wrong."""
    source: str | None
    """The line of that access."""
    overflows: list[str]
    """The lines whose arithmetic overflows in that program."""


def find_wrap(call: KernelCall, contents: Contents) -> Wrap | None:
    """Raises `Undecidable` if the programs fail even with wide integers."""
    if min(call.grid) < 1:
        return None
    ends = [{0, size - 1} for size in call.grid]
    wrap, writers = _wrap_in(call, contents, _corners(call, ends))
    if not (wrap or writers):
        raise Undecidable(f"no program of kernel {call.name} that was tried writes anything")
    if not wrap and (last := _last_writers(call, contents, writers)):
        ends = [{0, last.get(axis, size - 1)} for axis, size in enumerate(call.grid)]
        wrap, _ = _wrap_in(call, contents, _corners(call, ends))
    alone = (_wrap_in(call, contents, [p])[0] for p in reversed(_corners(call, ends)))
    return wrap and next(filter(None, alone), None)


def _corners(call: KernelCall, ends: Sequence[set[int]]) -> list[int]:
    x, y, _ = call.grid
    return sorted(i + x * (j + y * k) for i, j, k in itertools.product(*ends))


def _last_writers(call: KernelCall, contents: Contents, writers: set[int]) -> dict[int, int]:
    """For each axis whose last programs are idle, as in a padded grid, the last one that is not."""
    wide, last = _variants(kernel_of(call))[0], {}
    for axis, size in enumerate(call.grid):
        if any(call.program(position)[axis] == size - 1 for position in writers):
            continue
        low, high, step = 0, size - 1, math.prod(call.grid[:axis])
        while high - low > 1:
            ids = np.unique(np.linspace(low, high, _PROBES, dtype=np.int64))
            programs = min(writers) + ids * step
            busy = _writers(_accesses(call, contents, programs.tolist(), wide)[0])
            low = max([low, *ids[np.isin(programs, list(busy)) & (ids < high)].tolist()])
            high = int(ids[ids > low][0])
        last[axis] = low
    return last


def _writers(accesses: Sequence[Access]) -> set[int]:
    return {p for a in accesses if a.writes for p in np.unique(a.lanes()[1]).tolist()}


def _accesses(
    call: KernelCall, contents: Contents, programs: Sequence[int], kernel: Kernel
) -> tuple[list[Access], Exception | None]:
    made, memory = list[Access](), HollowMemory(call, contents)
    try:
        interpret(call, programs, observer=made.append, kernel=kernel, memory=memory)
    except (KernelFault, KernelError, Undecidable) as error:
        return made, error
    return made, None


def _wrap_in(
    call: KernelCall, contents: Contents, programs: Sequence[int]
) -> tuple[Wrap | None, set[int]]:
    """A wrap in these programs, and those of them that are meant to write."""
    wide, narrow, overflows = _variants(kernel_of(call))
    overflows.clear()
    intended, failure = _accesses(call, contents, programs, wide)
    actual, stop = _accesses(call, contents, programs, narrow) if overflows else (intended, None)
    pairs = itertools.zip_longest(intended, actual[: len(intended)] if failure else actual)
    for right, wrong in pairs if overflows else ():
        if wrong is None and isinstance(stop, OutOfBounds):
            effect, source = str(stop), stop.source
        elif wrong is None and isinstance(stop, Undecidable):
            raise stop
        elif right and wrong and _same(right, wrong):
            continue
        else:
            program, source = call.program(programs[0]), (right or wrong).source
            effect = f"kernel {call.name}, program {program}, accesses the wrong elements"
        lines = (op.line for op in overflows if op.line and not is_tritons_own(op.line.file))
        return Wrap(effect, source, list(dict.fromkeys(map(str, lines)))), _writers(intended)
    if failure:
        raise Undecidable(str(failure))
    return None, _writers(intended)


def _same(a: Access, b: Access) -> bool:
    is_alike = a.op is b.op and a.place.extent.name == b.place.extent.name
    return is_alike and all(map(np.array_equal, a.lanes()[:2], b.lanes()[:2]))


@lru_cache(maxsize=128)
def _variants(kernel: Kernel) -> tuple[Kernel, Kernel, list[Op]]:
    """The kernel with wide and with true integers, and a list that gains each op that overflows."""
    overflows: list[Op] = []

    def fitted(op: Op, values: Array) -> Array:
        if np.array_equal(low := values.astype(np.int32), values):
            return low
        overflows.append(op)
        return values

    def table(rules: dict[str, Rule], skipped: int) -> dict[str, Rule]:
        wrapped = rules.keys() - _TAKE_ANY_WIDTH
        return rules | {name: partial(_narrowing, rules[name], skipped) for name in wrapped}

    def loops(fit: Callable[[Op, Array], Array]) -> dict[str, Rule]:
        short_while = partial(control.while_loop, limit=_MOST_WHILE_ITERATIONS)
        return {"scf.for": partial(_abridged_for, fit), "scf.while": short_while}

    widened: dict[str, Rule] = {name: partial(_widening, fitted) for name in _WIDENED}
    silent = EFFECT_RULES | {"tt.print": control.nothing}
    wide = Kernel(
        kernel.functions, table(PURE_RULES, 0) | widened, table(silent, 1) | loops(fitted)
    )
    wrapping = loops(lambda op, values: values.astype(np.int32))
    return wide, Kernel(kernel.functions, PURE_RULES, silent | wrapping), overflows


def _narrowing(rule: Rule, skipped: int, op: Op) -> Function:
    function = rule(op)
    places = {i for i, kind in enumerate(op.operand_types, skipped) if kind.element == "i32"}

    def narrowed(place: int, x: Any) -> Any:
        return x.astype(np.int32, copy=False) if place in places and type(x) is np.ndarray else x

    return (lambda *xs: function(*map(narrowed, itertools.count(), xs))) if places else function


def _widening(fit: Callable[[Op, Array], Array], op: Op) -> Function:
    rule = PURE_RULES[op.name]
    if op.type.element != "i32":
        return rule(op)
    kind = replace(op.type, element="i64")
    function = rule(replace(op, operand_types=(kind,) * len(op.operands), result_types=(kind,)))
    return lambda *operands: fit(op, function(*(x.astype(np.int64) for x in operands)))


def _abridged_for(fit: Callable[[Op, Array], Array], op: Op) -> Function:
    """Run the first two iterations and the last. What grows by equal steps skips ahead with it."""
    loop, counter = control.RULES[op.name](op), op.operand_types[0].element

    def as_declared(values: Array, element: str) -> Array:
        return fit(op, values) if element == "i32" else values

    def run(batch: Batch, *operands: Any) -> list[Any]:
        start, end, step = (defined(x, "loops up to").astype(np.int64) for x in operands[:3])
        trips = -((start - end) // step)

        def iteration(number: Any, state: Sequence[Any]) -> list[Any]:
            index = np.minimum(start + number * step, end)
            bounds = index, np.minimum(index + 1, end), np.ones(1, np.int64)
            return loop(batch, *(as_declared(x, counter) for x in bounds), *state)

        def skipped_ahead(element: str, *history: Any) -> Any:
            if element not in ("i32", "i64", "ptr") or {*map(type, history)} != {np.ndarray}:
                return history[2]
            a, b, c = (x.astype(np.int64) for x in history)
            change = np.where(c - b == b - a, c - b, 0)
            return as_declared(c + change * aligned(np.maximum(trips - 3, 0), c.ndim), element)

        second = iteration(1, first := iteration(0, operands[3:]))
        elements = [kind.element for kind in op.result_types]
        state = list(map(skipped_ahead, elements, operands[3:], first, second))
        return iteration(np.maximum(trips - 1, 2), state)

    return run

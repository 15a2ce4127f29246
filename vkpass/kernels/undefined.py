"""Follows the values that the compiler leaves undefined (`ub.poison`), lane by lane.

Such a value is harmless until it is stored, used as an address, or decides a branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from vkpass.kernels import arithmetic, blocks
from vkpass.kernels.arithmetic import Function, aligned
from vkpass.kernels.bounds import LaneError
from vkpass.kernels.formats import Array
from vkpass.kernels.ir import Op
from vkpass.results import UndefinedValue


@dataclass(frozen=True)
class Undefined:
    """An array with some undefined lanes. It is indexed by program, as an array is."""

    values: Array
    lanes: Array
    origin: str | None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Array) -> Any:
        return marked(self.values[rows], self.lanes[rows], self.origin)


def marked(values: Array, lanes: Array, origin: str | None) -> Any:
    if not lanes.any():
        return values
    values, lanes = np.broadcast_arrays(values, aligned(lanes, values.ndim))
    return Undefined(values, lanes, origin)


def taken_apart(operands: Sequence[Any]) -> tuple[list[Array], list[Array], str | None]:
    """The values of some operands, their undefined lanes, and the origin of one that has any."""
    values = [x.values if isinstance(x, Undefined) else x for x in operands]
    lanes = [x.lanes if isinstance(x, Undefined) else np.zeros(x.shape, bool) for x in operands]
    return values, lanes, next((x.origin for x in operands if isinstance(x, Undefined)), None)


def defined(value: Any, use: str, active: Array | None = None) -> Any:
    """The plain array of `value`. Raises if one of its `active` lanes is undefined."""
    if not isinstance(value, Undefined):
        return value
    wrong = value.lanes if active is None else value.lanes & active
    if wrong.any():
        origin = f"; it comes from {value.origin}" if value.origin else ""
        message = f"{use} a value that Triton leaves undefined{origin}"
        raise LaneError(UndefinedValue(message), wrong)
    return value.values


def passing_on(op: Op, function: Function, skipped: int = 0) -> Function:
    """Let `function` take undefined operands, after `skipped` other arguments."""

    def tracked(*arguments: Any) -> Any:
        if not any(isinstance(x, Undefined) for x in arguments):
            return function(*arguments)
        values, lanes, origin = taken_apart(arguments[skipped:])
        results = function(*arguments[:skipped], *values)
        if op.name == "arith.select":
            chosen = function(values[0], *lanes[1:])
            spoilt = chosen | aligned(lanes[0], chosen.ndim)
        elif op.name in blocks.MOVES:
            spoilt = function(*lanes)
        elif op.name in arithmetic.RULES:
            spoilt = reduce(np.logical_or, lanes)
        elif op.name in ("tt.reduce", "tt.scan"):
            along = op.number("axis") + 1
            spoilt = reduce(np.logical_or, lanes).any(along, keepdims=op.name == "tt.scan")
        else:
            spoilt = reduce(np.logical_or, [x.reshape(len(x), -1).any(1) for x in lanes])
        if not isinstance(results, list):
            return marked(results, spoilt, origin)
        each = spoilt if isinstance(spoilt, list) else [spoilt] * len(results)
        return [marked(*pair, origin) for pair in zip(results, each, strict=True)]

    return tracked

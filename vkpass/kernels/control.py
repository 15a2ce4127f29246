"""The ops that run regions, and those that ask about the launch or report to its user."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vkpass.kernels import formats
from vkpass.kernels.arithmetic import Function, Rule
from vkpass.kernels.batch import PROGRAMS, Batch, taken
from vkpass.kernels.blocks import spread
from vkpass.kernels.bounds import LaneError
from vkpass.kernels.formats import Array
from vkpass.kernels.ir import Op
from vkpass.kernels.undefined import Undefined, defined, marked, passing_on
from vkpass.results import Undecidable

MOST_ITERATIONS = 1 << 20
MOST_WHILE_ITERATIONS = 1 << 14

Values = list[Any]


class FailedAssertion(AssertionError):
    """From `tl.device_assert` or `tl.assume`."""


def _call(op: Op) -> Function:
    callee = op.text("callee")

    def call(batch: Batch, *arguments: Any) -> Values:
        batch.launch.callers.append(op)
        results = batch.run(batch.launch.kernel.functions[callee].regions[0], arguments)
        batch.launch.callers.pop()
        return results

    return call


def _if(op: Op) -> Function:
    arms: list[Any] = [(region, [], "^bb0") for region in op.regions]
    return lambda batch, condition: batch.branch(condition, *arms)


def _loop(
    batch: Batch,
    state: Values,
    test: Callable[[Batch, Values], Values],
    body: Callable[[Batch, Values], Values],
    limit: int,
) -> Values | None:
    """`test` gives the condition and then the state. A program that is done leaves the batch."""
    running, rows, parts = batch, np.arange(batch.size), list[tuple[Array, Values]]()
    for _ in range(limit):
        condition, *state = test(running, state)
        going = np.count_nonzero(condition := defined(condition, "branches on"))
        if not going:
            return batch.merged([*parts, (rows, state)])
        if going < len(condition):
            done, left = np.flatnonzero(~condition), np.flatnonzero(condition)
            parts.append((rows[done], [taken(value, done) for value in state]))
            rows, state = rows[left], [taken(value, left) for value in state]
            running = batch.subset(rows)
        state = body(running, state)
    return None


def _for(op: Op) -> Function:
    read = formats.unsigned if op.flag("unsignedCmp") else np.asarray

    def test(batch: Batch, state: Values) -> Values:
        return [read(state[0]) < read(state[1]), *state]

    def body(batch: Batch, state: Values) -> Values:
        index, end, step, *carried = state
        return [index + step, end, step, *batch.run(op.regions[0], [index, *carried])]

    def run(batch: Batch, *operands: Any) -> Values:
        state = [*(defined(bound, "loops up to") for bound in operands[:3]), *operands[3:]]
        if (results := _loop(batch, state, test, body, MOST_ITERATIONS)) is None:
            raise Undecidable(f"a loop has run {MOST_ITERATIONS} times")
        return results[3:]

    return run


def while_loop(op: Op, limit: int = MOST_WHILE_ITERATIONS) -> Function:
    def region(number: int, batch: Batch, state: Values) -> Values:
        return batch.run(op.regions[number], state)

    def run(batch: Batch, *state: Any) -> Values:
        test, body = partial(region, 0), partial(region, 1)
        if (results := _loop(batch, list(state), test, body, limit)) is None:
            raise Undecidable(
                f"a loop has run {limit} times; it may wait for another program, "
                "and the interpreter runs one at a time"
            )
        return results

    return run


def _in_each_lane(op: Op, batch: Batch, arrays: list[Array]) -> list[Array]:
    """Run a region of scalar code on arrays of one shape, with each lane as a program."""
    shape, size = arrays[0].shape, arrays[0].size
    lanes = Batch(batch.launch, size, batch.launch.kernel.constants)
    lanes[PROGRAMS] = batch[PROGRAMS][:1]
    results = lanes.run(op.regions[0], [array.reshape(size) for array in arrays])
    return [spread(defined(result, "combines"), (size,)).reshape(shape) for result in results]


def _whole(op: Op, arrays: tuple[Array, ...]) -> list[Array]:
    shape = (max(map(len, arrays)), *op.operand_types[0].shape)
    return [spread(array, shape) for array in arrays]


def _reduce(op: Op) -> Function:
    """A fixed tree, so that the result depends neither on the batch nor on padding."""
    axis = op.number("axis")
    before, length = [slice(None)] * (axis + 1), op.operand_types[0].shape[axis]
    halves = [(*before, slice(start, None, 2)) for start in (0, 1)]

    def reduce(batch: Batch, *operands: Array) -> list[Array]:
        arrays = _whole(op, operands)
        for _ in range(length.bit_length() - 1):  # block sizes are powers of two
            arrays = _in_each_lane(op, batch, [array[half] for half in halves for array in arrays])
        return [array.squeeze(axis + 1) for array in arrays]

    return passing_on(op, reduce, 1)


def _scan(op: Op) -> Function:
    """Scan each half, then carry the first half's total into the second, from the bottom up."""
    axis, order = op.number("axis") + 1, slice(None, None, -1 if op.flag("reverse") else 1)

    def scan(batch: Batch, *operands: Array) -> list[Array]:
        arrays = [array.swapaxes(0, axis)[order].copy() for array in _whole(op, operands)]
        for half in (2**level for level in range(len(arrays[0]).bit_length() - 1)):
            pairs = [array.reshape(-1, 2, half, *array.shape[1:]) for array in arrays]
            seconds = [pair[:, 1] for pair in pairs]
            totals = [spread(pair[:, 0, -1:], seconds[0].shape) for pair in pairs]
            for second, new in zip(
                seconds, _in_each_lane(op, batch, totals + seconds), strict=True
            ):
                second[...] = new
        return [array[order].swapaxes(0, axis) for array in arrays]

    return passing_on(op, scan, 1)


def _map(op: Op) -> Function:
    if op.number("pack") != 1:
        raise Undecidable("the interpreter cannot run map_elementwise on packed elements")
    return passing_on(op, lambda batch, *xs: _in_each_lane(op, batch, _whole(op, xs)), 1)


def _program_id(op: Op) -> Function:
    axis = op.number("axis")

    def program_id(batch: Batch) -> Array:
        grid = batch.launch.call.grid
        ids = (batch[PROGRAMS] // math.prod(grid[:axis]) % grid[axis]).astype(np.int32)
        return ids if np.count_nonzero(ids - ids[0]) else ids[:1]

    return program_id


def _program_count(op: Op) -> Function:
    return lambda batch: np.array([batch.launch.call.grid[op.number("axis")]], np.int32)


def _poison(op: Op) -> Function:
    zero = np.zeros((1, *[1] * len(op.type.shape)), formats.held(op.type.element))
    return lambda batch: marked(zero, np.ones(1, bool), batch.launch.source(op))


def _assertion(message: str) -> Function:
    def check(batch: Batch, condition: Any) -> None:
        if not (condition := defined(condition, "asserts")).all():
            raise LaneError(FailedAssertion(message), ~condition)

    return check


def _print(op: Op) -> Function:
    def show(batch: Batch, *operands: Any) -> None:
        arrays = (x.values if isinstance(x, Undefined) else x for x in operands)
        blocks = zip(arrays, op.operand_types, strict=True)
        values = [spread(array, (batch.size, *kind.shape)) for array, kind in blocks]
        for row, position in enumerate(batch[PROGRAMS].tolist()):
            program = batch.launch.call.program(position)
            print(f"{program}{op.text('prefix')}", *(value[row] for value in values))

    return show


def nothing(op: Op) -> Function:
    return lambda batch: None


def _assembly(op: Op) -> Function:
    # This orders a launch after the one before it, which has always ended here.
    if op.text("asm_string").startswith("griddepcontrol."):
        return lambda batch: np.zeros(1, np.int32)
    raise Undecidable("the interpreter cannot run inline assembly")


RULES: dict[str, Rule] = {
    "tt.call": _call,
    "scf.if": _if,
    "scf.for": _for,
    "scf.while": while_loop,
    "tt.reduce": _reduce,
    "tt.scan": _scan,
    "tt.map_elementwise": _map,
    "tt.get_program_id": _program_id,
    "tt.get_num_programs": _program_count,
    "ub.poison": _poison,
    "tt.assert": lambda op: _assertion(op.text("message")),
    "llvm.intr.assume": lambda op: _assertion("tl.assume is false"),
    "tt.print": _print,
    "tt.elementwise_inline_asm": _assembly,
    "gpu.barrier": nothing,
    "ttg.barrier": nothing,
    "tt.grid_dependency_wait": nothing,
    "tt.grid_dependency_launch_dependents": nothing,
}

"""Runs the blocks of a kernel's IR for a batch of programs, in lockstep."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vkpass.compat.triton_compiler import is_tritons_own
from vkpass.compat.triton_launches import KernelCall
from vkpass.kernels import undefined
from vkpass.kernels.arithmetic import Function, Rule, aligned
from vkpass.kernels.blocks import chosen
from vkpass.kernels.bounds import LaunchMemory, Place
from vkpass.kernels.formats import Array
from vkpass.kernels.ir import Block, Op, Region, Value
from vkpass.results import Undecidable

PROGRAMS: Value = 0
"""The value that holds each program's position in the grid, counted with x fastest."""


class Step(NamedTuple):
    op: Op
    function: Function
    is_pure: bool
    dead: list[Value]
    """The values that no later op needs. Dropping them keeps the rest in the processor's cache."""


class Kernel:
    """A kernel's IR, and the rules to run it by.

    A rule in `pure` gives a function of the op's operands. One in `effects` gives a function of
    the batch and the operands, and deals with undefined operands itself.
    """

    def __init__(
        self, functions: dict[str, Op], pure: Mapping[str, Rule], effects: Mapping[str, Rule]
    ) -> None:
        self.functions, self._pure, self._effects = functions, pure, effects
        self.body = next(iter(functions.values())).regions[0]
        self.ops = [op for function in functions.values() for op in function.walk()]
        self.op_names = {op.name for op in self.ops}
        self.widest = max([1, *(math.prod(t.shape) for op in self.ops for t in op.result_types)])
        self.constants: dict[Value, Any] = {}
        self._uses = Counter(value for op in self.ops for value in op.operands)
        self._has_undefined = any(op.name == "ub.poison" and self.is_used(op) for op in self.ops)
        self._steps: dict[Block, list[Step]] = {}

    def is_used(self, op: Op) -> bool:
        return any(self._uses[value] for value in op.results)

    def steps(self, block: Block) -> list[Step]:
        if block not in self._steps:
            self._steps[block] = self._plan(block)
        return self._steps[block]

    def _plan(self, block: Block) -> list[Step]:
        """The steps for all ops but the last. What depends only on constants is computed now."""
        steps, own, uses = [], {*block.arguments}, Counter[Value]()
        for op in block.ops[:-1]:
            is_pure = op.name in self._pure
            if (is_pure or op.name == "ub.poison") and not self.is_used(op):
                continue
            try:
                function = self._function(op)
            except Undecidable as error:  # It matters only if a program gets this far.
                function, is_pure = _raising(str(error)), False
            if is_pure and all(value in self.constants for value in op.operands):
                results = function(*(self.constants[value] for value in op.operands))
                listed = results if isinstance(results, list) else [results]
                self.constants.update(zip(op.results, listed, strict=True))
                continue
            own.update(op.results)
            read = [value for inner in op.walk() for value in inner.operands]
            uses.update(read)
            dead = [v for v in own.intersection(read + op.results) if uses[v] == self._uses[v]]
            steps.append(Step(op, function, is_pure, dead))
        return steps

    def _function(self, op: Op) -> Function:
        if op.name in self._effects:
            return self._effects[op.name](op)
        if op.name not in self._pure:
            raise Undecidable(f"the interpreter lacks the op {op.name}")
        function = self._pure[op.name](op)
        return undefined.passing_on(op, function) if self._has_undefined else function


def _raising(message: str) -> Function:
    def refuse(*_: Any) -> None:
        raise Undecidable(message)

    return refuse


class Access(NamedTuple):
    """The part of a load, store or atomic of a batch that falls in one tensor."""

    op: Op
    source: str | None
    writes: bool
    place: Place
    programs: Array
    """The positions of the batch's programs."""
    bits: Array | None
    """What a store writes."""

    def lanes(self) -> tuple[Array, Array, Array | None]:
        """For each active lane: its byte offset in the tensor, its program, and what it stores."""
        cells, index, active, extent = self.place
        given = [index, aligned(self.programs, index.ndim), self.bits]
        shape = np.broadcast_shapes(*(x.shape for x in given if x is not None))
        index, programs, *bits = (chosen(x, shape, active).ravel() for x in given if x is not None)
        offsets = index * cells.itemsize + -extent.start % cells.itemsize
        return offsets, programs, bits[0] if bits else None


@dataclass
class Launch:
    """What the batches of one launch share."""

    call: KernelCall
    kernel: Kernel
    memory: LaunchMemory
    observer: Callable[[Access], None] | None = None
    """Sees each access after its bounds are checked, and before it happens."""
    callers: list[Op] = field(default_factory=list)
    """The calls under way. An exception leaves them in place."""
    failure: tuple[Op, Array] | None = None
    """The op that raised, and the programs that were running it."""

    def source(self, op: Op) -> str | None:
        """The line of `op`, or of the innermost call that is not in Triton's own library."""
        lines = (inner.line for inner in (op, *reversed(self.callers)))
        return next((str(line) for line in lines if line and not is_tritons_own(line.file)), None)


class Batch(dict[Value, Any]):
    """The values of some programs. It takes any other value from its parent, cut down to `rows`."""

    def __init__(
        self, launch: Launch, size: int, parent: Mapping[Value, Any], rows: Array | None = None
    ) -> None:
        self.launch, self.size, self._parent, self._rows = launch, size, parent, rows

    def __missing__(self, value: Value) -> Any:
        self[value] = found = taken(self._parent[value], self._rows)
        return found

    def subset(self, rows: Array) -> "Batch":
        return Batch(self.launch, len(rows), self, rows)

    def run(self, region: Region, arguments: Sequence[Any], label: str = "^bb0") -> list[Any]:
        """Run a region from one of its blocks, and return the operands of the op that ends it."""
        block = region[label]
        self.update(zip(block.arguments, arguments, strict=True))
        end = op = block.ops[-1]
        try:
            for op, function, is_pure, dead in self.launch.kernel.steps(block):
                operands = map(self.__getitem__, op.operands)
                results = function(*operands) if is_pure else function(self, *operands)
                if type(results) is list:
                    self.update(zip(op.results, results, strict=True))
                elif op.results:
                    self[op.results[0]] = results
                for value in dead:
                    del self[value]
            op, values = end, [self[value] for value in end.operands]
            return self._jump(region, end, values) if end.successors else values
        except Exception:
            self.launch.failure = self.launch.failure or (op, self[PROGRAMS])
            raise

    def _jump(self, region: Region, op: Op, values: list[Any]) -> list[Any]:
        if op.name == "cf.br":
            return self.run(region, values, op.successors[0])
        if op.name != "cf.cond_br":
            raise Undecidable(f"the interpreter lacks the op {op.name}")
        cut, (then, otherwise) = 1 + op.numbers("operandSegmentSizes")[1], op.successors
        return self.branch(
            values[0], (region, values[1:cut], then), (region, values[cut:], otherwise)
        )

    def branch(self, condition: Any, *arms: tuple[Region, list[Any], str]) -> list[Any]:
        """Run the first arm for the programs whose condition holds, and the second for the rest."""
        condition, parts = undefined.defined(condition, "branches on"), []
        for taking, (region, arguments, label) in zip((condition, ~condition), arms, strict=True):
            if region and taking.all():
                return self.run(region, arguments, label)
            if region and taking.any():
                rows = np.flatnonzero(taking)
                results = self.subset(rows).run(region, [taken(x, rows) for x in arguments], label)
                parts.append((rows, results))
        return self.merged(parts)

    def merged(self, parts: Sequence[tuple[Array, list[Any]]]) -> list[Any]:
        """The values of the whole batch, from the rows and the values of each part of it."""
        if len(parts) == 1:
            return parts[0][1]

        def joined(pieces: Sequence[Array]) -> Array:
            shape = np.broadcast_shapes(*{piece.shape[1:] for piece in pieces})
            result = np.empty((self.size, *shape), np.result_type(*pieces))
            for (rows, _), piece in zip(parts, pieces, strict=True):
                result[rows] = piece
            return result

        def one_value(pieces: Sequence[Any]) -> Any:
            if not any(isinstance(piece, undefined.Undefined) for piece in pieces):
                return joined(pieces)
            values, lanes, origin = undefined.taken_apart(pieces)
            return undefined.marked(joined(values), joined(lanes), origin)

        return [one_value(pieces) for pieces in zip(*(values for _, values in parts), strict=True)]


def taken(value: Any, rows: Array | None) -> Any:
    return value if rows is None or len(value) == 1 else value[rows]

"""Block pointers and tensor descriptors, which address a tile of a strided tensor.

Triton's own passes could turn them into pointers, but those first inline, which drops unused loads.
Either is held as a row of int64: the base, two flags, and the sizes, strides and offsets.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vkpass.kernels import accesses, formats
from vkpass.kernels.arithmetic import Function, Rule, aligned, larger_number, smaller_number
from vkpass.kernels.batch import Batch
from vkpass.kernels.formats import Array
from vkpass.kernels.ir import Op, Type
from vkpass.kernels.undefined import defined
from vkpass.results import Undecidable

_BASE, _PADS_WITH_NAN, _ROUNDS_TO_TF32, _LAYOUT = range(4)
_NAN_PADDING = 2
_TF32_SPARE_BITS = 13

# By Triton's numbers for them: the update for floats, for signed and for unsigned integers.
_ATOMIC = accesses.UPDATES
_REDUCTIONS: dict[int, tuple[Function, ...]] = {
    1: (np.add,) * 3,
    2: (smaller_number, _ATOMIC[7], _ATOMIC[9]),
    3: (larger_number, _ATOMIC[6], _ATOMIC[8]),
    6: (np.bitwise_and,) * 3,
    7: (np.bitwise_or,) * 3,
    8: (np.bitwise_xor,) * 3,
}


def _rows(*columns: Any) -> Array:
    return np.stack(np.broadcast_arrays(*columns), -1).astype(np.int64)


def descriptor(base: Array, layout: Sequence[Any], *, nan: bool, tf32: bool = False) -> Array:
    """`layout` lists the sizes and then the strides."""
    return _rows(base, nan, tf32, *layout, *[0] * (len(layout) // 2))


def _pads_with_nan(op: Op) -> bool:
    return "padding" in op.attributes and op.number("padding") == _NAN_PADDING


def _advance(tile: Array, *offsets: Array) -> Array:
    return tile + _rows(*[0] * (tile.shape[1] - len(offsets)), *offsets)


def _pointers(
    tile: Any, kind: Type, indices: Sequence[Any], checked: Iterable[int]
) -> tuple[Array, Array | None]:
    """The pointers of a tile whose lanes have these indices, and which of them are inside."""
    tile, rank = defined(tile, "takes an address from"), len(indices)
    sizes, strides, offsets = tile[:, _LAYOUT:].T.reshape(3, rank, -1, *[1] * rank)
    pointers, mask, checked = aligned(tile[:, _BASE], rank + 1), None, set(checked)
    for axis, index in enumerate(indices):
        index = offsets[axis] + index.reshape(len(index), *[1] * axis, -1, *[1] * (rank - axis - 1))
        pointers = pointers + index * (strides[axis] * formats.width(kind.element))
        inside = (index >= 0) & (index < sizes[axis])
        if axis in checked and not inside.all():
            mask = inside if mask is None else mask & inside
    return pointers, mask


def _indices(kind: Type, starts: Sequence[Any]) -> list[Array]:
    """A start that is a block, as in a gather, lists the indices along its dimension."""
    starts = [defined(start, "takes an address from") for start in starts]
    return [
        np.broadcast_to(start, (len(start), n)) if start.ndim > 1 else start[:, None] + np.arange(n)
        for start, n in zip(starts, kind.shape, strict=True)
    ]


def _of_block_pointer(op: Op, tile: Any, kind: Type) -> tuple[Array, Array | None]:
    indices = [np.arange(length)[None] for length in kind.shape]
    return _pointers(tile, kind, indices, op.numbers("boundaryCheck"))


def _of_descriptor(tile: Any, kind: Type, starts: Sequence[Any]) -> tuple[Array, Array | None]:
    return _pointers(tile, kind, _indices(kind, starts), range(len(starts)))


def _padding(kind: Type, nan: Array) -> Array:
    values = formats.rounded(np.where(nan, np.nan, 0) if nan.any() else np.zeros(1), kind.element)
    return aligned(values, len(kind.shape) + 1)


def _load(op: Op) -> Function:
    if not op.operand_types[0].target.shape:
        return accesses.RULES[op.name](op)
    other = (
        _padding(op.type, np.array([_pads_with_nan(op)])) if "padding" in op.attributes else None
    )
    return lambda batch, tile: accesses.load(
        batch, op, *_of_block_pointer(op, tile, op.type), other
    )


def _store(op: Op) -> Function:
    if not op.operand_types[0].target.shape:
        return accesses.RULES[op.name](op)

    def store(batch: Batch, tile: Any, values: Any) -> None:
        pointers, mask = _of_block_pointer(op, tile, op.operand_types[1])
        accesses.store(batch, op, pointers, values, mask)

    return store


def _descriptor_load(op: Op) -> Function:
    def load(batch: Batch, tile: Any, *starts: Any) -> Any:
        pointers, mask = _of_descriptor(tile, op.type, starts)
        values = accesses.load(
            batch, op, pointers, mask, _padding(op.type, tile[:, _PADS_WITH_NAN])
        )
        if not (rounds := aligned(tile[:, _ROUNDS_TO_TF32], values.ndim)).any():
            return values
        return np.where(rounds, formats.without_low_bits(values, _TF32_SPARE_BITS), values)

    return load


def _descriptor_store(op: Op) -> Function:
    def store(batch: Batch, tile: Any, values: Any, *starts: Any) -> None:
        pointers, mask = _of_descriptor(tile, op.operand_types[1], starts)
        accesses.store(batch, op, pointers, values, mask)

    return store


def _descriptor_reduce(op: Op) -> Function:
    if op.number("kind") not in _REDUCTIONS:
        raise Undecidable(f"the interpreter lacks kind {op.number('kind')} of {op.name}")
    sign = op.operand_types[0].target.element[0]
    function = _REDUCTIONS[op.number("kind")][{"s": 1, "i": 1, "u": 2}.get(sign, 0)]

    def reduce(batch: Batch, tile: Any, values: Any, *starts: Any) -> None:
        pointers, mask = _of_descriptor(tile, op.operand_types[1], starts)
        accesses.update(batch, op, function, pointers, [values], mask)

    return reduce


PURE_RULES: dict[str, Rule] = {
    "tt.make_tensor_ptr": lambda op: lambda base, *layout: _rows(base, False, False, *layout),
    "tt.advance": lambda op: _advance,
    "tt.make_tensor_descriptor": lambda op: (
        lambda base, *layout: descriptor(base, layout, nan=_pads_with_nan(op))
    ),
}
RULES: dict[str, Rule] = {
    "tt.load": _load,
    "tt.store": _store,
    "tt.descriptor_load": _descriptor_load,
    "tt.descriptor_gather": _descriptor_load,
    "tt.descriptor_store": _descriptor_store,
    "tt.descriptor_reduce": _descriptor_reduce,
}

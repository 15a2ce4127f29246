"""Loads, stores and atomics through blocks of pointers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vkpass.kernels import formats
from vkpass.kernels.arithmetic import Function, Rule, aligned
from vkpass.kernels.batch import PROGRAMS, Access, Batch
from vkpass.kernels.blocks import chosen, spread
from vkpass.kernels.bounds import Place
from vkpass.kernels.formats import Array, from_bits, to_bits, unsigned
from vkpass.kernels.ir import Op
from vkpass.kernels.undefined import Undefined, defined, marked, passing_on

# By Triton's numbers for them. Each takes the old value and the new one.
UPDATES: dict[int, Function] = {
    1: np.bitwise_and,
    2: np.bitwise_or,
    3: np.bitwise_xor,
    4: np.add,
    5: np.add,
    6: np.maximum,
    7: np.minimum,
    8: lambda old, new: np.maximum(unsigned(old), unsigned(new)),
    9: lambda old, new: np.minimum(unsigned(old), unsigned(new)),
    10: lambda old, new: new,
}


def _active(mask: Any) -> Array | None:
    """The lanes that take part, or None if all do."""
    mask = defined(mask, "masks an access with")
    return None if mask is None or np.count_nonzero(mask) == mask.size else mask


def _places(
    batch: Batch,
    op: Op,
    pointers: Any,
    lanes: Array | None,
    width: int,
    *,
    writes: bool,
    bits: Array | None = None,
) -> list[Place]:
    """Check an access, and show it to the launch's observer."""
    if lanes is not None and not np.count_nonzero(lanes):
        return []
    launch, pointers = batch.launch, defined(pointers, "takes an address from", lanes)
    places = launch.memory.locate(pointers, lanes, width, writing=writes)
    if launch.observer:
        for place in places:
            launch.observer(Access(op, launch.source(op), writes, place, batch[PROGRAMS], bits))
    return places


def load(batch: Batch, op: Op, pointers: Any, mask: Any = None, other: Any = None) -> Any:
    element, lanes, bits = op.type.element, _active(mask), None
    width = formats.width(element)
    for place in _places(batch, op, pointers, lanes, width, writes=False):
        part = place.cells.take(place.indices)
        bits = part if bits is None or place.lanes is None else np.where(place.lanes, part, bits)
    values = None if bits is None else from_bits(bits, element)
    if values is not None and element == "ptr":
        values = batch.launch.memory.pointers_from(values)
    if lanes is None:
        return values
    if other is None:
        call = batch.launch.call
        byte_for = call.undefined_lanes
        byte = byte_for(batch.launch.source(op) or call.name) if byte_for else 0
        filler = np.full(width, byte, np.uint8).view(f"u{width}")
        other = aligned(from_bits(filler, element), lanes.ndim)
    if values is None:
        return other
    if isinstance(other, Undefined):
        return marked(np.where(lanes, values, other.values), other.lanes & ~lanes, other.origin)
    return np.where(lanes, values, other)


def store(batch: Batch, op: Op, pointers: Any, values: Any, mask: Any = None) -> None:
    element, lanes = op.operand_types[1].element, _active(mask)
    values = defined(values, "stores", lanes)
    bits = to_bits(
        batch.launch.memory.addresses_of(values) if element == "ptr" else values, element
    )
    places = _places(batch, op, pointers, lanes, bits.itemsize, writes=True, bits=bits)
    for cells, index, part, _ in places:
        shape = index.shape if index.shape == bits.shape else np.broadcast(index, bits).shape
        cells[chosen(index, shape, part)] = chosen(bits, shape, part)


def update(
    batch: Batch, op: Op, function: Function, pointers: Any, operands: Sequence[Any], mask: Any
) -> Array:
    """An atomic. Lanes with the same address take turns, in the order of the batch."""
    kind, lanes = op.operand_types[1], _active(mask)
    element, shape = kind.element, (batch.size, *kind.shape)
    operands = [defined(operand, "stores", lanes) for operand in operands]
    previous = np.zeros(shape, formats.held(element))
    places = _places(batch, op, pointers, lanes, formats.width(element), writes=True)
    for cells, index, part, _ in places:
        index, *given = (chosen(x, shape, part).ravel() for x in (index, *operands))
        old = np.empty(index.shape, previous.dtype)
        for now in _turns(index):
            old[now] = from_bits(cells[index[now]], element)
            new = function(old[now], *(operand[now] for operand in given))
            cells[index[now]] = to_bits(formats.rounded(new, element), element)
        previous[spread(np.asarray(True if part is None else part), shape)] = old
    return previous


def _turns(index: Array) -> list[Array]:
    """Split positions into groups in which no index repeats, keeping the order of repeats."""
    order = np.argsort(index, kind="stable")
    turn = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


def _read_modify_write(op: Op) -> Function:
    function = UPDATES[op.number("atomic_rmw_op")]
    return lambda batch, pointers, new, mask=None: update(
        batch, op, function, pointers, [new], mask
    )


def _compare_and_swap(op: Op) -> Function:
    def swap(old: Array, expected: Array, new: Array) -> Array:
        return np.where(unsigned(old) == unsigned(expected), new, old)

    return lambda batch, pointers, *operands: update(batch, op, swap, pointers, operands, None)


def _load(op: Op) -> Function:
    return lambda batch, *operands: load(batch, op, *operands)


def _store(op: Op) -> Function:
    return lambda batch, *operands: store(batch, op, *operands)


def _integer_to_pointer(op: Op) -> Function:
    return passing_on(op, lambda batch, x: batch.launch.memory.pointers_from(x), 1)


def _pointer_to_integer(op: Op) -> Function:
    return passing_on(op, lambda batch, x: batch.launch.memory.addresses_of(x), 1)


RULES: dict[str, Rule] = {
    "tt.load": _load,
    "tt.store": _store,
    "tt.atomic_load": _load,
    "tt.atomic_store": _store,
    "tt.atomic_rmw": _read_modify_write,
    "tt.atomic_cas": _compare_and_swap,
    "tt.int_to_ptr": _integer_to_pointer,
    "tt.ptr_to_int": _pointer_to_integer,
}

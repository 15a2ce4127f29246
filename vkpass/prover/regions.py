"""Opaque regions: nodes that stand for parts of a graph that were checked some other way."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from vkpass.compat import core
from vkpass.prover.inference import Result
from vkpass.prover.machine import Machine, OpaqueCall, Stream
from vkpass.prover.sites import view_of
from vkpass.prover.sizes import tidy
from vkpass.prover.values import (
    Layout,
    Refusal,
    Storage,
    Tensor,
    byte_offset,
    members,
    signature,
    substitute,
)


def opaque_region(
    key: Hashable,
    operands: Sequence[Any],
    *,
    results: Sequence[Any] = (),
    writes: Sequence[int] = (),
    ordered: bool = False,
) -> tuple[Any, ...]:
    """The target of a region's node.

    Calls with equal `key` are the same function of the values and layouts of `operands`. It may
    write the operands at the positions `writes`. With `ordered`, it may also draw random numbers
    and touch other state. It returns one value for each member of `results`: for an example
    tensor, a new tensor laid out like it; for a position, that operand; and for
    `(position, example of the operand, example of a view of it)`, that view of the operand.
    """
    raise NotImplementedError("an opaque region can be proved about, but not run")


def call_region(
    machine: Machine,
    key: Hashable,
    operands: Sequence[Any],
    *,
    results: Sequence[Any] = (),
    writes: Sequence[int] = (),
    ordered: bool = False,
) -> tuple[Any, ...]:
    storages: dict[int, int] = {}

    def describe(result: Any) -> Result | tuple[int, Layout, Any]:
        if isinstance(result, int):
            return Result(operands[result].layout, 0, result, is_operand=True)
        if isinstance(result, torch.Tensor):
            number = storages.setdefault(core.storage_id(result), len(storages))
            return number, Layout.of(result), byte_offset(result)
        position, base, view = result
        return Result(Layout.of(view), tidy(byte_offset(view) - byte_offset(base)), position)

    described = tuple(map(describe, results))
    fresh = [entry for entry in described if not isinstance(entry, Result)]
    positions = [i for i, operand in enumerate(operands) if isinstance(operand, Tensor)]
    number = machine.session.number
    seen = substitute(operands, Tensor, lambda tensor: [number(tensor.layout.physical())])
    made = [(storage, layout.physical(), offset) for storage, layout, offset in fresh]
    call = OpaqueCall(
        name=str(key),
        head=number(("region", key, signature(seen, []), tuple(writes), *made)),
        reads=range(len(members(operands, Tensor))),
        writes=[positions.index(position) for position in writes],
        sees_offsets=True,
        advances=tuple(Stream) if ordered else (),
    )
    if len(positions) != len(call.reads):
        raise Refusal("an operand of a region is a list of tensors")
    term = machine.perform(call, [operands[i] for i in positions])
    memory, hint = machine.memory, machine.sizes.hint
    shared: dict[int, Storage] = {}
    for storage in storages.values():
        ends = [memory.place(layout, offset).end for s, layout, offset in fresh if s == storage]
        content = machine.terms.apply(("storage", storage), (term,), max(ends, key=hint))
        shared[storage] = memory.storage(content)
    return tuple(
        view_of(operands[entry.operand], entry)  # type: ignore[index]
        if isinstance(entry, Result)
        else Tensor(shared[entry[0]], entry[1], entry[2])
        for entry in described
    )

"""Edit a program. Mutations and the shrinker inspect a `Site` and write through an `Editor`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.inputs.resizing import in_layout_of, refitted
from vkpass.numeric.inputs.variants import similar
from vkpass.programs.program import Call, Input, Program, Ref, map_refs, new_name
from vkpass.programs.slots import Slot, has_effects, slots, with_argument

_NEVER_A_SIZE = ("Tensor", "number", "float", "bool")
_SHAPES = ("size", "shape", "normalized_shape")
_INDEX_TYPES = (torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class Operand:
    """One tensor that a call takes."""

    slot: Slot
    index: int | None
    """Its position, if the slot holds a list."""
    ref: Ref
    tensor: Tensor

    def __str__(self) -> str:
        return self.ref.name


@dataclass(frozen=True)
class Site:
    """One call of a program. The program must have run, so that its values are known."""

    program: Program
    at: int
    custom_ops: Sequence[Any] = ()
    """The user's custom ops, which a mutation may insert."""

    @property
    def call(self) -> Call:
        return self.program.calls[self.at]

    @cached_property
    def slots(self) -> list[Slot]:
        return slots(self.call)

    @cached_property
    def operands(self) -> list[Operand]:
        found = []
        for slot in self.slots:
            listed = isinstance(slot.value, list | tuple)
            for index, item in enumerate(slot.value) if listed else [(None, slot.value)]:
                if isinstance(item, Ref) and (tensor := self.tensor(item)) is not None:
                    found.append(Operand(slot, index, item, tensor))
        return found

    @cached_property
    def results(self) -> list[Ref]:
        """The tensors that the call returns. If it returns none, those that it writes."""
        returned = [ref for ref in map(Ref, self.call.results) if self.tensor(ref) is not None]
        return returned or [operand.ref for operand in self.operands if operand.slot.written]

    def tensor(self, ref: Ref) -> Any:
        value = self.program.values.get(ref.name)
        return value if isinstance(value, Tensor) else None

    def editor(self) -> "Editor":
        return Editor(self.program, self.at)

    def __str__(self) -> str:
        return self.call.stem


class Editor:
    """An editable copy of a program, split at one call. `add_*` methods return the new value."""

    def __init__(self, program: Program, at: int = 0) -> None:
        self.original = program
        self.inputs, self.outputs = dict(program.inputs), list(program.outputs)
        self.earlier = list(program.calls[:at])
        self.here = list(program.calls[at : at + 1])
        """The call itself, then the calls that were added right after it."""
        self.later = list(program.calls[at + 1 :])
        self._taken = program.names

    def name(self, wanted: str) -> str:
        return new_name(wanted, self._taken)

    def _add(self, calls: list[Call], op: str, args: Any, kwargs: Any) -> Ref:
        call = Call(op, args, kwargs, edited=True)
        calls.append(replace(call, results=(self.name(call.stem),)))
        return Ref(calls[-1].results[0])

    def add_before(self, op: str, *args: Any, **kwargs: Any) -> Ref:
        return self._add(self.earlier, op, args, kwargs)

    def add_after(self, op: str, *args: Any, **kwargs: Any) -> Ref:
        return self._add(self.here, op, args, kwargs)

    def add_last(self, op: str, *args: Any, **kwargs: Any) -> Ref:
        return self._add(self.later, op, args, kwargs)

    def add_input_like(self, ref: Ref, shape: Sequence[int] | None = None) -> Ref:
        """Add an input like `ref` with new values. One that has a domain keeps its values."""
        tensor, given = self.original.values[ref.name], self.inputs.get(ref.name)
        name = self.name(ref.name if given else "extra")
        if given and given.domain:
            data = refitted(tensor, tensor.shape if shape is None else shape)
        else:
            data = similar(tensor, shape, seed=len(self._taken))
        self.inputs[name] = (
            replace(given, tensor=as_input_like(data, tensor)) if given else Input(data)
        )
        return Ref(name)

    def change_input(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        given = self.inputs[name]
        self.inputs[name] = replace(given, tensor=as_input_like(change(given.tensor), given.tensor))

    def copy_of(self, call: Call, names: dict[str, str]) -> Call:
        """Copy `call` with its operands renamed by `names`, and add its new results to `names`."""
        copy = call.renamed(names)
        names.update({name: self.name(name) for name in call.results})
        return replace(copy, results=tuple(names[name] for name in call.results), edited=True)

    def set(self, slot: Slot, value: Any) -> "Editor":
        self.here[0] = with_argument(self.here[0], slot.key, value)
        return self

    def set_operand(self, operand: Operand, new: Ref) -> "Editor":
        if operand.index is None:
            return self.set(operand.slot, new)
        key, call = operand.slot.key, self.here[0]
        items = list(call.args[key] if isinstance(key, int) else call.kwargs[key])
        items[operand.index] = new
        return self.set(operand.slot, items)

    def feed(self, operand: Operand, new: Ref) -> "Editor":
        """Like `set_operand`. If the call writes the operand, later calls also read `new`."""
        if operand.slot.written:
            self.redirect(operand.ref, new)
        return self.set_operand(operand, new)

    def redirect(self, old: Ref, new: Ref) -> "Editor":
        """Make the later calls, and the caller, read `new` in place of `old`."""
        self.later = [call.renamed({old.name: new.name}) for call in self.later]
        self.outputs = [new.name if name == old.name else name for name in self.outputs]
        return self

    def returning(self, *refs: Ref) -> "Editor":
        self.outputs += [ref.name for ref in refs]
        return self

    def done(self, change: str) -> Program:
        calls = (*self.earlier, *self.here, *self.later)
        return changed(
            self.original, change, inputs=self.inputs, calls=calls, outputs=tuple(self.outputs)
        )


def as_input_like(data: Tensor, original: Tensor) -> Tensor:
    """Make `data` a leaf that is a parameter, or needs a gradient, if `original` is or does."""
    needs_gradient = original.requires_grad and data.is_floating_point()
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(data.detach(), requires_grad=needs_gradient)
    return data.detach().requires_grad_(needs_gradient)


def changed(original: Program, change: str, **fields: Any) -> Program:
    """Replace `fields`, then drop the calls and inputs that the change left without a reader."""
    program = replace(original, changes=(*original.changes, change), values={}, **fields)
    was_used, needed, kept = original.used, set(program.outputs), []
    for call in reversed(program.calls):
        orphaned = was_used.intersection(call.results) and needed.isdisjoint(call.results)
        if not orphaned or has_effects(call):
            kept.append(call)
            needed.update(call.operands)
    inputs = {name: given for name, given in program.inputs.items() if name in needed}
    return replace(program, inputs=inputs, calls=tuple(reversed(kept)))


def subprogram(program: Program, kept: Collection[int], change: str) -> Program:
    """Keep only the calls at `kept`. Values that cross the cut become inputs and outputs."""
    calls = [call for at, call in enumerate(program.calls) if at in kept]
    others = [call for at, call in enumerate(program.calls) if at not in kept]
    defined = [name for call in calls for name in call.results]
    inputs = dict(program.inputs)
    for name in (name for call in calls for name in call.operands):
        if name not in inputs and name not in defined and isinstance(program.values[name], Tensor):
            inputs[name] = Input(_as_input(program.values[name]))

    def operand(ref: Ref) -> Any:
        return ref if ref.name in inputs or ref.name in defined else program.values[ref.name]

    calls = [
        replace(call, args=map_refs(call.args, operand), kwargs=map_refs(call.kwargs, operand))
        for call in calls
    ]
    wanted = {*program.outputs, *(name for call in others for name in call.operands)}
    outputs = [n for n in defined if n in wanted and isinstance(program.values[n], Tensor)]
    return changed(program, change, inputs=inputs, calls=tuple(calls), outputs=tuple(outputs))


def _as_input(value: Tensor) -> Tensor:
    """Make an input of an intermediate. If it is all NaN it was never written, so draw values."""
    unwritten = value.is_floating_point() and bool(value.float().isnan().all())
    return similar(value) if unwritten else value


def sizes_in(program: Program) -> list[int]:
    """List the sizes above 1: first those of the inputs, then those in the arguments of calls."""
    sizes = [size for tensor in program.tensors for size in tensor.shape]
    for call in program.calls:
        for slot in filter(_may_hold_sizes, slots(call)):
            sizes += slot.value if isinstance(slot.value, list | tuple) else [slot.value]
    return list(dict.fromkeys(size for size in sizes if type(size) is int and 1 < size < 2**31))


def scaled_sizes(program: Program, old: int, new: int) -> dict[int, int]:
    return {size: size // old * new for size in sizes_in(program) if size % old == 0}


def resized(
    program: Program, sizes: Mapping[int, int], change: str, *, only_shapes: bool = False
) -> Program:
    """Replace sizes in the inputs and in the arguments of calls.

    A slice bound may equal a size by chance. With `only_shapes`, only shape arguments change.
    """

    def other(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(other, value))
        return sizes.get(value, value) if type(value) is int else value

    inputs = dict(program.inputs)
    for name, given in program.inputs.items():
        data, shape = given.tensor, other(list(given.tensor.shape))
        if shape != list(data.shape):
            data = refitted(data, shape)
        if data.dtype in _INDEX_TYPES and data.numel() and not given.domain:
            shrunk = [new for old, new in sizes.items() if 0 < new <= int(data.max()) < old]
            data = data % min(shrunk) if shrunk else data  # keep indices in range
        if data is not given.tensor:
            data = in_layout_of(given.tensor, data)
            inputs[name] = replace(given, tensor=as_input_like(data, given.tensor))
    calls = []
    for call in program.calls:
        for slot in filter(_may_hold_sizes, slots(call)):
            if other(slot.value) != slot.value and (not only_shapes or slot.name in _SHAPES):
                call = replace(with_argument(call, slot.key, other(slot.value)), edited=False)
        calls.append(call)
    return changed(program, change, inputs=inputs, calls=tuple(calls))


def _may_hold_sizes(slot: Slot) -> bool:
    return slot.given and not slot.is_dim and slot.type not in _NEVER_A_SIZE


def fewer_outputs(program: Program) -> Iterator[Program]:
    for position, name in enumerate(program.outputs[:4] if len(program.outputs) > 1 else ()):
        outputs = program.outputs[:position] + program.outputs[position + 1 :]
        yield changed(program, f"{name} is not returned", outputs=outputs)

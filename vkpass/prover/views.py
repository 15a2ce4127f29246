"""Rules for the ops that address a storage directly: slices, scatters and copies.

Each takes the machine and the op's arguments in schema order, and returns `NotImplemented` to
leave the call to the general rule. Other views are inferred from fake tensors.
"""

from collections.abc import Callable
from typing import Any

import torch

from vkpass.compat.shapes import Max, Min
from vkpass.prover.machine import Machine
from vkpass.prover.sizes import Size, divide, tidy
from vkpass.prover.values import Invalid, Layout, Refusal, Tensor

aten = torch.ops.aten

_NO_END = 2**63 - 1

RULES: dict[str, Callable[..., Any]] = {}
"""The rule for each overload, by name."""


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _dimension(tensor: Tensor, dim: int) -> int:
    rank = len(tensor.layout.shape)
    if not -rank <= dim < rank:
        raise Refusal(f"dimension {dim} is out of range")
    return dim % rank


def _along(tensor: Tensor, dim: int, start: Size, kept: list[tuple[Size, Size]]) -> Tensor:
    """The view that starts at `start` along `dim`, with `kept` in place of that dimension."""
    shape, strides, dtype, device = tensor.layout
    layout = Layout(
        (*shape[:dim], *[size for size, _ in kept], *shape[dim + 1 :]),
        (*strides[:dim], *[stride for _, stride in kept], *strides[dim + 1 :]),
        dtype,
        device,
    )
    offset = tidy(tensor.offset + start * strides[dim] * dtype.itemsize)
    return Tensor(tensor.storage, layout, offset)


def _non_negative(machine: Machine, index: Size, size: Size) -> Size:
    if machine.sizes.at_most(0, index):
        return index
    if machine.sizes.at_most(index, -1):
        return tidy(index + size)
    raise Refusal(f"the sign of index {index} is not known")


def _clamp(machine: Machine, index: Size, low: Size, high: Size) -> Size:
    at_most = machine.sizes.at_most
    if not at_most(low, index):
        index = low if at_most(index, low) else tidy(Max(low, index))
    if at_most(index, high):
        return index
    return high if at_most(high, index) else tidy(Min(index, high))


@_rule("aten.slice.Tensor")
def _slice(machine: Machine, tensor: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    dim, step = _dimension(tensor, dim), tidy(step)
    size = tensor.layout.shape[dim]
    if not machine.sizes.at_most(1, step):
        raise Refusal("the step of a slice must be positive")
    start, end = tidy(0 if start is None else start), tidy(_NO_END if end is None else end)
    end = size if end == _NO_END else end
    start = _clamp(machine, _non_negative(machine, start, size), 0, size)
    end = _clamp(machine, _non_negative(machine, end, size), start, size)
    length = tidy(end - start)
    if step != 1:
        scalar = machine.sizes.scalar
        length = tidy(scalar(tidy(length + step - 1)) // scalar(step))
    return _along(tensor, dim, start, [(length, tidy(tensor.layout.strides[dim] * step))])


@_rule("aten.select.int")
def _select(machine: Machine, tensor: Tensor, dim: int, index: Any) -> Tensor:
    dim = _dimension(tensor, dim)
    size = tensor.layout.shape[dim]
    index = _non_negative(machine, tidy(index), size)
    if not (machine.sizes.at_most(0, index) and machine.sizes.at_most(index + 1, size)):
        raise Invalid(f"index {index} may be out of range for size {size}")
    return _along(tensor, dim, index, [])


@_rule("aten.as_strided.default", "prims.as_strided.default", "aten._reshape_alias.default")
def _as_strided(
    machine: Machine, tensor: Tensor, shape: Any, strides: Any, start: Any = None
) -> Tensor:
    layout = tensor.layout._replace(
        shape=tuple(map(tidy, shape)), strides=tuple(map(tidy, strides))
    )
    offset = tensor.offset if start is None else tidy(tidy(start) * layout.dtype.itemsize)
    at_most = machine.sizes.at_most
    if not all(at_most(0, number) for number in (*layout.shape, *layout.strides, offset)):
        raise Refusal("a size, stride or offset may be negative")
    if not at_most(machine.memory.place(layout, offset).end, tensor.storage.size):
        raise Invalid("the view may reach past the end of its storage")
    return Tensor(tensor.storage, layout, offset)


def may_lag(source: Layout, target: Layout, non_blocking: Any) -> bool:
    """True for a copy to the host that the host does not wait for."""
    return bool(non_blocking) and target.device.type == "cpu" and source.device.type != "cpu"


@_rule("aten.copy_.default")
def copy_into(machine: Machine, target: Tensor, source: Any, non_blocking: bool = False) -> Any:
    memory = machine.memory
    if not isinstance(source, Tensor) or may_lag(source.layout, target.layout, non_blocking):
        return NotImplemented
    if memory.may_overlap(target, source) and not memory.same_view(target, source):
        return NotImplemented
    memory.write(target, memory.converted(source, target.layout))
    return target


def _writable_copy(machine: Machine, tensor: Tensor) -> Tensor:
    """The copy that `copy` and the scatters start from."""
    layout = tensor.layout
    if any(n != 1 and step == 0 for n, step in zip(layout.shape, layout.strides, strict=True)):
        return machine.call(aten.clone.default, tensor)
    copy = machine.memory.clone_with_storage(tensor)
    copy.storage.size = tensor.storage.size
    return copy


@_rule("aten.copy.default")
def _copy(machine: Machine, target: Tensor, source: Any, non_blocking: bool) -> Any:
    return copy_into(machine, _writable_copy(machine, target), source, non_blocking)


def _scatter(view: Any) -> Callable[..., Tensor]:
    def scatter(machine: Machine, base: Tensor, source: Tensor, *where: Any) -> Tensor:
        result = _writable_copy(machine, base)
        part = machine.call(view, result, *where)
        have, need = source.layout.shape, part.layout.shape
        if len(have) != len(need) or not all(map(machine.sizes.equal, have, need)):
            raise Invalid(f"it scatters shape {list(have)} into shape {list(need)}")
        copy_into(machine, part, source)
        return result

    return scatter


RULES["aten.slice_scatter.default"] = _scatter(aten.slice.Tensor)
RULES["aten.select_scatter.default"] = _scatter(aten.select.int)
RULES["aten.diagonal_scatter.default"] = _scatter(aten.diagonal.default)
RULES["aten.as_strided_scatter.default"] = _scatter(aten.as_strided.default)


@_rule("prims.device_put.default")
def _device_put(machine: Machine, tensor: Tensor, device: Any, non_blocking: bool) -> Tensor:
    return machine.call(aten.to.device, tensor, device, tensor.layout.dtype, non_blocking)


@_rule("aten.sym_size.int", "aten.size.int")
def _size(machine: Machine, tensor: Tensor, dim: int) -> Any:
    return machine.sizes.scalar(tensor.layout.shape[dim])


@_rule("aten.sym_stride.int", "aten.stride.int")
def _stride(machine: Machine, tensor: Tensor, dim: int) -> Any:
    return machine.sizes.scalar(tensor.layout.strides[dim])


@_rule("aten.sym_numel.default", "aten.numel.default")
def _numel(machine: Machine, tensor: Tensor) -> Any:
    return _in_elements(machine, tensor, machine.memory.place(tensor.layout).count)


@_rule("aten.sym_storage_offset.default", "aten.storage_offset.default")
def _storage_offset(machine: Machine, tensor: Tensor) -> Any:
    return _in_elements(machine, tensor, tensor.offset)


def _in_elements(machine: Machine, tensor: Tensor, size: Size) -> Any:
    return machine.sizes.scalar(divide(size, tensor.layout.dtype.itemsize)[0])


@_rule("prims._sink_tokens.default")
def _sink_tokens(machine: Machine, tokens: Any) -> None:
    """Do nothing: the prover takes the order of effects from the graph, not from tokens."""

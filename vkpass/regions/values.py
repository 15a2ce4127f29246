"""Recompute the fake value of every node, because a pass may leave metadata stale or absent."""

import copy
import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from vkpass.compat.core import TRITON_FUNCTIONAL, FakeTensor, no_dispatch_modes, pytree, storage_id
from vkpass.compat.dispatch import dense_kernel
from vkpass.compat.fakes import faking
from vkpass.compat.triton_nodes import is_launch
from vkpass.differ.matcher import Matching
from vkpass.differ.outlines import Entry
from vkpass.ops.layers import runs_only_torch
from vkpass.ops.observing import traced_value
from vkpass.ops.wrappers import clone_keywords
from vkpass.results import Undecidable
from vkpass.values.example import traced_size
from vkpass.values.fake_calls import FakeCalls
from vkpass.values.sizes import Assignment
from vkpass.values.snapshot import attribute
from vkpass.values.tensors import by_storage, is_strided, tensors_in

SEVERAL = (list, tuple, dict)
"""What an op with several results returns."""

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def type_key(value: Any) -> Hashable:
    """Dtype, device and shape. A symbolic size is compared as text, which adds no guard."""
    if isinstance(value, SEVERAL):
        return tuple(map(type_key, tensors_in(value)))
    if isinstance(value, Tensor):
        return value.dtype, value.device, *map(_size_key, value.shape)
    return str(value) if isinstance(value, (*_SYMBOLIC, int, float)) else None


def layout_key(value: Any) -> Hashable:
    """`type_key`, the storage offset, and the strides of the dimensions that are not 1."""
    if isinstance(value, SEVERAL):
        return tuple(map(layout_key, tensors_in(value)))
    if not is_strided(value):
        return type_key(value)
    pairs = zip(value.shape, value.stride(), strict=True)
    strides = [_size_key(step) for size, step in pairs if _size_key(size) != 1]
    return type_key(value), _size_key(value.storage_offset()), *strides


def _size_key(size: Any) -> Hashable:
    if type(size) is int:
        return size
    text = str(size)
    return int(text) if text.isdigit() else text


def stored_elements(values: Sequence[Any]) -> int:
    """The size of the storages behind some tensors, each counted once."""
    groups = by_storage(tensors_in(list(values))).values()
    return sum(group[0].untyped_storage().nbytes() // group[0].element_size() for group in groups)


def largest_tensor(values: Sequence[Any], at: Assignment | None = None) -> int:
    shapes = (tensor.shape for tensor in tensors_in(list(values)))
    return max((math.prod(traced_size(n, at) for n in shape) for shape in shapes), default=0)


def propagate(matching: Matching, modules: tuple[GraphModule, GraphModule]) -> list[list[Any]]:
    """A value for each node on each side. If an op raises, its recorded value is used."""
    before = matching.before
    inputs = [traced_value(before.entries[i].node) for i in before.find("placeholder")]
    mode = next((value.fake_mode for value in inputs if isinstance(value, FakeTensor)), None)
    if mode is None:
        raise Undecidable("the graph's inputs carry no traced values")
    values: list[list[Any]] = [[], []]
    calls = FakeCalls(mode)
    with faking(mode):
        for side, module, own in zip(matching.sides, modules, values, strict=True):
            known: dict[Node, Any] = {}
            remaining = iter(inputs)
            for key, entry in zip(side.keys, side.entries, strict=True):
                operands = [own[operand] for operand in entry.operands]
                compute = partial(_value_of, entry, module, known, mode)
                if entry.op == "placeholder":
                    value = next(remaining)
                else:
                    value = calls.result(key, operands, compute) if entry.is_op else compute()
                known[entry.node] = value
                own.append(value)
    return values


def _value_of(entry: Entry, module: GraphModule, known: dict[Node, Any], mode: Any) -> Any:
    value = _evaluate(module, entry.node, known, mode)
    is_new = entry.is_op and not entry.aliases
    return _with_real_strides(value, module, entry.node, known, mode) if is_new else value


def _fresh_like(tensor: Tensor, device: Any = None) -> Tensor:
    options: dict[str, Any] = {"dtype": tensor.dtype, "device": device or tensor.device}
    return torch.empty_strided(tensor.shape, tensor.stride(), **options)


def _with_real_strides(
    value: Any, module: GraphModule, node: Node, known: dict[Node, Any], mode: Any
) -> Any:
    """A meta kernel may ignore a layout that the CPU's kernel keeps, as convolution's does."""
    operands = {operand: known[operand] for operand in node.all_input_nodes}
    results, given = list(tensors_in(value)), list(tensors_in(operands))
    if not any(tensor.is_meta for tensor in results) or not all(map(is_strided, results + given)):
        return value
    if not set(map(storage_id, results)).isdisjoint(map(storage_id, given)):
        return value
    on_cpu = {
        operand: pytree.tree_map_only(Tensor, lambda tensor: _fresh_like(tensor, "cpu"), own)
        for operand, own in operands.items()
    }
    real = _evaluate(module, node, on_cpu, mode)
    if pytree.tree_structure(real) != pytree.tree_structure(value):
        return value

    def restrided(meta: Any, cpu: Any) -> Any:
        if not (is_strided(meta) and is_strided(cpu)) or cpu.is_meta:
            return meta
        twin = _fresh_like(cpu, meta.device)
        differs = type_key(twin) == type_key(meta) and layout_key(twin) != layout_key(meta)
        return twin if differs else meta

    return pytree.tree_map(restrided, value, real)


def _evaluate(module: GraphModule, node: Node, known: dict[Node, Any], mode: Any) -> Any:
    target: Any = node.target
    if node.op == "output" or (is_launch(target) and target is not TRITON_FUNCTIONAL):
        return None
    try:
        if node.op == "get_attr":
            value = attribute(module, target)
            real = isinstance(value, Tensor) and not isinstance(value, FakeTensor)
            return mode.from_tensor(value, static_shapes=True) if real else value
        args: Any = map_arg(node.args, known.__getitem__)
        kwargs: Any = map_arg(node.kwargs, known.__getitem__)
        if node.op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        if keywords := clone_keywords(node):
            return dense_kernel(target)(*args, **{**kwargs, **keywords})
        if node.op == "call_module" and not runs_only_torch(target := attribute(module, target)):
            with no_dispatch_modes():  # The layer may keep the fake tensors that it sees.
                target = copy.deepcopy(target)
        return target(*args, **kwargs)
    except Exception:  # the real run of the region will show which side is at fault
        return traced_value(node)

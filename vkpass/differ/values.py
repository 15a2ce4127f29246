"""The fake value of every node, worked out afresh: a pass may leave metadata stale or absent."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from vkpass.capture.snapshot import attribute, traced_value
from vkpass.capture.tensors import is_plain, tensors_in
from vkpass.compat.core import CLONED_ARGUMENTS_KEY, TRITON_FUNCTIONAL, FakeTensor
from vkpass.compat.dispatch import CLONE_OPTIONS, dense_kernel
from vkpass.compat.propagation import replaying
from vkpass.compat.triton_nodes import is_launch
from vkpass.differ.matcher import NONE, Matching
from vkpass.results import Undecidable

SEVERAL = (list, tuple, dict)
"""What an op with several results returns."""

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def type_key(value: Any) -> Hashable:
    """Dtype and shape. Symbolic sizes go by their text, as comparing them would add a guard."""
    if isinstance(value, SEVERAL):
        return tuple(map(type_key, tensors_in(value)))
    if isinstance(value, Tensor):
        return value.dtype, value.device, *map(_size_key, value.shape)
    return str(value) if isinstance(value, (*_SYMBOLIC, int, float)) else None


def layout_key(value: Any) -> Hashable:
    """The type, the offset and the strides that matter."""
    if isinstance(value, SEVERAL):
        return tuple(map(layout_key, tensors_in(value)))
    if not is_plain(value):
        return type_key(value)
    pairs = zip(value.shape, value.stride(), strict=True)
    strides = [_size_key(step) for size, step in pairs if _size_key(size) != 1]
    return type_key(value), _size_key(value.storage_offset()), *strides


def _size_key(size: Any) -> Hashable:
    if type(size) is int:
        return size
    text = str(size)
    return int(text) if text.isdigit() else text


def propagate(matching: Matching, modules: tuple[GraphModule, GraphModule]) -> list[list[Any]]:
    """A value for each node on each side. Where an op raises, its recorded value stands in."""
    before, after = matching.before, matching.after
    inputs = [traced_value(before.entries[i].node) for i in before.find("placeholder")]
    mode = next((value.fake_mode for value in inputs if isinstance(value, FakeTensor)), None)
    if mode is None:
        raise Undecidable("the graph's inputs carry no traced values")
    values: list[list[Any]] = []
    with replaying(mode):
        for side, module in zip((before, after), modules, strict=True):
            known: dict[Node, Any] = {}
            own: list[Any] = []
            values.append(own)
            remaining = iter(inputs)
            for position, entry in enumerate(side.entries):
                twin = side.partner[position] if side is after else NONE
                if entry.op == "placeholder":
                    value = next(remaining)
                elif twin != NONE and not entry.aliases and _same_call(matching, twin, values):
                    value = values[0][twin]
                else:
                    value = _evaluate(module, entry.node, known, mode)
                known[entry.node] = value
                own.append(value)
    return values


def _same_call(matching: Matching, old: int, values: list[list[Any]]) -> bool:
    pairs = matching.operands(old, matching.before.partner[old])
    ends = ((values[0][one], values[1][other]) for one, other in pairs)
    return bool(pairs) and all(a is b or layout_key(a) == layout_key(b) for a, b in ends)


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
        if node.meta.get(CLONED_ARGUMENTS_KEY) is not None and target in CLONE_OPTIONS:
            kwargs = {**kwargs, CLONE_OPTIONS[target]: tuple(node.meta[CLONED_ARGUMENTS_KEY])}
            return dense_kernel(target)(*args, **kwargs)
        return (attribute(module, target) if node.op == "call_module" else target)(*args, **kwargs)
    except Exception:  # running the region for real will show whose fault this is
        return traced_value(node)

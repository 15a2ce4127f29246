"""The inverse of each view: from a tensor and a new value for its view, the updated tensor."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Node

from vkpass.passes.support import layouts
from vkpass.passes.support.builder import Builder
from vkpass.passes.support.effects import is_unpacking, named_arguments, value
from vkpass.passes.support.views import RESHAPES, VIEW_OF_SCATTER, viewed

aten = torch.ops.aten

# A rule gets the builder, the view's node, the tensor as it is now, and the view's new value.
Rule = Callable[[Builder, Any, Node, Node], Node]


def parent_of(view: Any) -> Node:
    """The tensor that a view, or one chunk of a split, was taken from."""
    return viewed(view.args[0] if is_unpacking(view) else view)  # type: ignore[return-value]


def inverse_of(view: Any) -> Rule | None:
    if is_unpacking(view):
        return _CHUNK_RULES.get(view.args[0].target)
    own, parent = value(view), value(parent_of(view))
    if view.target in RESHAPES:
        return _reshape if layouts.surely(own.numel() == parent.numel()) else None
    if view.target is aten.view.dtype and own.element_size() != parent.element_size():
        return None
    if view.target is aten.as_strided.default and not layouts.stays_inside(own, parent):
        return None
    return _RULES.get(view.target)


def _after_self(view: Node) -> list[Any]:
    return list(named_arguments(view).values())[1:]


def _reshape(build: Builder, view: Node, tensor: Node, new: Node) -> Node:
    if layouts.equal(value(new).shape, value(tensor).shape):
        return new
    op = (
        aten.view.default if layouts.same_strides(value(new), value(view)) else aten.reshape.default
    )
    return build.call(op, new, build.sizes(tensor))


def _scatter(op: Any, build: Builder, view: Node, tensor: Node, new: Node) -> Node:
    return build.call(op, tensor, new, *_after_self(view))


def _repeat(build: Builder, view: Node, tensor: Node, new: Node) -> Node:
    return build.call(view.target, new, *_after_self(view))


def _permute(build: Builder, view: Node, tensor: Node, new: Node) -> Node:
    (order,) = _after_self(view)
    inverse = sorted(range(len(order)), key=lambda i: order[i] % len(order))
    return build.call(aten.permute.default, new, inverse)


def _reinterpret(build: Builder, view: Node, tensor: Node, new: Node) -> Node:
    return build.call(aten.view.dtype, new, value(tensor).dtype)


def _chunk(build: Builder, view: Any, tensor: Node, new: Node) -> Node:
    split, add = view.args[0], partial(build.arithmetic, operator.add)
    index = view.args[1] % len(value(split))
    sizes, dim = _after_self(split)
    if isinstance(sizes, list | tuple):
        start, size = reduce(add, sizes[:index], 0), sizes[index]
    else:
        start, size = build.arithmetic(operator.mul, sizes, index), sizes
    dim %= value(tensor).dim()
    return build.call(aten.slice_scatter.default, tensor, new, dim, start, add(start, size))


def _row(build: Builder, view: Any, tensor: Node, new: Node) -> Node:
    return build.call(
        aten.select_scatter.default, tensor, new, *_after_self(view.args[0]), view.args[1]
    )


_RULES: dict[Any, Rule] = {
    **{view: partial(_scatter, op) for op, view in VIEW_OF_SCATTER.items() if view not in RESHAPES},
    aten.t.default: _repeat,
    aten.transpose.int: _repeat,
    aten.permute.default: _permute,
    aten.view.dtype: _reinterpret,
}

_CHUNK_RULES: dict[Any, Rule] = {
    aten.split.Tensor: _chunk,
    aten.split_with_sizes.default: _chunk,
    aten.unsafe_split.Tensor: _chunk,
    aten.unsafe_split_with_sizes.default: _chunk,
    aten.unbind.int: _row,
}

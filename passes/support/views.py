"""Which nodes are views, and of what."""

from functools import cache
from typing import Any

import torch
from torch.fx import Node

from vkpass.compat.core import OpOverload, schema_of
from vkpass.compat.operators import RESHAPE_ALIAS, UNSAFE_VIEW
from vkpass.passes.support.effects import is_unpacking, named_arguments

aten = torch.ops.aten

RESHAPES = frozenset(
    {
        aten.alias.default,
        aten.detach.default,
        aten.expand.default,
        aten.flatten.using_ints,
        aten.reshape.default,
        aten.squeeze.default,
        aten.squeeze.dim,
        aten.squeeze.dims,
        aten.unflatten.int,
        aten.unsqueeze.default,
        aten.view.default,
        RESHAPE_ALIAS,
        UNSAFE_VIEW,
    }
)
"""Views that keep the elements in row-major order, provided that they keep their number."""

TRANSPOSES = frozenset({aten.t.default, aten.transpose.int, aten.permute.default})

VIEW_OF_SCATTER = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
    aten.copy.default: aten.alias.default,
}
"""`scatter(x, y, *args)` is a copy of `x`, with its strides, whose `view(x, *args)` holds `y`."""

ALLOCATORS = frozenset(
    {
        aten.empty.memory_format,
        aten.empty_like.default,
        aten.empty_strided.default,
        aten.new_empty.default,
    }
)

LAYOUT_READERS = ALLOCATORS | {
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
}
"""Ops that read only the layout of their operand."""

_UNDECLARED_VIEWS = frozenset(
    {
        UNSAFE_VIEW,
        aten.unsafe_chunk.default,
        aten.unsafe_split.Tensor,
        aten.unsafe_split_with_sizes.default,
    }
)


def viewed(node: Node) -> Node | None:
    """The input whose memory the result may be. For `getitem`, the node that it unpacks."""
    if is_unpacking(node):
        source = node.args[0]
    elif isinstance(node.target, OpOverload) and (name := _aliased_argument(node.target)):
        source = named_arguments(node)[name]
    else:
        return None
    return source if isinstance(source, Node) else None


@cache
def returns_alias(op: Any) -> bool:
    return op in _UNDECLARED_VIEWS or any(result.alias_info for result in schema_of(op).returns)


@cache
def _aliased_argument(op: Any) -> str | None:
    schema = schema_of(op)
    if op in _UNDECLARED_VIEWS:
        return schema.arguments[0].name
    if len(schema.returns) != 1 or not (result := schema.returns[0].alias_info):
        return None
    annotated = [a for a in schema.arguments if a.alias_info]
    same_set = [
        a for a in annotated if a.alias_info and a.alias_info.before_set & result.before_set
    ]
    return next((a.name for a in same_set or annotated), None)

"""Wrapped ops that return what they write: those tagged `out` or `inplace`, from torch 2.13."""

import operator
from typing import Any

import torch
from torch.fx import Node

from vkpass.compat.core import AUTO_FUNCTIONALIZED_V2, schema_of
from vkpass.passes.support.builder import Builder
from vkpass.passes.support.effects import mutable_names, op_of
from vkpass.passes.support.views import returns_alias
from vkpass.passes.support.wrappers import Wrapped


def separate_results(build: Builder) -> None:
    """Rewrite these calls so that no used result of a wrapper shares memory with another."""
    is_edited = False
    for node in build.graph.find_nodes(op="call_function", target=AUTO_FUNCTIONALIZED_V2):
        op = op_of(node)
        if op is None or not returns_alias(op):
            continue
        if f"_{mutable_names(op)[0]}_dtype" in node.kwargs:
            _allocate_and_call(build, node, op)
        elif (call := Wrapped.read(node)) and len(schema_of(op).returns) == 1:
            _use_the_copy(build, call, op)
        is_edited = True
    if is_edited:
        build.refresh()


def _allocate_and_call(build: Builder, node: Node, op: Any) -> None:
    """Allocate the outputs of an `out` op, of which its wrapper holds only the layouts."""
    kwargs = dict(node.kwargs)
    kwargs.pop("_all_bases", None)
    with build.before(node):
        for name in mutable_names(op):
            size, stride, dtype, device = (
                kwargs.pop(f"_{name}_{key}") for key in ("size", "stride", "dtype", "device")
            )
            allocate = torch.ops.aten.empty_strided.default
            kwargs[name] = build.call(allocate, size, stride, dtype=dtype, device=device)
        node.replace_all_uses_with(build.call_by_name(op, kwargs))
    build.graph.erase_node(node)


def _use_the_copy(build: Builder, call: Wrapped, op: Any) -> None:
    """Replace the result of an `inplace` op by the updated copy of its first argument."""
    argument, results = call.mutable[mutable_names(op)[0]], call.results()
    copy = next(iter(results.get(argument.path, ())), None)
    for result in results.get((0,), ()):
        with build.before(result):
            copy = copy or build.call(operator.getitem, call.node, *argument.path)
            call.node.append(copy)
            same = build.call(argument.view, copy, *argument.view_args) if argument.view else copy
        result.replace_all_uses_with(same)
        build.graph.erase_node(result)

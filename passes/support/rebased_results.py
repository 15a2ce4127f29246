"""Restores storage offsets. Newer torch copies a kernel's dense argument to offset 0."""

from typing import Any

import torch
from torch.fx import Node

from vkpass.compat.core import TRITON_FUNCTIONAL, OpOverload
from vkpass.passes.support import layouts
from vkpass.passes.support.builder import Builder, laid_out_like
from vkpass.passes.support.effects import is_unpacking, value
from vkpass.passes.support.views import VIEW_OF_SCATTER, viewed
from vkpass.passes.support.wrappers import Path, Wrapped

aten = torch.ops.aten

_SEE_OFFSETS = (
    aten.as_strided,
    aten.as_strided_,
    aten.as_strided_copy,
    aten.set_,
    aten.sym_storage_offset,
)


def restore_offsets(build: Builder) -> None:
    """Give each copied argument its operand's offset, unless a user could see the difference."""
    for node in build.graph.find_nodes(op="call_function", target=TRITON_FUNCTIONAL):
        if call := Wrapped.read(node):
            for path in call.operands:
                _restore(build, call, path)


def _restore(build: Builder, call: Wrapped, path: Path) -> None:
    copy, operand = call.fake_result(path), call.operands[path]
    if copy is None or value(operand) is None or layouts.same_offset(copy, value(operand)):
        return
    views = _views_of(call.results().get(path, []))
    if all(_ignores_offset(user, view) for view in views for user in view.users):
        call.node.meta["val"] = {**value(call.node), path[0]: build.infer(laid_out_like, operand)}
        for view in sorted(views):
            view.meta["val"] = build.infer(view.target, *view.args, **view.kwargs)


def _views_of(results: list[Node]) -> list[Node]:
    views = list(results)
    for view in views:  # the list grows
        views += [user for user in view.users if viewed(user) is view]
    return views


def _ignores_offset(user: Any, tensor: Node) -> bool:
    if not isinstance(user.target, OpOverload):
        return is_unpacking(user)
    keeps_offset = user.target in VIEW_OF_SCATTER and user.args[0] is tensor
    is_builtin = user.target.namespace == "aten"
    return is_builtin and not keeps_offset and user.target.overloadpacket not in _SEE_OFFSETS

"""Replace writes with ops that return new tensors."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

import vkpass
from vkpass.compat.core import (
    AUTO_FUNCTIONALIZED,
    AUTO_FUNCTIONALIZED_V2,
    TRITON_FUNCTIONAL,
    schema_of,
)
from vkpass.compat.inductor import prefers_v2
from vkpass.compat.operators import can_auto_functionalize
from vkpass.compat.triton_nodes import is_launch
from vkpass.passes.support import effects, layouts
from vkpass.passes.support.base import Pass
from vkpass.passes.support.builder import Builder
from vkpass.passes.support.effects import named_arguments, nodes_in, tensors_in, value
from vkpass.passes.support.memory import Memory, Storage, overlaps_another_argument
from vkpass.passes.support.variants import functional_variant, out_names
from vkpass.passes.support.versions import Versions
from vkpass.passes.support.views import LAYOUT_READERS, returns_alias, viewed
from vkpass.passes.support.wrappers import SLICE_KEYS, STRIDED_KEYS, first_copy_index
from vkpass.passes.support.write_back import inverse_of

aten = torch.ops.aten


@dataclass(frozen=True)
class Functionalize(Pass):
    """Turn in-place ops and Triton launches into their functional forms.

    A `copy_` at the end keeps each input mutation. A write stays in place where the functional form
    could behave differently, as when an op is given one tensor twice.
    """

    version: int | None = None
    """The version of `auto_functionalized`: 1, 2, or None to follow Inductor's setting."""

    def __post_init__(self) -> None:
        if self.version not in (None, 1, 2):
            raise vkpass.UsageError(f"version must be 1, 2 or None, not {self.version!r}")

    def __call__(self, graph: Graph) -> None:
        understood = (node for node in graph.nodes if effects.is_understood(node))
        writes = {node: tensors for node in understood if (tensors := effects.written(node))}
        if writes:
            build = Builder(graph)
            memory = Memory(build)
            writers = _rewritable(build, memory, writes)
            use_v2 = prefers_v2() if self.version is None else self.version == 2
            _Rewriter(build, memory, use_v2).run(writers)


def _rewritable(build: Builder, memory: Memory, writes: dict[Node, list[Node]]) -> set[Node]:
    """The writers to replace. If one must stay, so must all that write the same memory."""
    invertible: set[Node] = set()
    last_read: dict[Storage, Node] = {}
    for node in build.graph.nodes:
        if memory.is_view(node) and node not in writes:
            has_inverse = not isinstance(value(node), Tensor) or inverse_of(node)
            if has_inverse and viewed(node) in invertible:
                invertible.add(node)
            continue
        if node in memory and (not memory.is_view(node) or viewed(node) in invertible):
            invertible.add(node)
        if node.op != "output":
            last_read.update({memory[n]: node for n in node.all_input_nodes if n in memory})

    writers_of: dict[Storage, list[Node]] = defaultdict(list)
    for node, tensors in writes.items():
        for storage in {memory[tensor] for tensor in tensors if tensor in memory}:
            writers_of[storage].append(node)

    def is_epilogue(node: Any) -> bool:
        storage = memory[writes[node][0]]
        return (
            node.target is aten.copy_.default
            and storage.is_callers
            and writes[node] == [storage.root]
            and writers_of[storage] == [node]
            and last_read[storage] is node
        )

    staying = [
        node
        for node, tensors in writes.items()
        if not all(t in invertible and _is_plain(memory, t) for t in tensors)
        or is_epilogue(node)
        or not _has_functional_form(build, memory, node)
    ]
    for node in staying:  # the list grows
        for tensor in writes[node]:
            staying += writers_of.pop(memory[tensor], []) if tensor in memory else []
    return writes.keys() - staying


def _is_plain(memory: Memory, tensor: Node) -> bool:
    storage = memory[tensor]
    both = {tensor, storage.root}
    return not storage.opaque and all(layouts.has_distinct_elements(value(n)) for n in both)


def _has_functional_form(build: Builder, memory: Memory, node: Any) -> bool:
    names, tensors = effects.written_names(node), effects.written(node)
    others = nodes_in([x for name, x in named_arguments(node).items() if name not in names])
    is_builtin = not is_launch(node.target) and node.target.namespace == "aten"
    if is_builtin and torch.Tag.pointwise in node.target.tags:
        others = [other for other in others if other not in tensors]  # x += x is well defined
    if overlaps_another_argument(memory, tensors, others):
        return False
    if is_launch(node.target):
        return node.target is not TRITON_FUNCTIONAL
    if is_builtin:
        return _variant_agrees(build, node, [value(tensor) for tensor in tensors])
    is_unpacked = isinstance(value(node), Tensor) or all(map(effects.is_unpacking, node.users))
    return is_unpacked and can_auto_functionalize(node.target) and not returns_alias(node.target)


def _variant_call(node: Node) -> tuple[Any, Any, dict[str, Any]]:
    outs = out_names(node.target)
    kwargs = {name: x for name, x in node.kwargs.items() if name not in outs}
    return functional_variant(node.target), node.args, kwargs


def _variant_agrees(build: Builder, node: Node, targets: list[Tensor]) -> bool:
    variant, args, kwargs = _variant_call(node)
    if variant is None:
        return False
    try:
        results = tensors_in(build.infer(variant, *args, **kwargs))
    except (RuntimeError, TypeError, ValueError):
        return False
    if len(results) != len(targets):
        return False
    pairs = list(zip(results, targets, strict=True))
    if effects.is_random(node):  # the order of the draws follows the strides
        return all(layouts.same_strides(*pair) for pair in pairs)
    if out_names(node.target):  # an `out` can be resized, and can set the precision
        return all(layouts.same_type(*pair) for pair in pairs)
    return all(layouts.equal(result.shape, target.shape) for result, target in pairs)


class _Rewriter:
    def __init__(self, build: Builder, memory: Memory, use_v2: bool) -> None:
        self.build, self.memory, self.use_v2 = build, memory, use_v2
        self.versions = Versions(build, memory)

    def run(self, writers: set[Node]) -> None:
        graph, memory = self.build.graph, self.memory
        changing = {memory[t] for node in writers for t in effects.written(node)}
        views = []
        for node in list(graph.nodes):
            if node in writers:
                with self.build.before(node):
                    self._replace(node)
                graph.erase_node(node)
            elif node.op == "output":
                self._finish(node)
            elif memory.is_view(node) and memory[node] in changing:
                views.append(node)  # It is rebuilt wherever it is read after a write.
            elif node.target not in LAYOUT_READERS:
                self._read_latest(node, self.versions.read)
        for view in reversed(views):
            if not view.users:
                graph.erase_node(view)
        self.build.refresh()

    def _read_latest(self, node: Node, read: Any) -> None:
        with self.build.before(node):
            latest = {source: read(source) for source in node.all_input_nodes}
        if any(source is not new for source, new in latest.items()):
            node.args, node.kwargs = map_arg((node.args, node.kwargs), latest.__getitem__)

    def _finish(self, output: Node) -> None:
        """Copy each mutated input back. An output that aliases an input sees that `copy_`."""
        for storage, latest in self.versions.updated().items():
            if storage.is_callers:
                with self.build.before(output, like=latest):
                    self.build.call(aten.copy_.default, storage.root, latest)

        def read(node: Node) -> Node:
            is_callers = node in self.memory and self.memory[node].is_callers
            return node if is_callers else self.versions.read(node)

        self._read_latest(output, read)

    def _replace(self, node: Any) -> None:
        if is_launch(node.target):
            self._replace_launch(node)
        elif node.target.namespace == "aten":
            self._replace_builtin(node)
        else:
            self._replace_custom(node)

    def _item(self, node: Node, index: Any) -> Node:
        return self.build.call(operator.getitem, node, index)

    def _write(self, tensors: Any, new: Node) -> None:
        if isinstance(tensors, Node):
            self.versions.write(tensors, new)
        else:
            for index, tensor in enumerate(tensors):
                self.versions.write(tensor, self._item(new, index))

    def _replace_launch(self, node: Node) -> None:
        names, arguments = list(effects.written_names(node)), named_arguments(node)
        kwargs = self.versions.read(node.kwargs)
        call = self.build.call(TRITON_FUNCTIONAL, **kwargs, tensors_to_clone=names)
        for name in names:
            self._write(arguments[name], self._item(call, name))

    def _replace_builtin(self, node: Node) -> None:
        variant, args, kwargs = _variant_call(node)
        tensors = effects.written(node)
        call = self.build.call(variant, *self.versions.read(args), **self.versions.read(kwargs))
        for index, tensor in enumerate(tensors):
            new = call if isinstance(value(call), Tensor) else self._item(call, index)
            if not layouts.same_type(value(new), value(tensor)):
                new = self.build.call(aten.copy.default, self.versions.read(tensor), new)
            self.versions.write(tensor, new)
        node.replace_all_uses_with(tensors[0])

    def _replace_custom(self, node: Node) -> None:
        op, arguments = node.target, named_arguments(node)
        mutable = {name: arguments[name] for name in effects.mutable_names(op)}
        if self.use_v2:
            copied, descriptions = self._describe_views(op, mutable)
            others = {name: x for name, x in arguments.items() if name not in mutable}
            wrapper, kwargs = AUTO_FUNCTIONALIZED_V2, {**others, "_all_bases": copied}
        else:
            copied, descriptions = list(mutable.values()), {}
            wrapper, kwargs = AUTO_FUNCTIONALIZED, arguments
        call = self.build.call(wrapper, op, **self.versions.read(kwargs), **descriptions)
        if len(schema_of(op).returns) > 1:
            node.replace_all_uses_with(call)
        elif node.users:
            self.memory.replace(node, self._item(call, 0))
        for index, tensors in enumerate(copied, first_copy_index(op)):
            if nodes_in(tensors):
                self._write(tensors, self._item(call, index))

    def _describe_views(
        self, op: Any, mutable: dict[str, Any]
    ) -> tuple[list[Node], dict[str, Any]]:
        """The bases of the mutable arguments, and the keywords that describe each view, for v2."""
        kwargs: dict[str, Any] = {}
        tensors: dict[str, Any] = {}
        lists = {a.name for a in schema_of(op).arguments if "List[" in str(a.type)}
        for name, given in mutable.items():
            if name in lists:
                kwargs[f"_{name}_length"] = None if given is None else len(given)
                tensors |= {f"_{name}_{i}": item for i, item in enumerate(given or ())}
            else:
                tensors[f"_{name}"] = given
        forms = {t: self._view_form(t) for t in tensors.values() if t is not None}
        scattered = {self.memory[t] for t, form in forms.items() if form is None}
        bases: dict[Node, int] = {}
        for prefix, tensor in tensors.items():
            index = None
            if tensor is not None and self.memory[tensor] in scattered:
                index = bases.setdefault(tensor, len(bases))
            elif tensor is not None:
                index = bases.setdefault(self.memory[tensor].root, len(bases))
                kwargs |= {f"{prefix}_{key}": x for key, x in (forms[tensor] or {}).items()}
            kwargs[f"{prefix}_base_index"] = index
        return list(bases), kwargs

    def _view_form(self, tensor: Node) -> dict[str, Any] | None:
        storage = self.memory[tensor]
        view, root = value(tensor), value(storage.root)
        if layouts.same_layout(view, root):
            return {}
        if bounds := layouts.as_slice(view, root):
            return dict(zip(SLICE_KEYS, bounds, strict=True))
        # The offset counts from the start of the storage, and a caller may pass any offset.
        if view.dtype != root.dtype or storage.is_callers or not layouts.is_whole(root):
            return None
        place = self.build.sizes(tensor), self.build.strides(tensor), self.build.offset(tensor)
        return dict(zip(STRIDED_KEYS, place, strict=True))

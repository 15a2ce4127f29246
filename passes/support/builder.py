"""Adds nodes to a graph, and keeps `meta["val"]` up to date."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from vkpass.compat.core import FakeTensor, FakeTensorMode, OpOverload, pytree, schema_of
from vkpass.compat.fakes import faking, no_autocast
from vkpass.compat.inductor import EAGER_ARGUMENTS_KEY
from vkpass.compat.shapes import expression_of
from vkpass.compat.triton_nodes import is_launch
from vkpass.passes.support import layouts
from vkpass.passes.support.effects import (
    WRAPPERS,
    is_pure,
    is_understood,
    is_unpacking,
    op_of,
    storages_of,
    tensors_in,
    value,
)
from vkpass.passes.support.views import ALLOCATORS, VIEW_OF_SCATTER, viewed
from vkpass.passes.support.wrappers import Wrapped

aten = torch.ops.aten

_PROVENANCE = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "fwd_nn_module_stack",
    "fwd_source_fn_stack",
    "seq_nr",
    "custom",
)


class Builder:
    """Makes nodes that have a fake value and the source line of the node that they stand for."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        tensors = (t for node in graph.nodes for t in tensors_in(value(node)))
        self._mode = next((t.fake_mode for t in tensors if isinstance(t, FakeTensor)), None)
        self._mode = self._mode or FakeTensorMode()
        self._provenance: dict[str, Any] = {}
        self._symbols = {
            expression_of(value(node)): node
            for node in graph.find_nodes(op="placeholder")
            if isinstance(value(node), torch.SymInt)
        }
        self.refresh()

    @contextmanager
    def before(self, position: Node, like: Node | None = None) -> Iterator[None]:
        with self.graph.inserting_before(position), self.like(like or position):
            yield

    @contextmanager
    def like(self, node: Node) -> Iterator[None]:
        outer = self._provenance
        self._provenance = outer | {key: node.meta[key] for key in _PROVENANCE if key in node.meta}
        try:
            yield
        finally:
            self._provenance = outer

    def infer(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The fake result of a call, without adding it."""
        fake_args, fake_kwargs = _values(args, kwargs)
        if target is operator.getitem:
            return fake_args[0][fake_args[1]]
        with faking(self._mode), no_autocast():
            if target in VIEW_OF_SCATTER and layouts.has_distinct_elements(fake_args[0]):
                return laid_out_like(fake_args[0])  # the fake kernels can drop the offset
            if isinstance(target, OpOverload) and torch.Tag.inplace_view in target.tags:
                # Leave the input's value unchanged.
                fake_args = (fake_args[0].detach(), *fake_args[1:])
            return target(*fake_args, **fake_kwargs)

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        result = self.infer(target, *args, **kwargs)
        node = self.graph.call_function(target, args, kwargs)
        node.meta.update(self._provenance, val=result)
        op = op_of(node)
        if is_launch(target) or (op is not None and op.namespace != "aten"):
            node.meta[EAGER_ARGUMENTS_KEY] = _values(args, kwargs)
        return node

    def call_by_name(self, op: Any, arguments: dict[str, Any]) -> Node:
        """Call an operator as a tracer would: by position, wherever its schema allows."""
        parameters = schema_of(op).arguments
        given = {a.name: arguments.get(a.name, a.default_value) for a in parameters}
        keywords = {a.name: given.pop(a.name) for a in parameters if a.kwarg_only}
        return self.call(op, *given.values(), **keywords)

    def arithmetic(self, function: Any, a: Any, b: Any) -> Any:
        """`function(a, b)`, where each is an int or the node of a size."""
        both_known = isinstance(a, int) and isinstance(b, int)
        return function(a, b) if both_known else self.call(function, a, b)

    def sizes(self, tensor: Node) -> list[Any]:
        shape = value(tensor).shape
        return [self._number(n, aten.sym_size.int, tensor, i) for i, n in enumerate(shape)]

    def strides(self, tensor: Node) -> list[Any]:
        strides = value(tensor).stride()
        return [self._number(n, aten.sym_stride.int, tensor, i) for i, n in enumerate(strides)]

    def offset(self, tensor: Node) -> Any:
        offset = value(tensor).storage_offset()
        return self._number(offset, aten.sym_storage_offset.default, tensor)

    def _number(self, number: layouts.Size, query: Any, *args: Any) -> Any:
        if isinstance(number, int):
            return number
        expression = expression_of(number)
        if expression.is_number:
            return int(expression)
        return self._symbols.get(expression) or self.call(query, *args)

    def erase_unused(self, nodes: Iterable[Node]) -> None:
        """Erase the unused views and allocations among `nodes`, and then among their inputs."""
        queue, erased = list(nodes), set()
        for node in queue:  # the list grows
            if node.users or node in erased:
                continue
            if node.target in ALLOCATORS or (viewed(node) is not None and is_pure(node)):
                queue += node.all_input_nodes
                erased.add(node)
                self.graph.erase_node(node)

    def refresh(self) -> None:
        """Recompute the fake values that are missing, or whose storage or offset is out of date."""
        for node in self.graph.nodes:
            if any(
                getattr(t, "fake_mode", None) is not self._mode for t in tensors_in(value(node))
            ):
                node.meta["val"] = pytree.tree_map_only(Tensor, self._adopt, value(node))
            if _is_stale(node) and _can_infer(node):
                # If inference fails, the old value stays and `Memory` marks the storage opaque.
                with suppress(Exception):
                    node.meta["val"] = self.infer(node.target, *node.args, **node.kwargs)

    def _adopt(self, tensor: Tensor) -> Tensor:
        """Move a fake into the builder's mode.

        Tracing real tensors gives each fake its own mode.
        """
        if tensor.layout != torch.strided:
            return tensor
        with faking(self._mode), no_autocast():
            return laid_out_like(tensor)


def laid_out_like(tensor: Tensor) -> Tensor:
    storage = torch.empty(layouts.end_of(tensor), dtype=tensor.dtype, device=tensor.device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _values(args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    fake_args, fake_kwargs = map_arg((args, kwargs), value)
    return fake_args, dict(fake_kwargs)


def shares_storage(node: Node, source: Node) -> bool:
    return storages_of([node]) <= storages_of([source])


def _is_stale(node: Node) -> bool:
    if node.op != "call_function" or "val" not in node.meta:
        return node.op == "call_function"
    if node.target in VIEW_OF_SCATTER:
        return isinstance(x := node.args[0], Node) and not _same_offset(value(node), value(x))
    if node.target in WRAPPERS and (call := Wrapped.read(node)):
        pairs = ((call.fake_result(path), value(x)) for path, x in call.operands.items())
        return not all(_same_offset(*pair) for pair in pairs)
    source = viewed(node)
    return source is not None and not shares_storage(node, source)


def _same_offset(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and layouts.same_offset(a, b)


def _can_infer(node: Node) -> bool:
    """False also for a data-dependent size, which would get a new symbol."""
    has_inputs = all("val" in source.meta for source in node.all_input_nodes)
    is_repeatable = is_unpacking(node) or not node.meta.get("unbacked_bindings")
    return has_inputs and is_repeatable and is_understood(node)

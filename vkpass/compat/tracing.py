"""Tracing with `make_fx`, and the private attributes of graphs, modules and tensors."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from vkpass.compat import patched, require
from vkpass.compat.core import FakeTensorMode, LazyGraphModule, no_dispatch_modes, storage_id

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training", *MODULE_TABLES}


def new_fake_mode() -> Any:
    return FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), allow_non_fake_inputs=True)


def fake_inputs(
    tensors: Sequence[torch.Tensor], dynamic: Sequence[bool], mode: Any = None
) -> tuple[Any, list[Any]]:
    """A fake mode and fakes of `tensors`. Dimensions under `mark_dynamic` are always symbolic."""
    source = require("torch._dynamo.source:ConstantSource")
    kinds = symbolic_shapes.DimDynamic
    mode = mode or new_fake_mode()
    fakes = []
    for position, (tensor, all_dynamic) in enumerate(zip(tensors, dynamic, strict=True)):
        marked = getattr(tensor, "_dynamo_dynamic_indices", ())
        fixed = getattr(tensor, "_dynamo_static_indices", ())
        default = kinds.DUCK if all_dynamic else kinds.STATIC
        sizes = [
            kinds.DUCK if dim in marked else kinds.STATIC if dim in fixed else default
            for dim in range(tensor.dim())
        ]
        if kinds.DUCK in sizes:
            context: Any = symbolic_shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
            name = source(f"input{position}")
            fakes.append(mode.from_tensor(tensor, source=name, symbolic_context=context))
            for dim, most in marked_maxima(tensor).items():
                _bound(fakes[-1].shape[dim], most)
        else:
            fakes.append(mode.from_tensor(tensor, static_shapes=True))
    return mode, fakes


def marked_maxima(tensor: torch.Tensor) -> dict[int, int | None]:
    """For each dimension under `mark_dynamic`, its `max` if one was given."""
    ranges = getattr(tensor, "_dynamo_dynamic_range", ())
    return {marked.dim % tensor.dim(): marked.max for marked in ranges}


def _bound(size: Any, most: int | None) -> None:
    if most is not None and isinstance(size, torch.SymInt) and size.node.hint <= most:
        size.node.shape_env.constrain_symbol_range(size.node.expr, 0, most)


def trace_fakes(
    function: Callable[..., Any], fakes: Sequence[Any], annotate: Callable[[Node, Any], None]
) -> GraphModule:
    """Trace `function(*fakes)`, and call `annotate` on each node as it is created.

    The user's frames are still on the stack then. The second argument of `annotate` is the value of
    a `get_attr` node, and None for any other node.
    """
    tracer = require("torch.fx.experimental.proxy_tensor:PythonKeyTracer")
    create_node = tracer.create_node

    def create_annotated(self: Any, *args: Any, **kwargs: Any) -> Node:
        node = create_node(self, *args, **kwargs)
        annotate(node, getattr(self.root, node.target, None) if node.op == "get_attr" else None)
        return node

    symbolic = any(symbolic_shapes.free_symbols(fake) for fake in fakes)
    mode: Any = "symbolic" if symbolic else "fake"
    lazily = require("torch.fx._lazy_graph_module:_use_lazy_graph_module")
    with patched(tracer, "create_node", create_annotated), lazily(True):
        return make_fx(function, tracing_mode=mode, _allow_non_fake_inputs=True)(*fakes)


def node_of(tensor: torch.Tensor) -> Node:
    """The node behind a tensor of the trace in progress."""
    slot_of = require("torch.fx.experimental.proxy_tensor:get_proxy_slot")
    mode: Any = get_proxy_mode()
    return slot_of(tensor, mode.tracer).proxy.node


def lazy_module(attributes: dict[str, Any], graph: Graph) -> GraphModule:
    """A module that generates its code only if it is called or printed."""
    return LazyGraphModule(attributes, graph)


def keep_structure(graph: Graph, names: list[str], arguments: Any, results: Any) -> None:
    """Make a flat graph take and return the pytrees that the two specs describe."""
    info = require("torch.fx.graph:_PyTreeInfo")(names, arguments, results)
    graph.set_codegen(require("torch.fx.graph:_PyTreeCodeGen")(info))


def rename(node: Node, name: str) -> None:
    node._rename(name)


def dynamic_marks(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes that `mark_dynamic` and similar functions have set on a tensor."""
    return {key: value for key, value in vars(tensor).items() if "_dynamo_" in key}


@contextmanager
def tensor_untouched(tensor: torch.Tensor) -> Iterator[None]:
    """On exit, restore a tensor's layout, gradient and autograd history, but not its elements.

    The version counter is restored too, so that a pending backward pass of the user's still runs.
    """
    if tensor.is_inference():
        yield
        return
    alias, was_leaf, required = tensor.data, tensor.is_leaf, tensor.requires_grad
    gradient = tensor.grad if was_leaf else None
    try:
        with require("torch.autograd.grad_mode:_unsafe_preserve_version_counter")((tensor,)):
            yield
    finally:
        with no_dispatch_modes():
            if place_of(tensor) != place_of(alias):
                tensor.data = alias
            if was_leaf and not tensor.is_leaf and not tensor._is_view():
                tensor.detach_().requires_grad_(required)
            if was_leaf and tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient


def place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def trace_real(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> GraphModule:
    """Trace on real tensors. What `item` returns becomes a constant of the graph."""
    return make_fx(function, _error_on_data_dependent_ops=False)(*tensors)


def trace_in_place(function: Callable[..., Any], fakes: Sequence[Any]) -> GraphModule:
    """Trace on these very fakes, in their active mode, where `trace_fakes` would make new ones."""
    with require("torch.fx._lazy_graph_module:_use_lazy_graph_module")(True):
        return make_fx(function, tracing_mode="real")(*fakes)


def graph_identity(nodes: Sequence[Node]) -> list[Any]:
    """Objects that FX replaces when a node changes. Comparing their identities detects an edit."""
    return [part for node in nodes for part in (node, node.target, node._args, node._kwargs)]


def raised_by_autograd(error: BaseException) -> bool:
    """True if `backward()` or `autograd.grad` raised it, and not an op of the forward pass."""
    engine = require("torch.autograd.graph:_engine_run_backward").__code__
    return any(frame.f_code is engine for frame, _ in traceback.walk_tb(error.__traceback__))


@contextmanager
def meta_writes_counted() -> Iterator[None]:
    """Let `write_count` see `x.data.mul_(2)` on the meta device, where no bits can show it."""
    plain: Any = torch.Tensor.data

    def get(tensor: torch.Tensor) -> Any:
        return tensor.detach() if tensor.is_meta else plain.__get__(tensor)

    with patched(torch.Tensor, "data", property(get, plain.__set__)):
        yield


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version

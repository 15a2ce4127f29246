"""Learns what a call does by running it on fake tensors and watching the operators it reaches."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from vkpass.compat.core import OpOverloadPacket, TorchDispatchMode, pytree, schema_of, storage_id
from vkpass.compat.fakes import fake_mode_for, faking, is_wrapper_subclass, no_autocast
from vkpass.compat.operators import TO_COPY
from vkpass.compat.shapes import PrivateShapes, size_hint
from vkpass.ops import effects, wrappers
from vkpass.ops.functions import ARITHMETIC, is_tensor_function
from vkpass.ops.layers import runs_only_torch
from vkpass.ops.ordering import is_ordered
from vkpass.results import Undecidable

_REMEMBERED = 8192
_LONGEST_CHAIN = 32  # How many nodes in a row may lack a traced value.
_UNBACKED_SIZE = 8
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LITERALS = (
    *(Node, NoneType, EllipsisType, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_CONDITIONAL_COPIES = (torch.ops.aten.clone.default, TO_COPY)


class Observation(NamedTuple):
    """Operands are given by their positions in `node.all_input_nodes`."""

    result: Any
    writes: frozenset[int]
    aliases: frozenset[int]
    copied: frozenset[int]
    """The operands that a result aliases or copies. In another layout a copy may be an alias."""
    only_views: bool
    ordered: bool


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _Unobservable(Exception):
    pass


_observed: dict[Hashable, Observation | None] = {}


def traced_value(node: Node) -> Any:
    """The fake value that tracing recorded for a node, if any."""
    return node.meta["val"] if "val" in node.meta else node.meta.get("example_value")


def attribute(root: Any, node: Node) -> Any:
    """What a `get_attr` or `call_module` node refers to, or None if the graph has no module."""
    for name in str(node.target).split("."):
        root = getattr(root, name, None)
    return root


def observe(node: Node) -> Observation | None:
    """None if the call is not safe to run, an operand's value is missing, or the call raises."""
    try:
        return _observe(node, {}, _LONGEST_CHAIN)
    except _Unobservable:
        return None


def propagated(graph: Graph) -> Iterator[tuple[Node, Any, Observation | None]]:
    """Each node with its value, which has a `Layout` for each tensor, and what its call does.

    Values are worked out from the inputs, because a pass may leave them missing or stale. Only a
    custom op, or a call that cannot be observed, is taken at its traced value.
    """
    known: dict[Node, Any] = {}
    for node in graph.nodes:
        seen, traced = None, traced_value(node)
        if node.op.startswith("call_") and (traced is None or not effects.is_custom(node.target)):
            with suppress(_Unobservable):
                seen = _observe(node, known, 0)
                known[node] = seen.result
        if node.op.startswith("call_") and seen is None and traced is None and node.users:
            known[node] = _unrecorded(node, known)
        with suppress(_Unobservable):
            _value(node, known, 0)
        if node not in known and any(isinstance(t, Tensor) for t in pytree.tree_leaves(traced)):
            raise Undecidable(f"{node.name} has no plain layout")
        yield node, known.get(node), seen


def _unrecorded(node: Node, known: dict[Node, Any]) -> Any:
    """The value of a functional wrapper that a pass made, if its op returns nothing itself."""
    op = wrappers.wrapped_op(node)
    if wrappers.is_functionalized(node.target) and effects.is_operator(op):
        written = map_arg(list(wrappers.mutable_operands(node).values()), known.get)
        if not schema_of(op).returns:
            return (None, *written)
    raise Undecidable(f"{node.name} has no traced value")


def _observe(node: Node, known: dict[Node, Any], depth: int) -> Observation:
    function = _function(node)
    map_aggregate((node.args, node.kwargs), _check_literal)
    operands = [_value(operand, known, depth) for operand in node.all_input_nodes]
    key = _key(node, operands)
    if key is None:
        seen = _run(function, node, operands)
    elif key in _observed:
        seen = _observed[key]
    else:
        if len(_observed) > _REMEMBERED:
            _observed.clear()
        seen = _observed[key] = _run(function, node, operands)
    if seen is None:
        raise _Unobservable
    return seen


def _function(node: Node) -> Callable[..., Any]:
    target: Any = node.target
    if node.op == "call_module":
        module = attribute(node.graph.owning_module, node)
        if isinstance(module, torch.nn.Module) and runs_only_torch(module):
            return partial(functional_call, module)
    elif node.op == "call_method":
        if is_tensor_function(target):
            return lambda tensor, *args, **kwargs: getattr(tensor, target)(*args, **kwargs)
    elif node.op == "call_function":
        is_op = effects.is_operator(target) or isinstance(target, OpOverloadPacket)
        if is_op or target is getattr or target in ARITHMETIC or is_tensor_function(target):
            return target
    raise _Unobservable


def _layer_state(node: Node) -> dict[str, Tensor]:
    """Fakes of the parameters and buffers of the layer that a node calls, if it calls one."""
    if node.op != "call_module":
        return {}
    module = attribute(node.graph.owning_module, node)
    state = (*module.named_parameters(), *module.named_buffers())
    return {name: _stand_in(_describe(tensor)) for name, tensor in state}


def _value(node: Node, known: dict[Node, Any], depth: int) -> Any:
    """The value of an operand, with a `Layout` for each tensor."""
    if node not in known:
        value = traced_value(node)
        if value is None and node.op == "get_attr":
            value = attribute(node.graph.owning_module, node)
        if value is not None:
            known[node] = map_aggregate(value, _describe)
        elif depth:
            known[node] = _observe(node, known, depth - 1).result
        else:
            raise _Unobservable
    return known[node]


def _describe(value: Any) -> Any:
    if isinstance(value, _SYMBOLIC):
        hint = size_hint(value)  # type: ignore[arg-type]
        return _UNBACKED_SIZE if hint is None else hint
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested or is_wrapper_subclass(value):
            raise _Unobservable
        shape, strides = tuple(map(_describe, value.shape)), tuple(map(_describe, value.stride()))
        return Layout(shape, strides, value.dtype, value.device)
    return _check_literal(value)


def _check_literal(value: Any) -> Any:
    """Accept only literals: the call might modify any other object, or run it."""
    if not isinstance(value, _LITERALS):
        raise _Unobservable
    return value


def _stand_in(value: Any) -> Any:
    if not isinstance(value, Layout):
        return value
    return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=value.device)


def _key(node: Node, operands: list[Any]) -> Hashable | None:
    if node.op == "call_module":
        return None
    numbers = {operand: b"%d" % i for i, operand in enumerate(node.all_input_nodes)}
    return node.target, repr((map_arg((node.args, node.kwargs), numbers.get), operands))


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.written: list[Tensor] = []
        self.sources: dict[int, Tensor] = {}
        """By storage, the tensor that a copy was made from."""
        self.shared: dict[int, Tensor] = {}
        """By storage, the tensor that the real kernel's result may alias, unlike the fake's."""
        self.results: list[Any] = []  # They are kept alive so that no storage's id is reused.
        self.views: list[bool] = []
        self.ordered = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace == "prim":  # This is how a fake tensor is asked for its device.
            return result
        bound = effects.bind(op, args, kwargs or {})
        self.results.append(result)
        self.written += _tensors([bound[name] for name in effects.written_arguments(op, bound)])
        self.views.append(effects.is_view(op))
        self.ordered |= is_ordered(op, bound)
        if op in _CONDITIONAL_COPIES:
            self.sources[storage_id(result)] = args[0]
        for operand in _tensors([bound[name] for name in effects.undeclared_aliases(op, bound)]):
            self.shared.update((storage_id(tensor), operand) for tensor in _tensors(result))
        return result


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _origins(tensors: list[Tensor], links: dict[int, Tensor]) -> set[int]:
    """The storages of `tensors`, and all those that `links` leads to from them."""
    found: set[int] = set()
    for tensor in tensors:
        storage = storage_id(tensor)
        while storage not in found:
            found.add(storage)
            storage = storage_id(links[storage]) if storage in links else storage
    return found


@cache
def _fake_mode() -> Any:
    return fake_mode_for(PrivateShapes(None))


def _run(function: Callable[..., Any], node: Node, operands: list[Any]) -> Observation | None:
    recorder = _Recorder()
    # In inference mode a composite op would reach its Python decomposition, which may copy more.
    with (
        suppress(Exception),
        torch.inference_mode(False),
        faking(_fake_mode(), symbolic=False),
        no_autocast(),
    ):
        fakes = [map_aggregate(operand, _stand_in) for operand in operands]
        owners = {storage_id(t): i for i, fake in enumerate(fakes) for t in _tensors(fake)}
        by_node = dict(zip(node.all_input_nodes, fakes, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), by_node.__getitem__)
        state = _layer_state(node)
        with recorder:
            if node.op == "call_module":
                result = function(state, tuple(args), dict(kwargs))
            else:
                result = function(*args, **kwargs)

        def positions(storages: set[int]) -> frozenset[int]:
            return frozenset(owners[storage] for storage in storages if storage in owners)

        results = _tensors(result)
        written = _origins(recorder.written, recorder.shared)
        aliases = positions(_origins(results, recorder.shared))
        return Observation(
            result=map_aggregate(result, _describe),
            writes=positions(written),
            aliases=aliases,
            copied=positions(_origins(results, recorder.shared | recorder.sources)),
            only_views=bool(aliases and recorder.views) and all(recorder.views),
            ordered=recorder.ordered or not written.isdisjoint(map(storage_id, state.values())),
        )
    return None

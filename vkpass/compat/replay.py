"""Tracing a call by repeating what the same call traced to in an earlier program.

A near miss keeps most calls of its parent, and their decompositions and fake kernels are costly.
Only calls whose nodes each make one new tensor are repeated.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental import proxy_tensor
from torch.fx.node import map_aggregate, map_arg

from vkpass.compat.core import FakeTensor, OpOverload, no_dispatch_modes, storage_id
from vkpass.compat.tracing import node_of

_MOST_CALLS = 4096


@dataclass(frozen=True)
class _Place:
    """A position among a call's tensors, which are its operands and then its nodes' results."""

    index: int


@dataclass(frozen=True)
class _Step:
    op: Any
    arguments: Any
    original_aten: Any
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    device: torch.device


Traces = dict[Any, list[_Step] | None]
"""Good for one set of decompositions and settings. None marks a call that cannot be repeated."""


@dataclass(frozen=True)
class Replay:
    tracer: Any
    fake_mode: Any
    traces: Traces

    def __call__(
        self, op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        graph = self.tracer.graph
        # The tracer computes with constants, so a layout no longer says all about a tensor.
        if not isinstance(op, OpOverload) or graph.find_nodes(op="get_attr", sort=False):
            return op(*args, **kwargs)
        key, operands = _described(op, args, kwargs)
        if steps := self.traces.get(key):
            return self._repeat(steps, operands)
        last = next(iter(reversed(graph.nodes)), None)
        result = op(*args, **kwargs)
        if key not in self.traces and len(self.traces) < _MOST_CALLS:
            added = list(takewhile(lambda node: node is not last, reversed(graph.nodes)))
            self.traces[key] = _steps(added[::-1], operands, result)
        return result

    def _repeat(self, steps: list[_Step], operands: list[Tensor]) -> Tensor:
        nodes = [node_of(operand) for operand in operands]
        with no_dispatch_modes():
            for step in steps:
                args, kwargs = map_aggregate(
                    step.arguments, lambda a: nodes[a.index] if isinstance(a, _Place) else a
                )
                name = step.op.overloadpacket.__name__
                node = self.tracer.create_node("call_function", step.op, args, kwargs, name)
                node.meta["original_aten"] = step.original_aten
                data = torch.empty_strided(
                    step.shape, step.strides, dtype=step.dtype, device="meta"
                )
                fake, proxy = FakeTensor(self.fake_mode, data, step.device), self.tracer.proxy(node)
                proxy_tensor.track_tensor_tree(fake, proxy, constant=None, tracer=self.tracer)
                nodes.append(node)
        return fake


def _described(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Tensor]]:
    """All that a decomposition can see of a call, and the call's distinct tensors."""
    operands: dict[int, Tensor] = {}
    places: dict[tuple[str, int], int] = {}

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value)  # since 1 == 1.0 == True and 0.0 == -0.0
        operands[id(value)] = value
        identities = ("tensor", id(value)), ("storage", storage_id(value))
        sharing = [places.setdefault(identity, len(places)) for identity in identities]
        layout = value.shape, value.stride(), value.storage_offset()
        flags = value.requires_grad, value._is_view(), value.is_conj(), value.is_neg()
        return *sharing, value.dtype, value.device, *layout, *flags

    return (op, map_aggregate((args, tuple(kwargs.items())), describe)), list(operands.values())


def _steps(added: list[Node], operands: list[Tensor], result: Any) -> list[_Step] | None:
    if not (added and isinstance(result, Tensor) and node_of(result) is added[-1]):
        return None
    places: dict[Node, Any] = {node_of(t): _Place(index) for index, t in enumerate(operands)}
    storages = set(map(storage_id, operands))
    steps = []
    for position, node in enumerate(added, len(operands)):
        value: Any = node.meta.get("val")
        if not (isinstance(node.target, OpOverload) and _is_like_empty(value)):
            return None
        if storage_id(value) in storages or not places.keys() >= set(node.all_input_nodes):
            return None
        arguments = map_arg((node.args, node.kwargs), places.__getitem__)
        made = value.dtype, value.shape, value.stride(), value.device
        steps.append(_Step(node.target, arguments, node.meta.get("original_aten"), *made))
        places[node] = _Place(position)
        storages.add(storage_id(value))
    return steps


def _is_like_empty(value: Any) -> bool:
    """`empty_strided` makes its equal."""
    if not (isinstance(value, FakeTensor) and value.layout == torch.strided):
        return False
    if not all(type(number) is int for number in (*value.shape, *value.stride())):
        return False
    marked = value.requires_grad or value.is_conj() or value.is_neg() or value.constant is not None
    return not marked and value.nbytes == value.untyped_storage().nbytes()

"""Fusing an op of the shipped models with the fp8 quantisation of its result."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vkpass.compat.core import AUTO_FUNCTIONALIZED, schema_of
from vkpass.compat.patterns import call_pattern, matching
from vkpass.models import ops
from vkpass.passes.support import effects, layouts
from vkpass.passes.support.builder import Builder
from vkpass.passes.support.effects import mutable_names, value
from vkpass.passes.support.views import ALLOCATORS
from vkpass.passes.support.wrappers import Wrapped, first_copy_index


@dataclass(frozen=True)
class Fusion:
    """`producer(...)`, then `static_fp8_quant(result, its output, scale)`, is `fused(...)`."""

    producer: str
    output: str
    """The argument of the producer that receives what is quantised."""
    fused: str
    """It takes `result` and `scale` from the quantisation, and the rest from the producer."""
    width_ratio: int = 1
    """The width of the producer's input over that of its output."""


def fuse(graph: Graph, fusions: Sequence[Fusion]) -> None:
    # `PatternMatcherPass.apply` would skip every node that has a tensor on the meta device.
    matches = [
        (fusion, fused, node)
        for wrapper in effects.OP_WRAPPERS
        for node in graph.find_nodes(op="call_function", target=wrapper)
        for fusion in fusions
        for pattern, fused in _patterns(fusion, wrapper)
        if pattern.match(node)
    ]
    if matches:
        fuser = _Fuser(graph)
        for match in matches:
            fuser.replace(*match)
        fuser.build.refresh()


@cache
def _patterns(fusion: Fusion, wrapper: Any) -> list[tuple[Any, Any]]:
    """For each kind of kernel, the pattern and the op that replaces it."""
    matcher, patterns = matching(), []
    names = fusion.producer, "static_fp8_quant", fusion.fused
    for producer, quantise, fused in zip(*map(_overloads, names), strict=True):
        call = call_pattern(wrapper, producer, users=matcher.MULTIPLE)
        output = matcher.CallFunction(operator.getitem, call, matcher.Ignored(), _users=1)
        pattern = call_pattern(wrapper, quantise, input=output, users=matcher.MULTIPLE)
        patterns.append((pattern, fused))
    return patterns


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.vkpass, name)
    return [getattr(packet, overload) for overload in ops.OVERLOADS.values()]


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.build = Builder(graph)
        may_write = (not effects.is_understood(n) or bool(effects.written(n)) for n in graph.nodes)
        self.writes_so_far = dict(zip(graph.nodes, accumulate(may_write), strict=True))

    def replace(self, fusion: Fusion, fused: Any, node: Node) -> None:
        quantise = Wrapped.read(node)
        producer = quantise and Wrapped.read(quantise.others["input"].args[0])
        if not quantise or not producer or not _is_fusible(fusion, producer, quantise):
            return
        if self.writes_so_far[producer.node] != self.writes_so_far[quantise.node]:
            return  # the fused call would read its arguments before, or after, they are written
        position = self._position(producer, quantise)
        if position is None:
            return
        arguments = _arguments(producer) | _arguments(quantise) | {"input": _input(producer)}
        with self.build.before(position, like=producer.node):
            call = self._call(producer.node.target, fused, arguments)
            for index, name in enumerate(mutable_names(fused), first_copy_index(fused)):
                old = quantise if name == "result" else producer
                for result in old.results().get(old.mutable[name].path, ()):
                    with self.build.like(result):
                        result.replace_all_uses_with(self.build.call(operator.getitem, call, index))
        self._erase(quantise)
        self._erase(producer)

    def _position(self, producer: Wrapped, quantise: Wrapped) -> Node | None:
        """Where the fused call goes: before the first user of the producer's results."""
        results = [node for nodes in producer.results().values() for node in nodes]
        position = min(user for result in results for user in result.users)
        needed = [_arguments(quantise)[name] for name in ("result", "scale")]
        late = [node for node in needed if not node < position]
        is_early = (all(n < position for n in node.all_input_nodes) for node in late)
        if not all(is_early) or any(node.target not in ALLOCATORS for node in late):
            return None
        if any(node in results for node in needed):
            return None
        for allocation in late:
            position.prepend(allocation)
        return position

    def _call(self, wrapper: Any, op: Any, arguments: dict[str, Any]) -> Node:
        kwargs = {a.name: arguments[a.name] for a in schema_of(op).arguments}
        if wrapper is not AUTO_FUNCTIONALIZED:
            names = mutable_names(op)
            kwargs["_all_bases"] = [kwargs.pop(name) for name in names]
            kwargs |= {f"_{name}_base_index": index for index, name in enumerate(names)}
        return self.build.call(wrapper, op, **kwargs)

    def _erase(self, call: Wrapped) -> None:
        """Erase a call, and the buffer of the intermediate result if nothing else uses it."""
        for node in (*call.node.users, call.node):
            self.build.graph.erase_node(node)
        self.build.erase_unused(call.operands.values())


def _arguments(call: Wrapped) -> dict[str, Any]:
    return call.arguments(lambda argument: call.operands[argument.path])


def _input(producer: Wrapped) -> Node:
    return _arguments(producer)["input"]


def _is_fusible(fusion: Fusion, producer: Wrapped, quantise: Wrapped) -> bool:
    if not (producer.is_plain() and quantise.is_plain()):
        return False
    intermediate = quantise.others["input"]
    readers = producer.results().get(producer.mutable[fusion.output].path, [])
    if [node for node in readers if node.users] != [intermediate]:
        return False
    given = [value(x) for x in _arguments(producer).values() if isinstance(x, Node)]
    tensors = [x for x in given if isinstance(x, Tensor)]
    x, y = value(_input(producer)), value(intermediate)
    result, scale = (value(_arguments(quantise)[name]) for name in ("result", "scale"))
    return (
        all(tensor.dtype == y.dtype for tensor in tensors)
        and y.is_floating_point()
        and x.dim() > 0
        and layouts.equal(y.shape, (*x.shape[:-1], x.shape[-1] // fusion.width_ratio))
        and layouts.equal(result.shape, y.shape)
        and layouts.surely(scale.numel() == 1)
    )

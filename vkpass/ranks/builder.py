"""Build the joined graph, and work out the fake value of each node as it is added."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from vkpass.compat.core import TRITON_FUNCTIONAL, FakeTensor, storage_id
from vkpass.compat.dispatch import dense_kernel
from vkpass.compat.shapes import size_hint
from vkpass.compat.tracing import lazy_module
from vkpass.compat.triton_nodes import is_launch
from vkpass.ops.wrappers import clone_keywords
from vkpass.values.fake_calls import FakeCalls
from vkpass.values.tensors import is_strided, tensors_in

_RANK, _PHASE = "vkpass_rank", "vkpass_phase"


def shape_of(tensor: Tensor) -> tuple[str, ...]:
    """The sizes as text, since comparing symbolic sizes would only compare their traced values."""
    return tuple(map(str, tensor.shape))


def rank_of(node: Node) -> int | None:
    """The rank that a node of a joined graph comes from. None for the work of a collective."""
    return node.meta.get(_RANK)


def phase_of(node: Node) -> int:
    """How many reductions the node's rank had started before it."""
    return node.meta.get(_PHASE, 0)


def storages(nodes: Iterable[Node]) -> set[int]:
    values = [node.meta.get("val") for node in nodes]
    return {storage_id(tensor) for tensor in tensors_in(values) if is_strided(tensor)}


class Builder:
    """Use it inside `faking(mode)`."""

    def __init__(self, mode: Any) -> None:
        self.mode, self.graph = mode, Graph()
        self.origin: Mapping[str, Any] = {}
        """The `meta` for the nodes of a collective, which gives them the user's line."""
        self._calls = FakeCalls(mode)
        self._attributes: dict[str, Any] = {}

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(op, args, kwargs)
        node.meta.update(self.origin)
        return self.evaluated(node)

    def like(self, source: Node, args: Any, kwargs: Any, rank: int, phase: int) -> Node:
        """Make the call that `source` makes on `rank`, with other arguments."""
        name = f"rank{rank}_{source.name}"
        node = self.graph.create_node(source.op, source.target, args, kwargs, name)
        node.meta = {**self.origin, **source.meta, _RANK: rank, _PHASE: phase}
        node.meta.pop("example_value", None)
        return self.evaluated(node)

    def placeholder(self, name: str, fake: Any) -> Node:
        node = self.graph.placeholder(name)
        node.target, node.meta["val"] = node.name, fake
        return node

    def constant(self, value: Any, rank: int) -> Node:
        node = self.graph.get_attr(f"rank{rank}_constant{len(self._attributes)}")
        self._attributes[str(node.target)] = node.meta["val"] = value
        if isinstance(value, FakeTensor):
            node.meta["val"] = torch.empty_like(value, device=value.device)
        elif isinstance(value, Tensor):
            node.meta["val"] = self.mode.from_tensor(value, static_shapes=True)
        return node

    def copy(self, tensor: Node) -> Node:
        return self(torch.ops.aten.clone.default, tensor, memory_format=torch.contiguous_format)

    def items(self, several: Node) -> list[Node]:
        return [self(operator.getitem, several, i) for i in range(len(self.value(several)))]

    @staticmethod
    def value(argument: Any) -> Any:
        return map_arg(argument, lambda node: node.meta["val"])

    def known(self, size: Any) -> Any:
        """The traced value of a size or of a node that gives one. None if it depends on data."""
        return size_hint(self.value(size))

    def module(self, results: Sequence[Any]) -> GraphModule:
        self.graph.output(tuple(results))
        for node in self.graph.find_nodes(op="get_attr"):
            if isinstance(node.meta["val"], GraphModule):
                del node.meta["val"]
        return lazy_module(self._attributes, self.graph)

    def evaluated(self, node: Node) -> Node:
        target: Any = node.target
        if is_launch(target) and target is not TRITON_FUNCTIONAL:
            node.meta["val"] = None
            return node
        keywords, operands = clone_keywords(node), node.all_input_nodes

        def compute() -> Any:
            args, kwargs = self.value((node.args, node.kwargs))
            return (dense_kernel(target) if keywords else target)(*args, **{**kwargs, **keywords})

        shown = map_arg((node.args, node.kwargs), lambda operand: f"%{operands.index(operand)}")
        call = target, repr((shown, keywords))
        node.meta["val"] = self._calls.result(call, self.value(operands), compute)
        return node

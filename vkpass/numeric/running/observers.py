"""Observers of a run. `OpObserver` sees ops, and the others see the nodes of a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.compat.core import COND
from vkpass.numeric.running.audit import layout_of
from vkpass.numeric.running.machine import RunMode
from vkpass.ops.effects import is_operator, written_arguments
from vkpass.ops.observing import traced_value
from vkpass.values.example import describe, meta_twin
from vkpass.values.tensors import copy_values, is_strided


class OpObserver(RunMode):
    """Entered around `Subject.run`, it sees each op that runs, also inside a custom op."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.see(op, args, kwargs or {}, result)
        return result

    def see(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """Called after each op. It may change `result` in place."""
        raise NotImplementedError


class StaleMetadata:
    """Records each node whose `meta["val"]` has another layout than its real value."""

    def __init__(self, stale: dict[str, str]) -> None:
        self._stale = stale

    def __call__(self, node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        value = evaluate()
        recorded = traced_value(node)
        comparable = is_strided(value) and is_strided(recorded) and not _is_symbolic(recorded)
        if comparable and layout_of(recorded) != layout_of(value):
            twin = meta_twin(recorded, {})
            self._stale[node.name] = f"records {describe(twin)}, but is {describe(value)}"
        return value


def _is_symbolic(tensor: Tensor) -> bool:
    return not all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride()))


class RoundedConstants:
    """In a float64 run, rounds what depends on no input, as folding it to a constant would."""

    def __init__(self) -> None:
        self._varying: set[Node] = set()

    def __call__(self, node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        value, recorded = evaluate(), traced_value(node)
        if node.op == "placeholder" and isinstance(value, Tensor):
            self._varying.add(node)
        elif not self._varying.isdisjoint(node.all_input_nodes):
            self._varying.add(node)
            if not is_operator(node.target) or written_arguments(node.target):
                self._varying.update(node.all_input_nodes)
        elif is_strided(value) and is_strided(recorded) and value.is_floating_point():
            fresh = is_operator(node.target) and not node.target.is_view  # type: ignore[union-attr]
            if fresh:
                value.detach().copy_(value.to(recorded.dtype))
        return value


class SubgraphInputs:
    """Keeps the first inputs of each subgraph. Both branches of a `cond` get its operands."""

    def __init__(self) -> None:
        self.found: dict[GraphModule, list[Any]] = {}
        self._pending: list[Any] = []

    def __call__(self, node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        if node.target is COND:
            _, *branches, operands = torch.fx.node.map_arg(node.args, values.__getitem__)
            for branch in branches:
                self.found.setdefault(branch, copy_values(operands))  # type: ignore[arg-type]
        value = evaluate()
        if node.op == "placeholder":
            self._pending.append(value)
            if node.next.op != "placeholder":
                module: Any = node.graph.owning_module
                if module not in self.found:
                    self.found[module] = copy_values(self._pending)
                self._pending = []
        return value

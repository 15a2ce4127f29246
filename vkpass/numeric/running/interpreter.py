"""Run a graph node by node on a `Machine`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from vkpass.compat import patched, triton_nodes
from vkpass.compat.core import HigherOrderOperator, no_dispatch_modes
from vkpass.compat.dispatch import is_composite
from vkpass.compat.module_code import copy_layer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.widening import widen
from vkpass.ops.effects import is_operator
from vkpass.ops.wrappers import clone_keywords
from vkpass.values.reachable import Reach
from vkpass.values.sizes import size_for
from vkpass.values.snapshot import OWN_CODE, attribute, attribute_paths
from vkpass.values.tensors import copy_values, is_strided, same_bits, tensors_in

Observer = Callable[[Node, Callable[[], Any], dict[Node, Any]], Any]
"""Gets a node, a function that runs it, and the values so far. Returns the node's value."""

_SEQUENCES = (list, tuple)


class Interpreter:
    def __init__(self, machine: Machine, observer: Observer | None = None) -> None:
        self._machine, self._observer = machine, observer
        self._constants: dict[tuple[int, str], Any] = {}
        self._inputs: dict[int, tuple[GraphModule, Sequence[Any]]] = {}
        self._device = next((t.device for t in tensors_in(machine.outcome.inputs)), "cpu")

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        with patched(self._machine, "run_subgraph", self.run):
            return self._run(module, inputs)

    def _run(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        if (code := module.meta.get(OWN_CODE)) is not None:
            self._machine.outcome.node = module.graph.output_node()
            self._machine.footprint.own(inputs)
            with self._machine:
                return code(*inputs)
        values: dict[Node, Any] = {}
        remaining = iter(inputs)
        self._inputs[id(module)] = module, inputs
        unread = {node: len(node.users) for node in module.graph.nodes}
        for node in module.graph.nodes:
            self._machine.outcome.node = node

            def evaluate(node: Node = node) -> Any:
                if node.op == "placeholder":
                    return next(remaining)
                return self._evaluate(module, node, values)

            value = self._observer(node, evaluate, values) if self._observer else evaluate()
            if node.op == "output":
                return value
            values[node] = value
            for operand in node.all_input_nodes:
                unread[operand] -= 1
                if not unread[operand]:
                    del values[operand]
        raise AssertionError("a snapshot always has an output node")

    def _evaluate(self, module: GraphModule, node: Node, values: dict[Node, Any]) -> Any:
        def load(argument: Any) -> Any:
            if isinstance(argument, Node):
                return values[argument]
            if isinstance(argument, torch.SymInt):  # as from `list(node.meta["val"].shape)`
                return size_for(argument, *self._inputs[id(module)])
            # A graph that was traced with no weights runs where its inputs are.
            meta = isinstance(argument, torch.device) and argument.type == "meta"
            return torch.device(self._device) if meta else argument

        if node.op == "get_attr":
            return self._constant(module, str(node.target))
        args: Any = map_aggregate(node.args, load)
        kwargs: Any = map_aggregate(node.kwargs, load)
        if node.op == "output":
            return args[0]
        target: Any = node.target
        if target is operator.getitem and isinstance(args[0], _SEQUENCES):
            return args[0][args[1]]
        if keywords := clone_keywords(node):
            kwargs = {**kwargs, **keywords}
        if node.op == "call_method":
            target, args = getattr(args[0], target), args[1:]
        elif node.op == "call_module":
            target = self._constant(module, target)
        elif target is triton_nodes.raw_triton_launch or _goes_direct(target):
            result = self._machine.call(target, args, kwargs)
            # Inductor lets an in-place foreach op stand for the list that it updated.
            stands_for_list = result is None and str(target).startswith("aten._foreach_")
            return args[0] if stands_for_list else result
        self._machine.footprint.own([values[operand] for operand in node.all_input_nodes])
        with self._machine:
            return target(*args, **kwargs)

    def note_constants(self, module: GraphModule) -> None:
        """Record the tensor constants of the outermost graph, and which of them were written."""
        outcome = self._machine.outcome
        for path in attribute_paths(module.graph):
            value: Any = self._constants.get((id(module), path))
            if is_strided(value):
                outcome.constants[path] = value
                if not same_bits(value, attribute(module, path).to(value.dtype)):
                    outcome.written_constants.add(path)

    def _constant(self, module: GraphModule, path: str) -> Any:
        """Each run gets its own copy, as a graph may write to a constant or to a submodule."""
        if (id(module), path) not in self._constants:
            value = attribute(module, path)
            if isinstance(value, Tensor):
                with no_dispatch_modes():
                    value = copy_values([value.detach()])[0]
                value = widen(value) if self._machine.conditions.wide else value
            elif isinstance(value, torch.nn.Module) and not isinstance(value, GraphModule):
                value = copy_layer(value)
                for weight in (*value.parameters(), *value.buffers()):
                    if self._machine.conditions.wide and is_strided(weight):
                        weight.data = widen(weight.data)
            if isinstance(value, torch.nn.Module):
                reach, footprint = Reach.of({"": value}), self._machine.footprint
                footprint.own(reach.tensors, derived=False)
                for held in reach.values.values():
                    if isinstance(held, torch.Generator):
                        footprint.include_generator(held)
            self._constants[id(module), path] = value
        return self._constants[id(module), path]


def _goes_direct(target: Any) -> bool:
    """False if the call needs the dispatcher: for autograd, autocast or a composite op."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled():
        return False
    return isinstance(target, HigherOrderOperator) or (
        is_operator(target) and not is_composite(target)
    )

"""Making a graph that the judge can run from a module as its owner calls it.

The flat graph has the module's nodes. It takes each leaf of the arguments, then each weight that
can change between calls. The other weights are constants, since a pass may read and edit them.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from vkpass.capture.live_weights import LiveWeights
from vkpass.compat import export
from vkpass.compat.core import pytree
from vkpass.compat.tracing import lazy_module
from vkpass.ops.layers import OnFiniteValues, WithWeights, weights_of
from vkpass.values.snapshot import DIALECT_OP, InvalidGraph, attribute, copy_graph, placeholders

_PLAIN = (tuple, list, dict)


@dataclass
class Boundary:
    """What all the flat graphs of one model take."""

    spec: Any
    """The structure of `(args, kwargs)`."""
    is_leaf: Callable[[Any], bool] | None
    live: LiveWeights

    @classmethod
    def of(cls, module: GraphModule, arguments: Any, live: LiveWeights) -> "Boundary":
        # An object stays whole unless the module unpacks it, since FX finds no node inside one.
        is_leaf = None if export.packing(module) else lambda value: type(value) not in _PLAIN
        return cls(pytree.tree_structure(arguments, is_leaf), is_leaf, live)

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return pytree.tree_leaves((tuple(args), dict(kwargs)), self.is_leaf)

    def bind(self, module: GraphModule, leaves: Sequence[Any]) -> dict[Node, Any]:
        """What each placeholder gets when the module is called with these leaves."""
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        nodes = placeholders(module)
        try:
            bound = _signature(module).bind(*args, **kwargs)
            bound.apply_defaults()
            values = list(bound.arguments.values())
            values = export.unpacked(module, values) if export.packing(module) else values
            return dict(zip(nodes, values, strict=True))
        except (TypeError, ValueError, LookupError) as error:
            raise InvalidGraph(f"the arguments do not fit it: {error}") from None

    def flat(self, module: GraphModule) -> GraphModule:
        """It shares its constants with `module`, and returns what `packed` says."""
        graph = Graph()
        leaves = [graph.placeholder(f"argument_{i}") for i in range(self.spec.num_leaves)]
        weights = [graph.placeholder(f"weight_{i}") for i in range(len(self.live.tensors))]
        attributes: dict[str, Any] = {}
        inputs = self.bind(module, leaves).values()
        output = self._copy_body(module, "", graph, inputs, dict(enumerate(weights)), attributes)
        self.live.check_sharing(module)
        output.args = (packed(module, output.args[0]),)
        return lazy_module(attributes, graph)

    def _copy_body(
        self,
        module: GraphModule,
        prefix: str,
        graph: Graph,
        inputs: Any,
        weights: Mapping[int, Node],
        attributes: dict[str, Any],
    ) -> Node:
        source = copy_graph(module.graph, sort=False)  # This checks the order of the nodes.
        twins = dict(zip(source.find_nodes(op="placeholder"), inputs, strict=True))
        for node in source.nodes:
            if node.op == "placeholder" or export.checks_inputs(node):
                continue
            held = _held(module, node)
            path = prefix + str(node.target)
            position = self.live.position(path, held)
            if position is not None and position in weights:
                twins[node] = weights[position]
                continue
            twins[node] = twin = graph.node_copy(node, twins.__getitem__)
            if op := export.operator_behind(node.target):
                twin.target, twin.meta[DIALECT_OP] = op, node.target
            twin.args, twin.kwargs = pytree.tree_map(_plain_op, (twin.args, twin.kwargs))
            if isinstance(held, torch.nn.Module):
                held = self._submodule(held, path, twin, weights)
            if node.op in ("get_attr", "call_module"):
                attributes[str(node.target)] = held
        return twin

    def _submodule(
        self, inner: torch.nn.Module, path: str, node: Node, weights: Mapping[int, Node]
    ) -> torch.nn.Module:
        """The module for `node`, which is made to pass it the live weights that it holds."""
        used = dict(self.held_by(inner, f"{path}.")) if node.op == "call_module" else {}
        used = {name: position for name, position in used.items() if position in weights}
        if isinstance(inner, GraphModule) and not (
            export.users_code(inner) or export.packing(inner)
        ):
            graph, attributes = Graph(), {}  # type: ignore[var-annotated]
            own = {i: graph.placeholder(f"weight_{i}") for i in dict.fromkeys(used.values())}
            inputs = [graph.node_copy(each) for each in placeholders(inner)]
            self._copy_body(inner, f"{path}.", graph, inputs, own, attributes)
            node.args = (*(weights[i] for i in own), *node.args)
            return GraphModule(attributes, graph)
        if not used:
            return OnFiniteValues(inner) if export.is_observer(inner) else inner
        node.args = ([weights[position] for position in used.values()], *node.args)
        return WithWeights(inner, list(used))

    def held_by(self, module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, int]]:
        """The path and the position of each live weight in `module`."""
        for path, tensor in weights_of(module).items() if self.live.tensors else ():
            if (position := self.live.position(prefix + path, tensor)) is not None:
                yield path, position


def packed(module: GraphModule, results: Any) -> Any:
    """Results in the structure that the module gives them. A class becomes a dict of its leaves."""
    spec = getattr(export.packing(module), "out_spec", None)
    if spec is None:
        return results
    leaves = list(results) if isinstance(results, list | tuple) else [results]
    if len(leaves) != spec.num_leaves:
        raise InvalidGraph(f"it returns {len(leaves)} values in place of {spec.num_leaves}")
    return as_plain(pytree.tree_unflatten(leaves, spec))


def as_plain(tree: Any) -> Any:
    """The same leaves in tuples, lists and dicts alone."""
    children, _ = pytree.tree_flatten_with_path(tree, lambda value: value is not tree)
    if pytree.tree_is_leaf(tree):
        return tree
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(as_plain, tree))
    return {getattr(key, "key", str(key)): as_plain(child) for (key,), child in children}


def _plain_op(value: Any) -> Any:
    """An op may be an argument too, as of `auto_functionalized`."""
    return export.operator_behind(value) or value


def _held(module: GraphModule, node: Node) -> Any:
    try:
        return attribute(module, node.target) if node.op in ("get_attr", "call_module") else None
    except AttributeError as error:
        raise InvalidGraph(f"a node names an attribute that the module lacks: {error}") from None


def _signature(module: GraphModule) -> inspect.Signature:
    """That of the code which the graph would generate now. A pass need not have recompiled."""
    graph = Graph()
    if info := export.packing(module):
        for name in info.orig_args:
            graph.placeholder(name)
    else:
        for node in placeholders(module):
            graph.create_node("placeholder", node.target, map_arg(node.args, lambda _: None))
    graph.output(None)
    return inspect.signature(GraphModule({}, graph).forward)

"""Nodes that only code generation understands, and the nodes that they stand for."""

import operator
from collections.abc import Mapping
from typing import Any, cast

from torch.fx import Graph, GraphModule, Node

from vkpass.compat.patterns import is_lowering
from vkpass.ops.effects import is_operator, written_arguments
from vkpass.ops.nodes import nodes_in
from vkpass.values.snapshot import snapshot


def lowering_nodes(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if is_lowering(node.target)]


def _items_of_updates(module: GraphModule) -> list[Node]:
    """Reads of an in-place foreach op's result: its list to Inductor, but None in eager mode."""
    ops = ((node, node.target) for node in module.graph.nodes if is_operator(node.target))
    updates = (node for node, op in ops if "._foreach_" in str(op) and written_arguments(op))
    return [user for node in updates for user in node.users if user.target is operator.getitem]


def matched_part(match: Any, last: Node) -> Graph | None:
    """The matched nodes, as a function of what the lowering gets. None if they need more."""
    graph = Graph()
    operands = nodes_in((tuple(match.args), dict(match.kwargs)))
    twins = {operand: graph.placeholder(f"operand{i}") for i, operand in enumerate(operands)}
    for node in sorted(set(match.nodes) - twins.keys()):
        if any(operand not in twins for operand in node.all_input_nodes):
            return None
        twins[node] = graph.node_copy(node, twins.__getitem__)
    graph.output(twins[last])
    return graph


def without_lowerings(module: GraphModule, stand_ins: Mapping[Any, Graph | None]) -> GraphModule:
    """A graph that can run: each lowering is put back to the nodes that it replaced."""
    parts = (m for m in module.modules() if isinstance(m, GraphModule))
    if not any(lowering_nodes(part) or _items_of_updates(part) for part in parts):
        return module
    runnable = snapshot(module)
    for part in (m for m in runnable.modules() if isinstance(m, GraphModule)):
        for node in lowering_nodes(part):
            if stand_in := stand_ins.get(node.target):
                inputs = stand_in.find_nodes(op="placeholder")
                twins = dict(zip(inputs, nodes_in((node.args, node.kwargs)), strict=True))
                with part.graph.inserting_before(node):
                    result: Any = part.graph.graph_copy(stand_in, twins)
                node.replace_all_uses_with(result)
                part.graph.erase_node(node)
        for item in _items_of_updates(part):
            update, position = cast(tuple[Any, int], item.args)
            item.replace_all_uses_with(update.args[0][position])
            part.graph.erase_node(item)
    return runnable

"""The forward and backward graphs joined again, to compare with the graph that was cut in two."""

from typing import Any

from torch.fx import Graph, GraphModule, Node

from vkpass.capture.snapshot import attribute, attribute_paths, placeholders, snapshot
from vkpass.compat.tracing import lazy_module
from vkpass.results import Undecidable


def rejoined(joint: GraphModule, forward: GraphModule, backward: GraphModule) -> GraphModule:
    """Takes and returns what `joint` does. The partitioner keeps the name of every value."""
    graph = Graph()
    named: dict[str, Node] = {node.name: graph.node_copy(node) for node in placeholders(joint)}
    attributes: dict[str, Any] = {}
    results: list[list[Any]] = []
    for half in (forward, backward):
        twins: dict[Node, Node] = {}
        for node in placeholders(half):
            if node.name not in named:
                raise Undecidable(f"the partitioner added the input {node.name}")
            twins[node] = named[node.name]
        returned: Any = graph.graph_copy(half.graph, twins)
        results.append(list(returned))
        named.update((node.name, twins[node]) for node in half.graph.output_node().all_input_nodes)
        attributes.update((path, attribute(half, path)) for path in attribute_paths(half.graph))
    output: Any = joint.graph.output_node()
    visible = len(output.args[0]) - len(results[1])
    graph.output([*results[0][:visible], *results[1]]).meta.update(output.meta)
    return snapshot(lazy_module(attributes, graph))

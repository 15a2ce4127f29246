"""The forward and backward graphs joined again, to compare with the graph that was cut in two."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from vkpass.compat import pipeline
from vkpass.compat.tracing import lazy_module
from vkpass.results import Undecidable
from vkpass.values.snapshot import attribute, attribute_paths, placeholders, snapshot
from vkpass.watching.graphs import Code

Half = tuple[Code, list[str], list[str]]
"""The code of a forward or backward graph, with the names of what it takes and returns."""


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
        outputs: Any = half.graph.output_node().args[0]
        pairs = zip(output_names(half), outputs, strict=True)
        named.update((name, twins[node]) for name, node in pairs if name)
        attributes.update((path, attribute(half, path)) for path in attribute_paths(half.graph))
    output: Any = joint.graph.output_node()
    visible = len(output.args[0]) - len(results[1])
    graph.output([*results[0][:visible], *results[1]]).meta.update(output.meta)
    return snapshot(lazy_module(attributes, graph))


def output_names(module: GraphModule) -> list[str]:
    """The names by which the backward graph takes them. It numbers the saved random states."""
    returned: Any = module.graph.output_node().args[0]
    states = [node for node in returned if pipeline.is_saved_random_state(node)]
    return [
        f"rng_state_output_{states.index(node)}" if node in states else getattr(node, "name", "")
        for node in returned
    ]


def chained(joint: GraphModule, halves: Sequence[Half], forward_outputs: int | None) -> Code | None:
    """Generated code that takes the inputs of `joint`. None if a half needs something else."""
    halves, own = list(halves), [node.name for node in placeholders(joint)]
    known = set(own)
    for _, takes, returns in halves:
        if not known.issuperset(takes):
            return None
        known.update(returns)

    def run(inputs: list[Any]) -> list[Any]:
        values = dict(zip(own, inputs, strict=True))
        results: list[Any] = []
        for number, (code, takes, returns) in enumerate(halves):
            outputs = list(code([values[name] for name in takes]))
            values.update(zip(returns, outputs, strict=True))
            results += outputs if number else outputs[:forward_outputs]
        return results

    return run

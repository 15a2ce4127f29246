"""Extract the same part of both graphs as two small graphs that take the same inputs."""

from bisect import bisect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from vkpass.compat.core import FakeTensor, storage_id
from vkpass.compat.tracing import lazy_module
from vkpass.differ.cutting import Region, fingerprint
from vkpass.differ.matcher import NO_PAIR, Pair
from vkpass.regions.partition import Partition
from vkpass.regions.values import layout_key
from vkpass.results import Undecidable
from vkpass.values.snapshot import attribute, attribute_paths
from vkpass.values.tensors import is_strided


class StandIn(NamedTuple):
    """Replaces one node of a subgraph by other nodes."""

    kind: Hashable
    add: Callable[[Graph, int, dict[int, Node], list[Node]], Node]
    """Gets the new graph, the side, the nodes made so far by position, and the placeholders."""


@dataclass(frozen=True)
class SubgraphOutput:
    values: Pair
    copied: bool = False
    """Return a contiguous copy, so that strides and aliasing are not compared."""
    at: Pair = NO_PAIR
    """The nodes before which that copy is taken. By default it is taken at the end."""


@dataclass
class SubgraphPair:
    nodes: tuple[set[int], set[int]]
    inputs: list[Pair]
    outputs: list[SubgraphOutput]
    donated: set[int] = field(default_factory=set)
    """The numbers of the inputs whose final contents are not compared."""
    stand_ins: dict[Pair, StandIn] = field(default_factory=dict)


def is_constant(partition: Partition, pair: Pair) -> bool:
    """True for a nested graph or a constant with data. It stays an attribute, not an input."""
    node = partition.sides[0].entries[pair[0]].node
    if node.op != "get_attr" or not partition.matching.agree(pair):
        return False
    return _has_data(attribute(partition.modules[0], node.target))


def _has_data(value: Any) -> bool:
    return not (isinstance(value, Tensor) and (value.is_meta or isinstance(value, FakeTensor)))


def signature(partition: Partition, subgraphs: SubgraphPair) -> Hashable:
    """Equal for subgraphs that make the same calls on inputs of the same layouts and aliasing."""
    nodes = sorted(subgraphs.nodes[0]), sorted(subgraphs.nodes[1])
    region = Region(nodes, [output.values for output in subgraphs.outputs], subgraphs.inputs)
    values = [partition.values[0][old] for old, _ in subgraphs.inputs]
    storages = [storage_id(value) if is_strided(value) else None for value in values]
    nested_graphs = [
        id(value)
        for which in (0, 1)
        for position in nodes[which]
        if isinstance(value := partition.values[which][position], GraphModule)
    ]
    return (
        fingerprint(partition.matching, region),
        tuple(map(layout_key, values)),
        tuple(map(storages.index, storages)),
        tuple(output.copied for output in subgraphs.outputs),
        frozenset(subgraphs.donated),
        tuple(nested_graphs),
        tuple((bisect(nodes[0], old), each.kind) for (old, _), each in subgraphs.stand_ins.items()),
        tuple(bisect(nodes[0], output.at[0]) for output in subgraphs.outputs),
    )


def extract(partition: Partition, subgraphs: SubgraphPair) -> tuple[GraphModule, GraphModule]:
    return _extract(partition, subgraphs, 0), _extract(partition, subgraphs, 1)


def _extract(partition: Partition, subgraphs: SubgraphPair, which: int) -> GraphModule:
    entries, graph = partition.sides[which].entries, Graph()
    stand_ins = {pair[which]: each.add for pair, each in subgraphs.stand_ins.items()}
    made: dict[int, Node] = {}
    inputs = []
    for pair in subgraphs.inputs:
        node = graph.placeholder(partition.sides[0].entries[pair[0]].name)
        node.target, node.meta["val"] = node.name, partition.values[0][pair[0]]
        inputs.append(node)
        if pair[which] not in subgraphs.nodes[which]:
            made.setdefault(pair[which], node)

    def copy_of(output: SubgraphOutput) -> Node:
        layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
        return graph.call_function(
            torch.ops.aten.clone.default, (made[output.values[which]],), layout
        )

    copies: dict[SubgraphOutput, Node] = {}
    for position in sorted(
        {*subgraphs.nodes[which], *(output.at[which] for output in subgraphs.outputs)}
    ):
        due = (output for output in subgraphs.outputs if output.at[which] == position >= 0)
        copies.update((output, copy_of(output)) for output in due)
        if position in stand_ins:
            made[position] = stand_ins[position](graph, which, made, inputs)
        elif position in subgraphs.nodes[which]:
            entry = entries[position]
            operands = {entries[operand].node: made[operand] for operand in entry.operands}
            made[position] = graph.node_copy(entry.node, operands.__getitem__)
    graph.output(
        tuple(
            (copies.get(output) or copy_of(output)) if output.copied else made[output.values[which]]
            for output in subgraphs.outputs
        )
    )
    module = partition.modules[which]
    attributes = {path: attribute(module, path) for path in attribute_paths(graph)}
    for path, value in attributes.items():
        if not _has_data(value):
            raise Undecidable(f"the constant {path} has no values")
    return lazy_module(attributes, graph)

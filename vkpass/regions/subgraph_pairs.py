"""A part of both graphs, lifted out as two small graphs that take the same inputs."""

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
    """Nodes to put in the place of one."""

    kind: Hashable
    add: Callable[[Graph, int, dict[int, Node], list[Node]], Node]
    """Gets the side, the nodes so far by position, and the inputs."""


@dataclass(frozen=True)
class Probe:
    """One output of a piece."""

    values: Pair
    copied: bool = False
    """Compare only the values, and not the layout or what shares their memory."""
    at: Pair = NO_PAIR
    """Where in the graphs to take that copy, if not at the end."""


@dataclass
class SubgraphPair:
    nodes: tuple[set[int], set[int]]
    inputs: list[Pair]
    probes: list[Probe]
    donated: set[int] = field(default_factory=set)
    """The places among `inputs` of those whose final contents are not compared."""
    stand_ins: dict[Pair, StandIn] = field(default_factory=dict)


def is_constant(partition: Partition, pair: Pair) -> bool:
    """A subgraph or a constant with data, which a piece holds rather than takes."""
    node = partition.sides[0].entries[pair[0]].node
    if node.op != "get_attr" or not partition.matching.agree(pair):
        return False
    return _has_data(attribute(partition.modules[0], node.target))


def _has_data(value: Any) -> bool:
    return not (isinstance(value, Tensor) and (value.is_meta or isinstance(value, FakeTensor)))


def signature(partition: Partition, piece: SubgraphPair) -> Hashable:
    """Equal for pieces that make the same calls on inputs of the same layouts and aliasing."""
    nodes = sorted(piece.nodes[0]), sorted(piece.nodes[1])
    region = Region(nodes, [probe.values for probe in piece.probes], piece.inputs)
    values = [partition.values[0][old] for old, _ in piece.inputs]
    storages = [storage_id(value) if is_strided(value) else None for value in values]
    subgraphs = [
        id(value)
        for which in (0, 1)
        for position in nodes[which]
        if isinstance(value := partition.values[which][position], GraphModule)
    ]
    return (
        fingerprint(partition.matching, region),
        tuple(map(layout_key, values)),
        tuple(map(storages.index, storages)),
        tuple(probe.copied for probe in piece.probes),
        frozenset(piece.donated),
        tuple(subgraphs),
        tuple((bisect(nodes[0], old), each.kind) for (old, _), each in piece.stand_ins.items()),
        tuple(bisect(nodes[0], probe.at[0]) for probe in piece.probes),
    )


def extract(partition: Partition, piece: SubgraphPair) -> tuple[GraphModule, GraphModule]:
    return _extract(partition, piece, 0), _extract(partition, piece, 1)


def _extract(partition: Partition, piece: SubgraphPair, which: int) -> GraphModule:
    entries, graph = partition.sides[which].entries, Graph()
    stand_ins = {pair[which]: each.add for pair, each in piece.stand_ins.items()}
    made: dict[int, Node] = {}
    inputs = []
    for pair in piece.inputs:
        node = graph.placeholder(partition.sides[0].entries[pair[0]].name)
        node.target, node.meta["val"] = node.name, partition.values[0][pair[0]]
        inputs.append(node)
        if pair[which] not in piece.nodes[which]:
            made.setdefault(pair[which], node)

    def copy_of(probe: Probe) -> Node:
        layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
        return graph.call_function(
            torch.ops.aten.clone.default, (made[probe.values[which]],), layout
        )

    copies: dict[Probe, Node] = {}
    for position in sorted({*piece.nodes[which], *(probe.at[which] for probe in piece.probes)}):
        due = (probe for probe in piece.probes if probe.at[which] == position >= 0)
        copies.update((probe, copy_of(probe)) for probe in due)
        if position in stand_ins:
            made[position] = stand_ins[position](graph, which, made, inputs)
        elif position in piece.nodes[which]:
            entry = entries[position]
            operands = {entries[operand].node: made[operand] for operand in entry.operands}
            made[position] = graph.node_copy(entry.node, operands.__getitem__)
    graph.output(
        tuple(
            (copies.get(probe) or copy_of(probe)) if probe.copied else made[probe.values[which]]
            for probe in piece.probes
        )
    )
    module = partition.modules[which]
    attributes = {path: attribute(module, path) for path in attribute_paths(graph)}
    for path, value in attributes.items():
        if not _has_data(value):
            raise Undecidable(f"the constant {path} has no values")
    return lazy_module(attributes, graph)

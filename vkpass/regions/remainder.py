"""Prove the rest of the graph, with an opaque marker in place of each region that is tested."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import networkx
import torch
from torch.fx import Graph, GraphModule, Node

from vkpass.compat.tracing import lazy_module
from vkpass.differ.cutting import Region
from vkpass.differ.matcher import Pair, Side
from vkpass.numeric.settings import Settings
from vkpass.prover import opaque_region, prove
from vkpass.regions.interfaces import RegionInterface
from vkpass.regions.partition import Partition, start_of
from vkpass.results import Undecidable
from vkpass.values.example import Example
from vkpass.values.snapshot import attribute, attribute_paths, same_graph


def why_rest_is_unproved(
    partition: Partition, marked: Sequence[RegionInterface], example: Example, settings: Settings
) -> str | None:
    """None if the graphs are equal, given that the two sides of each `marked` region are."""
    try:
        before, after = (_remainder(partition, which, marked) for which in (0, 1))
    except Undecidable as reason:
        return str(reason)
    proof = prove(
        before,
        after,
        inputs=example.values,
        donated=example.donated,
        declarations=settings.declarations,
        exact=settings.exact,
    )
    # An op that the prover does not know is harmless if nothing else has changed.
    if proof.proved or (all(i.is_self_contained() for i in marked) and same_graph(before, after)):
        return None
    return str(proof.reason)


def _remainder(partition: Partition, which: int, marked: Sequence[RegionInterface]) -> GraphModule:
    """One side's graph. The regions that are not `marked` keep their nodes."""
    taken = {id(interface.region) for interface in marked}
    kept = [region for region in partition.regions if id(region) not in taken]
    side, graph = partition.sides[which], Graph()
    entries, size = side.entries, len(side.entries)
    made: dict[int, Node] = {}
    seams: dict[Pair, Node] = {}
    rewired: dict[int, dict[int, Node]] = defaultdict(dict)
    for step in _schedule(side, which, [interface.region for interface in marked], kept):
        if step < size:
            known, entry = rewired.get(step, {}), entries[step]
            operands = {entries[o].node: known.get(o) or made[o] for o in entry.operands}
            made[step] = graph.node_copy(entry.node, operands.__getitem__)
            continue
        region = marked[step - size].region
        inputs = [seams.get(pair) or made[pair[which]] for pair in region.inputs]
        results = _mark(graph, marked[step - size], which, step - size, inputs)
        for pair, result in zip(region.outputs, results, strict=True):
            seams[pair] = result
            made.setdefault(pair[which], result)
        for reader, pair in region.readers:
            rewired[reader[which]][pair[which]] = seams[pair]
    module = partition.modules[which]
    return lazy_module({path: attribute(module, path) for path in attribute_paths(graph)}, graph)


def _mark(
    graph: Graph, interface: RegionInterface, which: int, key: int, inputs: list[Node]
) -> list[Node]:
    sides = zip(interface.partition.sides, interface.region.nodes, strict=True)
    options: dict[str, Any] = {
        "results": tuple(interface.results),
        "writes": tuple(sorted({*interface.written[0], *interface.written[1]} - interface.donated)),
        "ordered": any(side.entries[p].ordered for side, nodes in sides for p in nodes),
    }
    marker = partial(graph.call_function, opaque_region)
    item = partial(graph.call_function, operator.getitem)
    # A region with no outputs and no effects needs no marker.
    call = marker((key, inputs), options) if any(options.values()) else None
    results = [item((call, number)) for number in range(len(interface.results))]
    # The test did not compare donated inputs, so each side leaves a different unknown in them.
    for number in sorted(interface.donated):
        like = interface.partition.values[0][interface.region.inputs[number][0]]
        both = [marker(((key, number, w), []), {"results": (like,)}) for w in (0, 1)]
        if number in interface.written[which]:
            unknown = item((both[which], 0))
            graph.call_function(torch.ops.aten.copy_.default, (inputs[number], unknown))
    for output, home in interface.returned_in_input[which].items():
        graph.call_function(torch.ops.aten.copy_.default, (inputs[home], results[output]))
        results[output] = inputs[home]
    return results


def _schedule(
    side: Side, which: int, marked: Sequence[Region], kept: Sequence[Region]
) -> Iterator[int]:
    """An order that keeps every dependency, with each marked region as one step.

    A node's step is its position, and the regions' steps are numbered on from the last node.
    """
    size = len(side.entries)
    steps: list[list[int]] = [[] for _ in range(size)]
    for number, region in enumerate(marked):
        for position in region.nodes[which]:
            steps[position].append(size + number)
    staying = {position for region in kept for position in region.nodes[which]}
    for position in range(size):
        if position in staying or not steps[position]:
            steps[position].append(position)
    needs: dict[int, set[int]] = {step: set() for own in steps for step in own}
    needs.update({size + number: set() for number in range(len(marked))})
    for earlier, later in _dependencies(side):
        for step in steps[later]:
            if step not in steps[earlier]:
                needs[step].update(steps[earlier])
    producers = {pair: [size + n] for n, region in enumerate(marked) for pair in region.outputs}
    for number, region in enumerate(marked):
        for pair in region.inputs:
            needs[size + number].update(producers.get(pair) or steps[pair[which]])
        for reader, _ in region.readers:
            needs[reader[which]].add(size + number)
    needs[size - 1] = needs.keys() - {size - 1}  # the output
    ranks = [start_of(region, which, default=size) for region in marked]
    edges: Any = needs
    try:
        yield from networkx.lexicographical_topological_sort(
            networkx.DiGraph(edges).reverse(copy=False),
            key=lambda step: (step if step < size else ranks[step - size], step),
        )
    except networkx.NetworkXUnfeasible:
        raise Undecidable("the changes are interleaved with nodes that they depend on") from None


def _dependencies(side: Side) -> Iterator[tuple[int, int]]:
    """Each pair of nodes that must keep its order, including a read before a write."""
    readers: dict[int, list[int]] = defaultdict(list)
    for position, entry in enumerate(side.entries):
        yield from ((need, position) for need in side.needs(position))
        for operand in entry.writes:
            yield from ((reader, position) for reader in readers.pop(side.buffers[operand], ()))
        if entry.reads and side.writers:
            for operand in entry.operands:
                readers[side.buffers[operand]].append(position)

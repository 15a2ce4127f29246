"""Both graphs with a marker in the place of each region: what is left for the prover."""

import heapq
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from vkpass.compat.tracing import lazy_module
from vkpass.differ.cutting import Region
from vkpass.differ.matcher import Pair, Side
from vkpass.regions.interfaces import RegionInterface
from vkpass.regions.partition import Partition
from vkpass.results import Undecidable
from vkpass.values.snapshot import attribute, attribute_paths


def remainder(
    partition: Partition,
    which: int,
    marked: Sequence[RegionInterface],
    kept: Sequence[Region],
    marker: Callable[..., Any],
) -> GraphModule:
    """One side's graph. The nodes of `kept` regions stay, for the prover to see through."""
    side, graph = partition.sides[which], Graph()
    entries, size = side.entries, len(side.entries)
    made: dict[int, Node] = {}
    seams: dict[Pair, Node] = {}
    rewired: dict[int, dict[int, Node]] = defaultdict(dict)
    for step in _schedule(side, which, [border.region for border in marked], kept):
        if step < size:
            known, entry = rewired.get(step, {}), entries[step]
            operands = {entries[o].node: known.get(o) or made[o] for o in entry.operands}
            made[step] = graph.node_copy(entry.node, operands.__getitem__)
            continue
        region = marked[step - size].region
        inputs = [seams.get(pair) or made[pair[which]] for pair in region.inputs]
        results = _mark(graph, marked[step - size], which, step - size, inputs, marker)
        for pair, result in zip(region.outputs, results, strict=True):
            seams[pair] = result
            made.setdefault(pair[which], result)
        for reader, pair in region.readers:
            rewired[reader[which]][pair[which]] = seams[pair]
    module = partition.modules[which]
    return lazy_module({path: attribute(module, path) for path in attribute_paths(graph)}, graph)


def _mark(
    graph: Graph,
    border: RegionInterface,
    which: int,
    key: int,
    inputs: list[Node],
    marker: Callable[..., Any],
) -> list[Node]:
    sides = zip(border.partition.sides, border.region.nodes, strict=True)
    options: dict[str, Any] = {
        "results": tuple(border.results),
        "writes": tuple(sorted({*border.written[0], *border.written[1]} - border.donated)),
        "ordered": any(side.entries[p].ordered for side, nodes in sides for p in nodes),
    }
    # Dead code has been run, and leaves nothing to prove.
    call = graph.call_function(marker, (key, inputs), options) if any(options.values()) else None
    results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(border.results))]
    # The test did not compare these, so each side gets other garbage, which no proof can use.
    for number in sorted(border.donated):
        like = border.partition.values[0][border.region.inputs[number][0]]
        both = [
            graph.call_function(marker, ((key, number, w), []), {"results": (like,)})
            for w in (0, 1)
        ]
        if number in border.written[which]:
            garbage = graph.call_function(operator.getitem, (both[which], 0))
            graph.call_function(torch.ops.aten.copy_.default, (inputs[number], garbage))
    for output, home in border.handed_back[which].items():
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
    givers = {pair: [size + n] for n, region in enumerate(marked) for pair in region.outputs}
    for number, region in enumerate(marked):
        for pair in region.inputs:
            needs[size + number].update(givers.get(pair) or steps[pair[which]])
        for reader, _ in region.readers:
            needs[reader[which]].add(size + number)
    needs[size - 1] = needs.keys() - {size - 1}  # the output
    ranks = [
        min([*region.nodes[which], *(reader[which] for reader, _ in region.readers)], default=size)
        for region in marked
    ]
    return _in_order(needs, lambda step: step if step < size else ranks[step - size])


def _dependencies(side: Side) -> Iterator[tuple[int, int]]:
    readers: dict[int, list[int]] = defaultdict(list)
    for position, entry in enumerate(side.entries):
        yield from ((need, position) for need in side.needs(position))
        for operand in entry.writes:
            yield from ((reader, position) for reader in readers.pop(side.buffers[operand], ()))
        if entry.reads and side.writers:
            for operand in entry.operands:
                readers[side.buffers[operand]].append(position)


def _in_order(needs: dict[int, set[int]], rank: Callable[[int], int]) -> Iterator[int]:
    waiting = {step: len(earlier) for step, earlier in needs.items()}
    enables = defaultdict(list)
    for step, earlier in needs.items():
        for need in earlier:
            enables[need].append(step)
    ready = sorted((rank(step), step) for step, count in waiting.items() if not count)
    while ready:
        _, step = heapq.heappop(ready)
        del waiting[step]
        yield step
        for later in enables[step]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, (rank(later), later))
    if waiting:
        raise Undecidable("the changes are interleaved with nodes that they depend on")

"""The context of a region: the nodes around it that are needed to confirm a failure.

It extends backward to the graph's inputs and to linear layers, so the region only gets values that
it could really get. It extends forward to the graph's outputs and to linear layers, so a difference
counts only if the nodes after the region do not mask it.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch.fx import Graph, Node

from vkpass.differ.cutting import Region
from vkpass.differ.matcher import NO_PAIR, NONE, Pair
from vkpass.regions.linear_layers import LARGE_WEIGHT, LinearLayer, selection_product
from vkpass.regions.partition import Partition
from vkpass.regions.subgraph_pairs import StandIn, SubgraphOutput, SubgraphPair, is_constant
from vkpass.regions.values import layout_key
from vkpass.results import Undecidable
from vkpass.values.example import traced_size

aten = torch.ops.aten

_MOST_ENDS = 4
"""A residual connection reaches every later layer, so only the nearest few are compared."""
_MOST_SOURCES = 8
"""It also reaches back to every earlier layer. Those beyond this many get a weight of zeros."""


@dataclass
class RegionContext:
    subgraphs: SubgraphPair
    sources: list[LinearLayer] = field(default_factory=list)
    """The layers whose results are the first inputs of the subgraphs."""
    zeroed: list[LinearLayer] = field(default_factory=list)
    """The layers whose results are replaced by zeros."""
    layers: list[LinearLayer] = field(default_factory=list)
    """Every layer that the context stops at or replaces."""
    complete: bool = True
    """True if the context covers every way in which the region can affect the graph."""


class RegionContexts:
    """Builds contexts. They do not stop at the layers whose positions are in `crossed`."""

    def __init__(
        self,
        partition: Partition,
        layers: dict[int, LinearLayer],
        donated: Collection[int],
        crossed: Collection[int] = (),
    ) -> None:
        self._partition, self._layers, self._donated = partition, layers, donated
        self._crossed = crossed
        self._by_ready_node = [
            {layer.ready_at[w]: layer for layer in layers.values()} for w in (0, 1)
        ]

    def through_layers_between(self, regions: Sequence[Region]) -> "RegionContexts":
        """Cross the layers between these regions, since changes around a layer may cancel."""
        seeds = [sorted({p for region in regions for p in region.nodes[w]}) for w in (0, 1)]
        outputs = [pair for region in regions for pair in region.outputs]
        after_a_region = {pair[0] for pair, _ in self._ends(seeds, outputs)}
        before_a_region = {layer.node[0] for layer in self._dependencies(seeds)[1]}
        return RegionContexts(
            self._partition, self._layers, self._donated, after_a_region & before_a_region
        )

    def around(self, region: Region) -> RegionContext:
        partition = self._partition
        ends = self._ends(region.nodes, region.outputs)[: _MOST_ENDS + 1]
        complete = len(ends) <= _MOST_ENDS
        seeds = list(region.nodes[0]), list(region.nodes[1])
        outputs, compared = [], set()
        for reader, slot in ends[:_MOST_ENDS]:
            if reader == NO_PAIR:
                compared.add(slot)
                continue
            operand, writer = list(partition.matching.edges(*reader))[slot]
            at_layer = reader != partition.output
            outputs.append(SubgraphOutput(operand, at_layer, reader if at_layer else NO_PAIR))
            for which in (0, 1):
                seeds[which].extend((operand[which], writer[which]))
                if not at_layer:  # the caller sees which input an output shares memory with
                    buffer = partition.sides[which].buffers[operand[which]]
                    compared.update(partition.input_buffers[which].get(buffer, ()))
        for which, side in enumerate(partition.sides):
            for buffer, numbers in partition.input_buffers[which].items():
                if not compared.isdisjoint(numbers):
                    seeds[which].extend(side.writers.get(buffer, ()))
        context = self._context(seeds, outputs, compared)
        context.layers += [self._layers[r[0]] for r, _ in ends if r[0] in self._layers]
        context.complete &= complete
        return context

    def _ends(self, nodes: Sequence[list[int]], outputs: list[Pair]) -> list[tuple[Pair, int]]:
        """Where the effects of some nodes can be observed, nearest first.

        An end is a layer or the output node, with the index of the affected operand. For a graph
        input that gets written, it is `NO_PAIR` with the input's number.
        """
        sides = (self._ends_on(w, nodes[w], [pair[w] for pair in outputs]) for w in (0, 1))
        return list(dict.fromkeys(chain(*sides)))

    def _ends_on(
        self, which: int, nodes: list[int], outputs: list[int]
    ) -> Iterator[tuple[Pair, int]]:
        partition, inside = self._partition, set(nodes)
        side = partition.sides[which]
        layers_crossed = {side.buffers[position]: 0 for position in outputs}
        for position in range(min([*nodes, *outputs], default=0), len(side.entries)):
            entry, pair = side.entries[position], partition.matching.pair_of(which, position)
            buffers = [side.buffers[operand] for operand in entry.operands]
            slots = [slot for slot, buffer in enumerate(buffers) if buffer in layers_crossed]
            if not slots and position not in inside:
                continue
            depth = min((layers_crossed[buffers[slot]] for slot in slots), default=0)
            layer = self._layers.get(pair[0])
            if pair == partition.output or (layer and (depth or pair[0] not in self._crossed)):
                yield from ((pair, slot) for slot in slots)
                continue
            written = [side.buffers[operand] for operand in entry.writes]
            for buffer in (side.buffers[position], *written):
                layers_crossed.setdefault(buffer, depth + bool(layer))
            for number in (n for b in written for n in partition.input_buffers[which].get(b, ())):
                if number not in self._donated:
                    yield NO_PAIR, number

    def _dependencies(
        self, seeds: Sequence[list[int]]
    ) -> tuple[tuple[set[int], set[int]], list[LinearLayer]]:
        """The nodes that `seeds` need on each side, and the layers where the search stopped."""
        matching = self._partition.matching
        needed: tuple[set[int], set[int]] = set(), set()
        sources = {}
        stack = [(which, position) for which in (0, 1) for position in seeds[which]]
        while stack:
            which, position = stack.pop()
            if position == NONE or position in needed[which]:
                continue
            needed[which].add(position)
            side, layer = matching.sides[which], self._by_ready_node[which].get(position)
            # A matched node runs on both sides or on neither, as it may draw random numbers.
            stack.append((1 - which, side.partner[position]))
            if layer is None or (
                layer.node[0] in self._crossed and not _is_too_large_to_run(layer)
            ):
                needs = side.needs(position)
            elif layer.node[0] in self._crossed:
                needs = [pair[which] for pair in list(matching.edges(*layer.node))[layer.operand]]
            else:
                needs, sources[layer.node[0]] = [], layer
            if layer and layer.in_place:
                needs.append(layer.result[which])
            stack += [(which, need) for need in needs]
        return needed, [sources[position] for position in sorted(sources)]

    def _context(
        self, seeds: Sequence[list[int]], outputs: list[SubgraphOutput], compared: set[int]
    ) -> RegionContext:
        partition = self._partition
        needed, sources = self._dependencies(seeds)
        context = RegionContext(SubgraphPair(needed, [], outputs), layers=list(sources))
        subgraphs, input_by_layout = context.subgraphs, {}
        # The first layer is never zeroed, since a residual of only zeros would test little.
        for number, layer in [*enumerate(sources[:1]), *enumerate(reversed(sources[1:]), 1)]:
            layout = layout_key(partition.values[0][layer.result[0]])
            zeroed = number >= _MOST_SOURCES and layout in input_by_layout
            if not zeroed:
                input_by_layout[layout] = len(subgraphs.inputs)
                subgraphs.inputs.append(layer.result)
            (context.zeroed if zeroed else context.sources).append(layer)
            subgraphs.stand_ins[layer.ready_at] = _source(layer, input_by_layout[layout], zeroed)
        for layer in (self._layers[position] for position in sorted(self._crossed)):
            ready_at = layer.ready_at
            if _is_too_large_to_run(layer) and (
                ready_at[0] in needed[0] or ready_at[1] in needed[1]
            ):
                subgraphs.stand_ins[ready_at] = self._selection(layer)
                context.layers.append(layer)
        context.complete = not context.zeroed and len(context.layers) == len(sources)
        subgraphs.donated.update(range(len(subgraphs.inputs)))
        self._take_inputs(subgraphs, compared)
        return context

    def _take_inputs(self, subgraphs: SubgraphPair, compared: set[int]) -> None:
        partition = self._partition
        pairs = {partition.matching.pair_of(w, p) for w in (0, 1) for p in subgraphs.nodes[w]}
        for pair in sorted(pair for pair in pairs if NONE not in pair):
            entry = partition.sides[0].entries[pair[0]]
            if entry.op == "get_attr" and not is_constant(partition, pair):
                raise Undecidable(f"the constant {entry.node.target} has no values")
            if entry.op == "placeholder":
                # Unless an input is compared, the context may lack some of the writes to it.
                written = any(
                    side.buffers[position] in side.writers
                    for side, position in zip(partition.sides, pair, strict=True)
                )
                number = partition.input_numbers[pair[0]]
                if number in self._donated or (written and number not in compared):
                    subgraphs.donated.add(len(subgraphs.inputs))
                subgraphs.inputs.append(pair)
                for nodes, position in zip(subgraphs.nodes, pair, strict=True):
                    nodes.discard(position)

    def _selection(self, layer: LinearLayer) -> StandIn:
        """Replace a layer whose weight is too large by one that only selects columns."""
        result = self._partition.values[0][layer.result[0]]
        operand = self._partition.matching.operands(*layer.node)[layer.operand]

        def make(graph: Graph, which: int, made: dict[int, Node], inputs: list[Node]) -> Node:
            args = made[operand[which]], traced_size(result.shape[-1]), result.dtype
            return _as_result(
                graph, layer, which, made, graph.call_function(selection_product, args)
            )

        return StandIn((layer.operand, layout_key(result)), make)


def _is_too_large_to_run(layer: LinearLayer) -> bool:
    return layer.weight_size >= LARGE_WEIGHT and layer.operand != NONE


def _source(layer: LinearLayer, number: int, zeroed: bool) -> StandIn:
    """Replace a layer by a copy of the subgraphs' input `number`, or by zeros like it."""

    def make(graph: Graph, which: int, made: dict[int, Node], inputs: list[Node]) -> Node:
        op = aten.zeros_like.default if zeroed else aten.clone.default
        return _as_result(graph, layer, which, made, graph.call_function(op, (inputs[number],)))

    return StandIn((number, zeroed), make)


def _as_result(
    graph: Graph, layer: LinearLayer, which: int, made: dict[int, Node], value: Node
) -> Node:
    if not layer.in_place:
        return value
    return graph.call_function(aten.copy_.default, (made[layer.result[which]], value))

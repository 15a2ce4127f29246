"""The part of both graphs around a failing region in which its failure can be judged.

A window reaches back to the graph's inputs and to walls, so any values that it is fed are values
that the region can really get. It reaches forward to the graph's outputs and to walls, so any
difference that it shows is one that the nodes after the region do not mask.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch.fx import Graph, Node

from vkpass.differ.cutting import Region
from vkpass.differ.matcher import NO_PAIR, NONE, Pair
from vkpass.regions.linear_layers import LARGE_WEIGHT, LinearLayer, selection_product
from vkpass.regions.partition import Partition
from vkpass.regions.subgraph_pairs import Probe, StandIn, SubgraphPair, is_constant
from vkpass.regions.values import layout_key
from vkpass.results import Undecidable
from vkpass.values.example import traced_size

aten = torch.ops.aten

_MOST_ENDS = 4
"""A residual stream leads on to every later layer, and the nearest few will do."""
_MOST_SOURCES = 8
"""It also leads back to every earlier one. Those further back get a weight of zeros."""


@dataclass
class RegionContext:
    piece: SubgraphPair
    sources: list[LinearLayer] = field(default_factory=list)
    """The walls whose results are the first inputs of the piece."""
    silenced: list[LinearLayer] = field(default_factory=list)
    """The walls whose results are zeros."""
    walls: list[LinearLayer] = field(default_factory=list)
    """Every wall that the window stops at or stands in for."""
    complete: bool = True
    """True if agreement in the window leaves the region no way to make a difference."""


class RegionContexts:
    """Makes windows. They reach through the walls at the positions `opened`."""

    def __init__(
        self,
        partition: Partition,
        walls: dict[int, LinearLayer],
        donated: Collection[int],
        opened: Collection[int] = (),
    ) -> None:
        self._partition, self._walls, self._donated = partition, walls, donated
        self._open = opened
        self._by_place = [{wall.place[w]: wall for wall in walls.values()} for w in (0, 1)]

    def through_walls_between(self, regions: Sequence[Region]) -> "RegionContexts":
        """Changes on the two sides of a wall may cancel, as when a scale moves across it."""
        seeds = [sorted({p for region in regions for p in region.nodes[w]}) for w in (0, 1)]
        outputs = [pair for region in regions for pair in region.outputs]
        after_one = {pair[0] for pair, _ in self._ends(seeds, outputs)}
        before_one = {wall.node[0] for wall in self._cones(seeds)[1]}
        return RegionContexts(self._partition, self._walls, self._donated, after_one & before_one)

    def around(self, region: Region) -> RegionContext:
        partition = self._partition
        ends = list(islice(self._ends(region.nodes, region.outputs), _MOST_ENDS + 1))
        complete = len(ends) <= _MOST_ENDS
        seeds = list(region.nodes[0]), list(region.nodes[1])
        probes, kept = [], set()
        for reader, slot in ends[:_MOST_ENDS]:
            if reader == NO_PAIR:
                kept.add(slot)
                continue
            operand, writer = list(partition.matching.edges(*reader))[slot]
            at_wall = reader != partition.output
            probes.append(Probe(operand, at_wall, reader if at_wall else NO_PAIR))
            for which in (0, 1):
                seeds[which].extend((operand[which], writer[which]))
                if not at_wall:  # the caller sees which input an output shares memory with
                    buffer = partition.sides[which].buffers[operand[which]]
                    kept.update(partition.input_buffers[which].get(buffer, ()))
        for which, side in enumerate(partition.sides):
            for buffer, numbers in partition.input_buffers[which].items():
                if not kept.isdisjoint(numbers):
                    seeds[which].extend(side.writers.get(buffer, ()))
        window = self._window(seeds, probes, kept)
        window.walls += [self._walls[r[0]] for r, _ in ends if r[0] in self._walls]
        window.complete &= complete
        return window

    def _ends(self, nodes: Sequence[list[int]], outputs: list[Pair]) -> Iterator[tuple[Pair, int]]:
        """Where the effects of some nodes show, nearest first.

        Each is a wall or the output with the slot of an operand, or `NO_PAIR` with the place of
        a graph input that gets written.
        """
        seen = set()
        for which in (0, 1):
            for end in self._ends_on(which, nodes[which], [pair[which] for pair in outputs]):
                if end not in seen:
                    seen.add(end)
                    yield end

    def _ends_on(
        self, which: int, nodes: list[int], outputs: list[int]
    ) -> Iterator[tuple[Pair, int]]:
        partition, inside = self._partition, set(nodes)
        side = partition.sides[which]
        walls_behind = {side.buffers[position]: 0 for position in outputs}
        for position in range(min([*nodes, *outputs], default=0), len(side.entries)):
            entry, pair = side.entries[position], partition.matching.pair_of(which, position)
            buffers = [side.buffers[operand] for operand in entry.operands]
            slots = [slot for slot, buffer in enumerate(buffers) if buffer in walls_behind]
            if not slots and position not in inside:
                continue
            crossed = min((walls_behind[buffers[slot]] for slot in slots), default=0)
            wall = self._walls.get(pair[0])
            if pair == partition.output or (wall and (crossed or pair[0] not in self._open)):
                yield from ((pair, slot) for slot in slots)
                continue
            written = [side.buffers[operand] for operand in entry.writes]
            for buffer in (side.buffers[position], *written):
                walls_behind.setdefault(buffer, crossed + bool(wall))
            for number in (n for b in written for n in partition.input_buffers[which].get(b, ())):
                if number not in self._donated:
                    yield NO_PAIR, number

    def _cones(
        self, seeds: Sequence[list[int]]
    ) -> tuple[tuple[set[int], set[int]], list[LinearLayer]]:
        """All that the seeds need on each side, and the walls that this stops at, in order."""
        matching = self._partition.matching
        cones: tuple[set[int], set[int]] = set(), set()
        sources = {}
        stack = [(which, position) for which in (0, 1) for position in seeds[which]]
        while stack:
            which, position = stack.pop()
            if position == NONE or position in cones[which]:
                continue
            cones[which].add(position)
            side, wall = matching.sides[which], self._by_place[which].get(position)
            # A surviving node runs on both sides or on neither, as it may draw random numbers.
            stack.append((1 - which, side.partner[position]))
            if wall is None or (wall.node[0] in self._open and not _is_thinned(wall)):
                needs = side.needs(position)
            elif wall.node[0] in self._open:
                needs = [pair[which] for pair in list(matching.edges(*wall.node))[wall.operand]]
            else:
                needs, sources[wall.node[0]] = [], wall
            if wall and wall.in_place:
                needs.append(wall.result[which])
            stack += [(which, need) for need in needs]
        return cones, [sources[position] for position in sorted(sources)]

    def _window(
        self, seeds: Sequence[list[int]], probes: list[Probe], kept: set[int]
    ) -> RegionContext:
        partition = self._partition
        cones, sources = self._cones(seeds)
        window = RegionContext(SubgraphPair(cones, [], probes), walls=list(sources))
        piece, likes = window.piece, {}
        # The first source is kept, since a stream of nothing but zeros would test little.
        for number, wall in [*enumerate(sources[:1]), *enumerate(reversed(sources[1:]), 1)]:
            layout = layout_key(partition.values[0][wall.result[0]])
            silenced = number >= _MOST_SOURCES and layout in likes
            if not silenced:
                likes[layout] = len(piece.inputs)
                piece.inputs.append(wall.result)
            (window.silenced if silenced else window.sources).append(wall)
            piece.stand_ins[wall.place] = _source(wall, likes[layout], silenced)
        for wall in (self._walls[position] for position in sorted(self._open)):
            place = wall.place
            if _is_thinned(wall) and (place[0] in cones[0] or place[1] in cones[1]):
                piece.stand_ins[place] = self._thin(wall)
                window.walls.append(wall)
        window.complete = not window.silenced and len(window.walls) == len(sources)
        piece.donated.update(range(len(piece.inputs)))
        self._take_inputs(piece, kept)
        return window

    def _take_inputs(self, piece: SubgraphPair, kept: set[int]) -> None:
        partition = self._partition
        pairs = {partition.matching.pair_of(w, p) for w in (0, 1) for p in piece.nodes[w]}
        for pair in sorted(pair for pair in pairs if NONE not in pair):
            entry = partition.sides[0].entries[pair[0]]
            if entry.op == "get_attr" and not is_constant(partition, pair):
                raise Undecidable(f"the constant {entry.node.target} has no values")
            if entry.op == "placeholder":
                # The window may hold only some of the writes to an input that it does not watch.
                written = any(
                    side.buffers[position] in side.writers
                    for side, position in zip(partition.sides, pair, strict=True)
                )
                number = partition.input_numbers[pair[0]]
                if number in self._donated or (written and number not in kept):
                    piece.donated.add(len(piece.inputs))
                piece.inputs.append(pair)
                for nodes, position in zip(piece.nodes, pair, strict=True):
                    nodes.discard(position)

    def _thin(self, wall: LinearLayer) -> StandIn:
        result = self._partition.values[0][wall.result[0]]
        operand = self._partition.matching.operands(*wall.node)[wall.operand]

        def make(graph: Graph, which: int, made: dict[int, Node], inputs: list[Node]) -> Node:
            args = made[operand[which]], traced_size(result.shape[-1]), result.dtype
            return _deliver(graph, wall, which, made, graph.call_function(selection_product, args))

        return StandIn((wall.operand, layout_key(result)), make)


def _is_thinned(wall: LinearLayer) -> bool:
    return wall.weight_size >= LARGE_WEIGHT and wall.operand != NONE


def _source(wall: LinearLayer, number: int, silenced: bool) -> StandIn:
    def make(graph: Graph, which: int, made: dict[int, Node], inputs: list[Node]) -> Node:
        op = aten.zeros_like.default if silenced else aten.clone.default
        return _deliver(graph, wall, which, made, graph.call_function(op, (inputs[number],)))

    return StandIn((number, silenced), make)


def _deliver(
    graph: Graph, wall: LinearLayer, which: int, made: dict[int, Node], value: Node
) -> Node:
    if not wall.in_place:
        return value
    return graph.call_function(aten.copy_.default, (made[wall.result[which]], value))

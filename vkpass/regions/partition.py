"""Cut two graphs into changed regions that can each be run alone.

A seam is an edge where a matched node reads different producers in the two graphs. Regions grow
until each seam carries a plain tensor with the same layout on both sides.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.differ.cutting import Region, cut
from vkpass.differ.hunks import place
from vkpass.differ.labels import aten_packet
from vkpass.differ.matcher import NO_PAIR, NONE, Matching, Side
from vkpass.differ.outlines import Entry, live_outline
from vkpass.ops.declarations import Declarations
from vkpass.ops.wrappers import callee
from vkpass.regions.values import SEVERAL, layout_key, propagate, type_key
from vkpass.results import Undecidable
from vkpass.values.snapshot import same_graph


class Partition:
    def __init__(self, before: GraphModule, after: GraphModule, declarations: Declarations) -> None:
        self.modules = before, after
        listings = [live_outline(module).graphs[0] for module in self.modules]
        for entry in (entry for listing in listings for entry in listing.entries):
            _require_no_hidden_effect(entry)
            if declarations.stateful and declarations.is_stateful(callee(entry.node)):
                entry.ordered = True
        self.matching = Matching(*listings)
        self.sides = self.matching.sides
        self.values = propagate(self.matching, self.modules)
        self.output = self.sides[0].find("output")[0], self.sides[1].find("output")[0]
        self.regions = self._cut()
        between = [old for r in self.regions if r.tangled for old in self._between(r)]
        if between:
            for old in between:
                self.matching.unmatch(old)
            self.regions = self._cut()
        if any(NO_PAIR in region.inputs for region in self.regions):
            raise Undecidable("the changes share values that have no counterpart")

    def _cut(self) -> list[Region]:
        (before, after), (old, new) = self.sides, self.output
        if before.keys[old] != after.keys[new]:
            raise Undecidable("the two graphs return different kinds of result")
        before.partner[old], after.partner[new] = new, old
        while self._grow_regions():
            pass
        return cut(self.matching, lambda which, position: type_key(self.values[which][position]))

    def _grow_regions(self) -> bool:
        """Unmatch each node that must join a region for it to run. True if there was one."""
        grew = False
        for old, new in self.matching.pairs():
            fixed = self.sides[0].entries[old].op in ("placeholder", "output")
            if not fixed and (self._has_bad_seam(old, new) or self._belongs_to_users(old, new)):
                self.matching.unmatch(old)
                grew = True
        return grew

    def _has_bad_seam(self, old: int, new: int) -> bool:
        operands = self.matching.operands(old, new)
        seams = [pair for pair in operands if not self.matching.agree(pair)]
        if not seams:
            return False
        olds, news = zip(*operands, strict=True)
        if not len(set(olds)) == len(set(news)) == len(set(operands)):
            return True  # one side reads a node twice where the other reads two nodes
        ends = [(self.values[0][one], self.values[1][other]) for one, other in seams]
        return not all(isinstance(a, Tensor) and layout_key(a) == layout_key(b) for a, b in ends)

    def _belongs_to_users(self, old: int, new: int) -> bool:
        """True for a changed nested graph, and a tuple or an allocation that changed nodes use."""
        one, other = self.values[0][old], self.values[1][new]
        if isinstance(one, GraphModule):
            return not (isinstance(other, GraphModule) and same_graph(one, other))
        several = isinstance(one, SEVERAL)
        if not several and not self.sides[0].entries[old].allocates:
            return False
        changed = [
            [side.partner[user] == NONE for user, _ in side.uses[position]]
            for side, position in zip(self.sides, (old, new), strict=True)
        ]
        return any(map(any, changed)) if several else all(users[:1] == [True] for users in changed)

    def _between(self, region: Region) -> Iterator[int]:
        """The matched nodes that both depend on a region and feed it."""
        for which, side in enumerate(self.sides):
            if nodes := region.nodes[which]:
                later, earlier = set(nodes), set(nodes)
                span = range(nodes[0], nodes[-1] + 1)
                later.update(p for p in span if not later.isdisjoint(side.needs(p)))
                for position in reversed(span):
                    if position in earlier:
                        earlier.update(side.needs(position))
                pairs = (self.matching.pair_of(which, position) for position in later & earlier)
                yield from (pair[0] for pair in pairs if NONE not in pair)

    @cached_property
    def input_numbers(self) -> dict[int, int]:
        """Maps the position of each placeholder in the graph before to its input number."""
        return {old: number for number, old in enumerate(self.sides[0].find("placeholder"))}

    @cached_property
    def input_buffers(self) -> list[dict[int, list[int]]]:
        """For each side, the input numbers in each outside buffer. A constant counts as NONE."""
        result: list[dict[int, list[int]]] = [{}, {}]
        for side, buffers in zip(self.sides, result, strict=True):
            for number, position in enumerate(side.find("placeholder")):
                buffers.setdefault(side.buffers[position], []).append(number)
            for position in side.find("get_attr"):
                buffers.setdefault(side.buffers[position], []).append(NONE)
        return result

    def place(self, region: Region) -> str:
        return place(self.matching, region)

    def only_moves_memory(self, region: Region) -> bool:
        """True if both sides seem to compute the same, and differ in copies, views and wrappers."""
        sides = zip(self.sides, region.nodes, strict=True)
        old, new = (Counter(_computations(side, nodes)) for side, nodes in sides)
        return old == new


def _computations(side: Side, nodes: list[int]) -> Iterator[str]:
    for entry in (side.entries[position] for position in nodes):
        if entry.computes:
            name = entry.op.partition("(")[2].rstrip(")") or entry.op
            yield name.replace("_.", ".")  # `add_` computes what `add` does


def _require_no_hidden_effect(entry: Entry) -> None:
    """A region runs outside its graph, so it must depend on nothing but its operands."""
    if "autocast" in entry.op:
        raise Undecidable("the graph switches autocast")
    if entry.writes:
        packet = aten_packet(entry.op)
        op = getattr(packet, packet.overloads()[0]) if packet else entry.node.target
        if torch.Tag.inplace_view in getattr(op, "tags", ()):
            raise Undecidable(f"{entry.op} changes the shape of a tensor in place")


def start_of(region: Region, which: int, default: int = 0) -> int:
    """The position of a region's first node on one side, or of its first reader if earlier."""
    readers = (reader[which] for reader, _ in region.readers)
    return min([*region.nodes[which], *readers], default=default)

"""Groups the unmatched nodes into the smallest regions that can be compared on their own.

A node survives a pass if it has a match. A seam is an operand of a surviving node whose producer
differs between the graphs, and a region holds the unmatched nodes that lead to a seam. A value that
goes straight from one region to a later one, such as a residual, would chain every layer into one
region. So such side outputs are paired by dtype and shape, and become seams too.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from networkx.utils import UnionFind

from vkpass.differ.matcher import NO_PAIR, NONE, Matching, Pair, Side

TypeOf = Callable[[int, int], Hashable | None]
"""The dtype and shape of a node, given its side (0 or 1) and position. None if not known."""

_MOST_REPEATED_NODES = 32
_GETITEM = "operator.getitem"


@dataclass
class Region:
    nodes: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))
    """Its nodes before and after, in graph order."""
    outputs: list[Pair] = field(default_factory=list)
    """The corresponding results before and after. One of a pair may be a surviving node."""
    inputs: list[Pair] = field(default_factory=list)
    """Surviving nodes and other regions' outputs. Either side may leave one unused."""
    readers: list[tuple[Pair, Pair]] = field(default_factory=list)
    """Each surviving node that reads an output, with that output."""
    tangled: bool = False
    """True if a surviving node may lie between two of its nodes."""


def cut(matching: Matching, type_of: TypeOf) -> list[Region]:
    """Every unmatched node is in a region; a small shared computation may be in several."""
    return _Cutter(matching, type_of).run()


def fingerprint(matching: Matching, region: Region) -> tuple[Hashable, ...]:
    """Equal for regions that make the same calls, wired in the same way."""
    parts: list[Hashable] = []
    for which, side in enumerate(matching.sides):
        local = {pair[which]: ~number for number, pair in enumerate(region.inputs)}
        local.update((position, number) for number, position in enumerate(region.nodes[which]))
        for position in region.nodes[which]:
            operands = side.entries[position].operands
            parts.append((side.keys[position], *[local.get(operand) for operand in operands]))
        parts.append((None, *[local.get(pair[which]) for pair in region.outputs]))
    return tuple(parts)


@dataclass
class _Cone:
    """The nodes that a backward walk from a seam reaches in one graph."""

    nodes: list[int] = field(default_factory=list)
    earlier_values: dict[int, int] = field(default_factory=dict)
    """Nodes of earlier regions that it reads, each with its region."""
    rewritten: dict[int, int] = field(default_factory=dict)
    """Surviving nodes that it reads, each with the earlier region that last wrote it."""
    depth: int = 0
    """The depth of the deepest surviving node that it reads."""


class _Cutter:
    def __init__(self, matching: Matching, type_of: TypeOf) -> None:
        self.matching, self.type_of = matching, type_of
        self.sides = matching.sides
        self.owners = [[NONE] * len(side.entries) for side in self.sides]
        self.seams: tuple[dict[int, Pair], dict[int, Pair]] = {}, {}
        self.regions: list[Region] = []
        self.first_read: list[int] = []
        """For each region, the depth of the surviving node that reads its seam."""
        self.sets: UnionFind[int] = UnionFind()
        self.earliest: dict[int, int] = {}

    def run(self) -> list[Region]:
        matching = self.matching
        for reader in matching.pairs():
            for operand, writer in matching.edges(*reader):
                if not (matching.agree(operand) and matching.agree(writer)):
                    self._cut_at(operand, writer, reader)
        for ends in self._loose_ends():
            if any(self._is_free(which, end) for which, end in enumerate(ends)):
                self._claim([ends], len(matching.before.entries))
        return self._merged()

    def _find(self, number: int) -> int:
        """The earliest of the regions that have been joined with this one."""
        return self.earliest.get(self.sets[number], number)

    def _join(self, one: int, other: int) -> None:
        earliest = min(self._find(one), self._find(other))
        self.sets.union(one, other)
        self.earliest[self.sets[one]] = earliest

    def _cut_at(self, operand: Pair, writer: Pair, reader: Pair) -> None:
        seam = not self.matching.agree(operand)
        if seam or any(self._is_changed(which, end) for which, end in enumerate(writer)):
            region = self._claim([operand, writer], self.sides[0].depths[reader[0]])
            if seam:
                self._add_output(region, operand)
                self.regions[region].readers.append((reader, operand))

    def _loose_ends(self) -> Iterator[Pair]:
        """The nodes that no survivor reads: a changed output, final effects and dead code."""
        before, after = self.sides
        yield from zip(before.find("output"), after.find("output"), strict=False)
        olds, news = _last_effects(before), _last_effects(after)
        for buffer, writer in olds.items():
            partner = NONE if buffer == NONE else before.partner[buffer]
            if buffer == NONE or partner != NONE:
                yield writer, news.get(NONE if partner == NONE else after.buffers[partner], NONE)
        yield from ((old, NONE) for old in reversed(before.unmatched()))
        yield from ((NONE, new) for new in reversed(after.unmatched()))

    def _is_changed(self, which: int, position: int) -> bool:
        return position != NONE and self.sides[which].partner[position] == NONE

    def _is_free(self, which: int, position: int) -> bool:
        return self._is_changed(which, position) and self.owners[which][position] == NONE

    def _add_output(self, region: int, pair: Pair) -> None:
        self.regions[region].outputs.append(pair)
        for which, position in enumerate(pair):
            if self._is_changed(which, position):
                self.seams[which].setdefault(position, pair)

    def _claim(self, seeds: list[Pair], depth: int) -> int:
        """Make a region of the nodes that lead to `seeds` and belong to no region yet."""
        number = len(self.regions)
        self.regions.append(Region())
        self.first_read.append(depth)
        cones = []
        for which in (0, 1):
            starts = [seed[which] for seed in seeds if self._is_changed(which, seed[which])]
            for start in starts:
                if self.owners[which][start] != NONE:
                    self._join(number, self.owners[which][start])
            cones.append(self._walk(which, starts, number))
        for earlier in {self._find(r) for cone in cones for r in cone.earlier_values.values()}:
            self._settle(number, earlier, cones)
        return number

    def _walk(self, which: int, stack: list[int], number: int) -> _Cone:
        side, owners, cone = self.sides[which], self.owners[which], _Cone()
        while stack:
            position = stack.pop()
            if not self._is_free(which, position):
                continue
            owners[position] = number
            cone.nodes.append(position)
            writers = side.follows.get(position, ())
            stack += (*side.entries[position].operands, *writers)
            stack += (user for user, _ in side.uses[position] if side.entries[user].op == _GETITEM)
            for slot, operand in enumerate(side.entries[position].operands):
                writer = writers[slot] if writers else NONE
                if self._is_changed(which, operand):
                    if owners[operand] not in (NONE, number):
                        cone.earlier_values[operand] = owners[operand]
                    continue
                cone.depth = max(cone.depth, side.depths[operand])
                if writer != NONE and not self._is_changed(which, writer):
                    cone.depth = max(cone.depth, side.depths[writer])
                elif writer != NONE and owners[writer] not in (NONE, number):
                    cone.rewritten[operand] = owners[writer]
        return cone

    def _settle(self, number: int, earlier: int, cones: list[_Cone]) -> None:
        """Handle the values that a new region reads from an earlier one.

        Each becomes a seam or is computed again. If neither works, the two regions are joined.
        """
        find = self._find
        apart = max(cone.depth for cone in cones) >= self.first_read[earlier]
        if find(number) == find(earlier) or not apart:
            self.regions[number].tangled |= apart
            self._join(number, earlier)
            return
        olds, news = (
            [
                position
                for position, owner in (*cone.earlier_values.items(), *cone.rewritten.items())
                if find(owner) == earlier and position not in self.seams[which]
            ]
            for which, cone in enumerate(cones)
        )
        for old in list(olds):
            new = next((new for new in news if self._pair(old, new, number, earlier)), None)
            if new is not None:
                olds.remove(old)
                news.remove(new)
        for which, rest in enumerate((olds, news)):
            if not self._repeat(which, rest, number):
                self.regions[number].tangled = True
                self._join(number, earlier)

    def _pair(self, old: int, new: int, number: int, earlier: int) -> bool:
        """Make a seam of two side outputs, or of casts and views of them, if their types agree."""
        if not (self._is_changed(0, old) or self._is_changed(1, new)):
            return self.matching.agree((old, new))
        olds, news = self._chain(0, old, number), self._chain(1, new, number)
        for i, one in enumerate(olds):
            for j, other in enumerate(news):
                types = self.type_of(0, one), self.type_of(1, other)
                if types[0] == types[1] or None in types:
                    for which, moved in enumerate((olds[1 : i + 1], news[1 : j + 1])):
                        for position in moved:
                            self.owners[which][position] = earlier
                    self._add_output(earlier, (one, other))
                    return True
        return False

    def _chain(self, which: int, start: int, number: int) -> list[int]:
        """A node, and the chain of one-operand nodes that is a region's only use of it."""
        side, chain = self.sides[which], [start]
        while self._is_changed(which, start) and len(chain) < 4:
            users = [u for u, _ in side.uses[chain[-1]] if self.owners[which][u] == number]
            if len(users) != 1 or len(side.entries[users[0]].operands) != 1:
                break
            chain.append(users[0])
        return chain

    def _repeat(self, which: int, stack: list[int], number: int) -> bool:
        """Compute a shared value again in this region, if that is small and has no effects."""
        entries = self.sides[which].entries
        found: set[int] = set()
        while stack:
            position = stack.pop()
            if position in found or position in self.seams[which]:
                continue
            if self._is_changed(which, position):
                entry = entries[position]
                if entry.writes or entry.ordered or len(found) == _MOST_REPEATED_NODES:
                    return False
                found.add(position)
                stack += entry.operands
        self.regions[number].nodes[which].extend(found)
        return True

    def _merged(self) -> list[Region]:
        merged: dict[int, Region] = {}
        for number, part in enumerate(self.regions):
            region = merged.setdefault(self._find(number), part)
            if region is not part:
                region.outputs += part.outputs
                region.readers += part.readers
                region.tangled |= part.tangled
                for nodes, more in zip(region.nodes, part.nodes, strict=True):
                    nodes += more
        for which, owners in enumerate(self.owners):
            for position, owner in enumerate(owners):
                if owner != NONE:
                    merged[self._find(owner)].nodes[which].append(position)
        for region in merged.values():
            region.nodes = sorted(set(region.nodes[0])), sorted(set(region.nodes[1]))
            region.outputs = list(dict.fromkeys(region.outputs))
            region.inputs = list(dict.fromkeys(self._inputs(region)))
        return [region for region in merged.values() if any(region.nodes) or region.outputs]

    def _inputs(self, region: Region) -> Iterable[Pair]:
        for which, side in enumerate(self.sides):
            inside = set(region.nodes[which])
            read = [o for position in region.nodes[which] for o in side.entries[position].operands]
            for position in (*read, *(pair[which] for pair in region.outputs)):
                if position in inside:
                    continue
                if side.partner[position] != NONE:
                    yield self.matching.pair_of(which, position)
                else:
                    yield self.seams[which].get(position, NO_PAIR)


def _last_effects(side: Side) -> dict[int, int]:
    """The last node to write each buffer; under NONE, the last ordered node."""
    last = {buffer: writers[-1] for buffer, writers in side.writers.items()}
    last.update((NONE, position) for position, entry in enumerate(side.entries) if entry.ordered)
    return last

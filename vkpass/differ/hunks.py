"""The difference between two graphs: op counts, and one hunk for each distinct change."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from torch.fx import Graph, GraphModule

from vkpass.differ.cutting import Region, cut, fingerprint
from vkpass.differ.labels import value_label
from vkpass.differ.matcher import Matching
from vkpass.differ.outlines import Entry, Outline, live_outline
from vkpass.ops.observing import traced_value
from vkpass.results import Diff, Hunk, UsageError

AnyGraph = GraphModule | Graph | Outline


def diff(before: AnyGraph, after: AnyGraph) -> Diff:
    """Op counts and the structural difference of two graphs, subgraphs included.

    Names, and the order of independent nodes, make no difference. The result is false when the
    graphs have the same structure.
    """
    old, new = _outline("before", before, after), _outline("after", after, before)
    return Diff(
        before=_counts(old),
        after=_counts(new),
        hunks=list(_hunks(old, new)),
        copies_before=sum(entry.copies for entry in _ops(old)),
        copies_after=sum(entry.copies for entry in _ops(new)),
    )


def _outline(name: str, graph: Any, other: Any) -> Outline:
    if isinstance(graph, Outline):
        return graph
    if not isinstance(graph, GraphModule | Graph):
        raise UsageError(
            f"{name} should be a GraphModule or a Graph, not {type(graph).__name__}; "
            "vkpass.trace(model, args) makes one"
        )
    return live_outline(graph, other.owning_module if isinstance(other, Graph) else other)


def _ops(outline: Outline) -> Iterator[Entry]:
    return (entry for listing in outline.graphs for entry in listing.entries if entry.is_op)


def _counts(outline: Outline) -> dict[str, int]:
    return dict(sorted(Counter(entry.op for entry in _ops(outline)).items()))


def _matchings(old: Outline, new: Outline) -> Iterator[Matching]:
    """The matching of two graphs, then of the subgraphs that it pairs."""
    queue, seen = [(0, 0)], {(0, 0)}
    for one, other in queue:
        matching = Matching(old.graphs[one], new.graphs[other])
        yield matching
        for a, b in matching.pairs():
            inner = matching.before.entries[a].subgraph, matching.after.entries[b].subgraph
            if inner[0] is not None and inner[1] is not None and inner not in seen:
                seen.add((inner[0], inner[1]))
                queue.append((inner[0], inner[1]))


def _hunks(old: Outline, new: Outline) -> Iterator[Hunk]:
    for matching in _matchings(old, new):
        hunks: dict[Hashable, Hunk] = {}
        for region in _regions(matching):
            key = fingerprint(matching, region)
            if key not in hunks:
                olds = [matching.before.listing.view(position) for position in region.nodes[0]]
                news = [matching.after.listing.view(position) for position in region.nodes[1]]
                hunks[key] = Hunk(olds, news, repeats=0)
            hunks[key].repeats += 1
            hunks[key].places.append(place(matching, region))
        yield from hunks.values()


def _regions(matching: Matching) -> list[Region]:
    sides = matching.sides
    if not any(side.unmatched() for side in sides):
        return []

    def type_of(which: int, position: int) -> str | None:
        entry = sides[which].entries[position]
        return (value_label(traced_value(entry.node)) if entry.node else entry.value) or None

    regions = cut(matching, type_of)
    for region in regions:
        _drop_common_allocations(matching, region)
        # Show the readers too, or a pure removal or insertion would have no context.
        if not all(region.nodes):
            for which, nodes in enumerate(region.nodes):
                nodes[:] = sorted({*nodes, *(reader[which] for reader, _ in region.readers)})
    return regions


def _drop_common_allocations(matching: Matching, region: Region) -> None:
    """Leave out an allocation that both sides make. It is unmatched only because its users are."""
    sides = list(zip(matching.sides, region.nodes, strict=True))
    found = [[p for p in nodes if side.entries[p].allocates] for side, nodes in sides]
    if all(len(nodes) > len(own) == 1 for own, nodes in zip(found, region.nodes, strict=True)):
        (old,), (new,) = found
        same_call = matching.before.keys[old] == matching.after.keys[new]
        if same_call and all(map(matching.agree, matching.operands(old, new))):
            region.nodes[0].remove(old)
            region.nodes[1].remove(new)


def place(matching: Matching, region: Region) -> str:
    """Where a region is: the module of its first computation, or failing that a node's name."""
    sides = zip(matching.sides, region.nodes, strict=True)
    entries = [side.entries[position] for side, nodes in sides for position in nodes]
    entries += [matching.before.entries[reader[0]] for reader, _ in region.readers[:1]]
    entries.sort(key=lambda entry: not entry.computes)
    path = next(filter(None, (entry.place for entry in entries)), entries[0].name)
    graph = matching.before.listing.name
    return f"{graph}: {path}" if graph else path

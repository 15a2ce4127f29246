"""Pair the calls of the ranks as a backend does, and say why they would not pair."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from vkpass.compat.core import no_dispatch_modes
from vkpass.ops.origin import nearest_source_line
from vkpass.ranks.builder import Builder
from vkpass.ranks.calls import Pattern, Request
from vkpass.ranks.meanings import Disagreement, deliver
from vkpass.ranks.simulation import Rank
from vkpass.results import Finding, Kind
from vkpass.values.example import describe, meta_twin

_CALLS_SHOWN = 16
_POINT_TO_POINT = (Pattern.SEND, Pattern.RECEIVE)


class Stuck(Exception):
    """The ranks cannot all finish."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


@dataclass(eq=False)
class Flight:
    """A request, from the call that starts it to the wait that ends it."""

    rank: Rank
    node: Node
    request: Request
    fused: str | None
    """The op that it is a part of, if that can meet only the same op."""
    results: list[Node] | None = None
    """None until every partner has made its call."""
    waits_when_used: bool = False
    """True for an in-place op of c10d, whose wait is not in the graph."""
    text: str = ""

    def finding(self, kind: Kind, message: str) -> Finding:
        return Finding(kind, message, node=self.node.name, source=nearest_source_line(self.node))


def ranks_named(numbers: Iterable[int]) -> str:
    """Such as "rank 1", "ranks 0, 2" or "ranks 0 to 7"."""
    first, *rest = ordered = sorted(numbers)
    if not rest:
        return f"rank {first}"
    is_range = len(rest) > 1 and rest[-1] - first == len(rest)
    return f"ranks {first} to {rest[-1]}" if is_range else f"ranks {', '.join(map(str, ordered))}"


@dataclass
class Exchanges:
    add: Builder
    world_size: int
    _queues: dict[Any, list[deque[Flight]]] = field(default_factory=dict)
    _logs: dict[int, list[Flight]] = field(default_factory=lambda: defaultdict(list))

    def start(self, flight: Flight) -> list[Flight]:
        """Returns the flights that have got their results, which are none unless it came last."""
        request, own = flight.request, flight.rank.number
        group = flight.rank.group(request.group)
        flight.text = self._describe(flight, group[0] if group else ())
        self._logs[own].append(flight)
        if group is None or request.peer not in (None, *range(len(group[0]))):
            lacks = "a peer outside its group" if group else f"the unknown group {request.group!r}"
            raise self._stuck(flight, Kind.MISMATCHED_CALLS, f"rank {own} calls {lacks}")
        key, seat, seats = group, group[0].index(own), len(group[0])
        if request.pattern in _POINT_TO_POINT:
            ends = (seat, request.peer) if request.pattern is Pattern.SEND else (request.peer, seat)
            key, seat, seats = (group, ends, request.tag), _POINT_TO_POINT.index(request.pattern), 2  # type: ignore[assignment]
        if key not in self._queues:
            self._queues[key] = [deque() for _ in range(seats)]
        self._queues[key][seat].append(flight)
        return (
            self._meet([q.popleft() for q in self._queues[key]]) if all(self._queues[key]) else []
        )

    def check_finished(self, waiting: Sequence[Flight]) -> None:
        """Call this when no rank can go on. `waiting` holds what the unfinished ones wait for."""
        unmet = [*waiting, *(f for queues in self._queues.values() for q in queues for f in q)]
        if unmet:
            first = unmet[0]
            message = f"rank {first.rank.number} would wait for ever in {first.text}"
            raise self._stuck(first, Kind.DEADLOCK, message)

    def requests(self) -> list[list[Request]]:
        return [[flight.request for flight in self._logs[rank]] for rank in range(self.world_size)]

    def _meet(self, flights: list[Flight]) -> list[Flight]:
        try:
            if len({flight.fused for flight in flights}) > 1:
                raise Disagreement("ops")
            results = deliver(self.add, [flight.request for flight in flights])
        except Disagreement as reason:
            odd = next((f for f in flights if f.text != flights[0].text), flights[-1])
            pair = dict.fromkeys((flights[0], odd))
            calls = ", and ".join(f"rank {f.rank.number} calls {f.text}" for f in pair)
            message = f"the ranks meet with {reason} that do not fit: {calls}"
            raise self._stuck(odd, Kind.MISMATCHED_CALLS, message) from None
        for flight, own in zip(flights, results, strict=True):
            flight.results = own
        return flights

    def _stuck(self, flight: Flight, kind: Kind, message: str) -> Stuck:
        alike: dict[str, list[int]] = defaultdict(list)
        for rank in range(self.world_size):
            calls = [
                f"\n  {number}. {each.text}" + "  <- no partner" * (each.results is None)
                for number, each in enumerate(self._logs[rank], start=1)
            ]
            alike["".join(calls[-_CALLS_SHOWN:]) or " none"].append(rank)
        finding = flight.finding(kind, message)
        finding.detail = "\n".join(f"calls of {ranks_named(r)}:{c}" for c, r in alike.items())
        return Stuck(finding)

    def _describe(self, flight: Flight, members: Sequence[int]) -> str:
        request = flight.request
        tensors = self.add.value(request.sent or request.into or [])
        with no_dispatch_modes():
            parts = [describe(twin) for twin in meta_twin(tensors, {})]
        parts += filter(None, [request.reduction])
        if request.peer is not None:
            role = {Pattern.SEND: "to", Pattern.RECEIVE: "from"}.get(request.pattern, "root")
            parts.append(f"{role} {dict(enumerate(members)).get(request.peer, request.peer)}")
        parts += [f"tag {request.tag}"] * bool(request.tag)
        for role, sizes in zip(("sends", "receives"), request.splits, strict=True):
            parts += [f"{role} {[self.add.known(size) for size in sizes]}"] * bool(sizes)
        among = f" among {ranks_named(members)}" if 0 < len(members) < self.world_size else ""
        inside = f" in {flight.fused}" if flight.fused else ""
        return f"{request.pattern.value}({', '.join(parts)}){among}{inside}"

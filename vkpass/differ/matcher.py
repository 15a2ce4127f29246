"""Pairs the nodes of two graphs, without looking at their names or their order.

Value numbering alone cannot locate a change, since every later value gets a new number. So matches
spread from the inputs and the output. After a change they resume at any op that has one matched
operand, such as a matmul with its weight.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat

from networkx.utils import UnionFind

from vkpass.differ.outlines import Listing

Pair = tuple[int, int]
"""A position in the graph before, and one in the graph after."""

NONE = -1
NO_PAIR = NONE, NONE


class Side:
    """One of the two graphs, indexed for matching."""

    def __init__(self, listing: Listing, keys: dict[tuple[str, str, str], int]) -> None:
        self.listing = listing
        self.entries = entries = listing.entries
        self.keys = [keys.setdefault((e.op, e.arguments, e.identity), len(keys)) for e in entries]
        self.partner = [NONE] * len(entries)
        self.uses: list[list[tuple[int, int]]] = [[] for _ in entries]
        """The (user, operand position) of each use of a node."""
        for user, entry in enumerate(entries):
            for slot, operand in enumerate(entry.operands):
                self.uses[operand].append((user, slot))

    def find(self, op: str) -> list[int]:
        return [position for position, entry in enumerate(self.entries) if entry.op == op]

    def unmatched(self) -> list[int]:
        return [position for position, partner in enumerate(self.partner) if partner == NONE]

    @cached_property
    def buffers(self) -> list[int]:
        """For each node, the first of the nodes that may share its memory."""
        sets: UnionFind[int] = UnionFind()
        for position, entry in enumerate(self.entries):
            if entry.aliases:
                sets.union(position, *entry.aliases)
        first: dict[int, int] = {}
        return [first.setdefault(sets[position], position) for position in range(len(self.entries))]

    @cached_property
    def touches(self) -> dict[int, list[int]]:
        """The nodes that take each buffer as an operand, in order."""
        touches: dict[int, list[int]] = defaultdict(list)
        for position, entry in enumerate(self.entries):
            for operand in entry.operands:
                touches[self.buffers[operand]].append(position)
        return touches

    @cached_property
    def writers(self) -> dict[int, list[int]]:
        """The nodes that write each buffer, in order."""
        writers: dict[int, list[int]] = {}
        for position, entry in enumerate(self.entries):
            for operand in entry.writes:
                writers.setdefault(self.buffers[operand], []).append(position)
        return writers

    def needs(self, position: int) -> list[int]:
        """The nodes that must run before this one: its operands and their last writers."""
        earlier = self.follows.get(position, ())
        return [*self.entries[position].operands, *(e for e in earlier if e != NONE)]

    @cached_property
    def follows(self) -> dict[int, list[int]]:
        """The dependencies that come from the order of nodes, for each node that has any.

        Each list holds the last writer of each operand, and then the previous ordered node.
        """
        if not any(entry.writes or entry.ordered for entry in self.entries):
            return {}
        buffers, follows = self.buffers, {}
        last_write: dict[int, int] = {}
        last_ordered = NONE
        for position, entry in enumerate(self.entries):
            earlier = [last_write.get(buffers[operand], NONE) for operand in entry.operands]
            earlier.append(last_ordered if entry.ordered else NONE)
            if max(earlier) != NONE:
                follows[position] = earlier
            last_write.update((buffers[operand], position) for operand in entry.writes)
            last_ordered = position if entry.ordered else last_ordered
        return follows

    @cached_property
    def depths(self) -> list[int]:
        """The length of the longest chain of nodes that leads to each node."""
        depths: list[int] = []
        for position in range(len(self.entries)):
            depths.append(max([depths[need] + 1 for need in self.needs(position)], default=0))
        return depths

    @cached_property
    def downstream(self) -> list[int]:
        """For each node, a hash of all that is computed from it. It distinguishes equal calls."""
        downstream = [0] * len(self.entries)
        for position in reversed(range(len(downstream))):
            uses = sorted((downstream[user], slot) for user, slot in self.uses[position])
            downstream[position] = hash((self.keys[position], *uses))
        return downstream


class Matching:
    """The pairs of nodes that make the same call in both graphs. Their operands may differ."""

    def __init__(self, before: Listing, after: Listing) -> None:
        keys: dict[tuple[str, str, str], int] = {}
        self.sides = self.before, self.after = Side(before, keys), Side(after, keys)
        _Search(self.before, self.after).run()
        for old, new in self.pairs():
            if any(self._moved(*edge) for edge in self.edges(old, new)):
                self.unmatch(old)

    def pairs(self) -> list[Pair]:
        return [(old, new) for old, new in enumerate(self.before.partner) if new != NONE]

    def pair_of(self, which: int, position: int) -> Pair:
        """A node of one side (0 or 1), with its partner."""
        partner = self.sides[which].partner[position]
        return (partner, position) if which else (position, partner)

    def unmatch(self, old: int) -> None:
        if (new := self.before.partner[old]) != NONE:
            self.before.partner[old] = self.after.partner[new] = NONE

    def operands(self, old: int, new: int) -> list[Pair]:
        ends = self.before.entries[old].operands, self.after.entries[new].operands
        return list(zip(*ends, strict=True))

    def edges(self, old: int, new: int) -> Iterator[tuple[Pair, Pair]]:
        """Each pair of operands with its last writers, and finally the previous ordered nodes."""
        operands = self.operands(old, new)
        earlier, later = self.before.follows.get(old), self.after.follows.get(new)
        # A view may move across a write, so the writer matters only if the operand changed.
        unmoved = not self.before.entries[old].reads and all(map(self.agree, operands))
        if unmoved or not (earlier or later):
            return zip(operands, repeat(NO_PAIR))
        nothing = [NONE] * (len(operands) + 1)
        order = zip(earlier or nothing, later or nothing, strict=True)
        return zip([*operands, NO_PAIR], order, strict=True)

    def agree(self, pair: Pair) -> bool:
        old, new = pair
        return pair == NO_PAIR or (NONE not in pair and self.before.partner[old] == new)

    def _moved(self, operand: Pair, writer: Pair) -> bool:
        return self._crossed(*writer) if self.agree(operand) else self._crossed(*operand)

    def _crossed(self, old: int, new: int) -> bool:
        """True if an edge has moved from one surviving node to another, or to none."""
        if old == NONE:
            return new != NONE and self.after.partner[new] != NONE
        if self.before.partner[old] in (new, NONE):
            return False
        return new == NONE or self.after.partner[new] != NONE


class _Search:
    """Spreads matches, using the strongest evidence first. Each edge is visited once."""

    def __init__(self, before: Side, after: Side) -> None:
        self.sides = self.before, self.after = before, after
        self.waiting = [[len(entry.operands) for entry in side.entries] for side in self.sides]
        self.ready: dict[tuple[int, ...], tuple[list[int], list[int]]] = {}
        """Nodes whose operands are all matched, by their call and those operands."""
        self.exact: deque[tuple[int, ...]] = deque()
        self.forward: deque[Pair] = deque()
        self.backward: deque[Pair] = deque()
        self.duplicates: deque[tuple[int, ...]] = deque()
        self.bridges: deque[Pair] = deque()

    def run(self) -> None:
        for old, new in self._inputs():
            self._match(old, new)
        for old, new in zip(self.before.find("output"), self.after.find("output"), strict=False):
            if self.before.keys[old] == self.after.keys[new]:
                self._match(old, new)
        for which, side in enumerate(self.sides):
            for position, entry in enumerate(side.entries):
                if not entry.operands and entry.op not in ("placeholder", "output"):
                    self._enqueue(which, position)
        self._spread()
        while self.duplicates or self.bridges:
            if self.duplicates:
                self._pair_duplicates(self.duplicates.popleft())
            else:
                self._bridge(*self.bridges.popleft())

    def _inputs(self) -> list[Pair]:
        """Inputs pair by position, unless some were added or removed and names can tell which."""
        olds, news = self.before.find("placeholder"), self.after.find("placeholder")
        named = {self.after.entries[new].name: new for new in news}
        names = [(old, self.before.entries[old].name) for old in olds]
        shared = [(old, named[name]) for old, name in names if name in named]
        pairs = shared if shared and len(olds) != len(news) else zip(olds, news, strict=False)
        return [(old, new) for old, new in pairs if self.before.keys[old] == self.after.keys[new]]

    def _match(self, old: int, new: int) -> None:
        self.before.partner[old], self.after.partner[new] = new, old
        self.forward.append((old, new))
        self.backward.append((old, new))
        self.bridges.append((old, new))
        for which, position in enumerate((old, new)):
            side, waiting = self.sides[which], self.waiting[which]
            for user, _ in side.uses[position]:
                waiting[user] -= 1
                if not waiting[user] and side.partner[user] == NONE:
                    self._enqueue(which, user)

    def _enqueue(self, which: int, position: int) -> None:
        side = self.sides[which]
        operands = side.entries[position].operands
        call = (side.keys[position], *([side.partner[o] for o in operands] if which else operands))
        self.ready.setdefault(call, ([], []))[which].append(position)
        if self.ready[call][1 - which]:
            self.exact.append(call)

    def _spread(self) -> None:
        while True:
            if self.exact:
                self._pair_exact(self.exact.popleft())
            elif self.forward:
                self._pair_users(*self.forward.popleft())
            elif self.backward:
                old, new = self.backward.popleft()
                ends = self.before.entries[old].operands, self.after.entries[new].operands
                for pair in zip(*ends, strict=True):
                    self._offer(*pair)
            else:
                return

    def _pair_exact(self, call: tuple[int, ...]) -> None:
        olds, news = self.ready[call]
        if len(olds) == len(news) == 1:
            self._offer(olds[0], news[0])
        elif olds and news:
            self.duplicates.append(call)

    def _pair_users(self, old: int, new: int) -> None:
        """Match the users that are the only ones to make their call on this operand."""
        olds = _sole_users(self.before, old)
        if olds:
            for call, user in _sole_users(self.after, new).items():
                if user != NONE and olds.get(call, NONE) != NONE:
                    self._offer(olds[call], user)

    def _bridge(self, old: int, new: int) -> None:
        """Skip a node that was replaced by another, and match their users."""
        olds, news = _unmatched_users(self.before, old), _unmatched_users(self.after, new)
        if len(olds) == len(news) == 1:
            self._pair_users(olds.pop(), news.pop())
            self._spread()

    def _pair_duplicates(self, call: tuple[int, ...]) -> None:
        """Match identical calls: first by what is computed from them, and then in order."""
        olds, news = self.ready[call]
        self.ready[call] = ([], [])
        olds = [old for old in sorted(olds) if self.before.partner[old] == NONE]
        news = [new for new in sorted(news) if self.after.partner[new] == NONE]
        if not (olds and news):
            return
        alike: dict[int, deque[int]] = defaultdict(deque)
        for new in news:
            alike[self.after.downstream[new]].append(new)
        for old in olds:
            candidates = alike[self.before.downstream[old]]
            while candidates and self.before.partner[old] == NONE:
                self._offer(old, candidates.popleft())
            self._spread()
        # The order of two allocations or two constants is no evidence that they correspond.
        if len(call) > 1 and not self.before.entries[olds[0]].allocates:
            olds = [old for old in olds if self.before.partner[old] == NONE]
            news = [new for new in news if self.after.partner[new] == NONE]
            for pair in zip(olds, news, strict=False):
                self._offer(*pair)
                self._spread()

    def _offer(self, old: int, new: int) -> None:
        before, after = self.sides
        if before.partner[old] != NONE or after.partner[new] != NONE:
            return
        if before.keys[old] != after.keys[new] or before.entries[old].op == "placeholder":
            return
        operands = zip(before.entries[old].operands, after.entries[new].operands, strict=True)
        if all(before.partner[a] in (b, NONE) or after.partner[b] == NONE for a, b in operands):
            self._match(old, new)


def _unmatched_users(side: Side, position: int) -> set[int]:
    return {user for user, _ in side.uses[position] if side.partner[user] == NONE}


def _sole_users(side: Side, position: int) -> dict[tuple[int, int], int]:
    """The unmatched user that makes each call on a node, or NONE where several do."""
    users: dict[tuple[int, int], int] = {}
    for user, slot in side.uses[position]:
        if side.partner[user] == NONE:
            call = side.keys[user], slot
            users[call] = NONE if call in users else user
    return users

"""Terms, which are symbolic sequences of bytes. Equal terms are one object and hold equal bytes.

A term has no shape and no dtype. Those belong to the op that reads it, so a copy or a reshape
leaves the term as it is. `get` models every view, and `put` every write.
"""

from collections.abc import Hashable
from enum import Enum, auto
from operator import attrgetter
from typing import Any

from vkpass.prover.maps import IndexMap, Maps
from vkpass.prover.sizes import Size

RECENT_WRITES = 24
"""How many of a buffer's latest writes the rules look at. It keeps the cost per write constant."""

_SORTED = 8  # How many earlier writes a new one may be sorted past. Each is rebuilt.
_DEEPEST = 24  # The depth of nested rewrites. Stopping there can only lose proofs.


class TermKind(Enum):
    UNDEFINED = auto()
    APPLY = auto()
    GET = auto()
    PUT = auto()


UNDEFINED, APPLY, GET, PUT = TermKind

_partly_undefined = attrgetter("partly_undefined")


class Term:
    __slots__ = ("children", "head", "kind", "length", "partly_undefined")

    def __init__(
        self, kind: TermKind, head: Any, children: tuple["Term", ...], length: Size
    ) -> None:
        self.kind = kind
        self.head = head
        """The function of an APPLY, or the map of a GET or a PUT."""
        self.children = children
        self.length = length
        self.partly_undefined: bool = kind is UNDEFINED or any(map(_partly_undefined, children))


class Terms:
    """The terms of one proof. Each rule of `get` and `put` is an equation between sequences."""

    def __init__(self, maps: Maps) -> None:
        self.maps = maps
        self._interned: dict[Hashable, Term] = {}
        self._reads: dict[tuple[Term, IndexMap], Term] = {}
        self._depth = 0
        self.nothing = self.apply("nothing")

    def _make(self, kind: TermKind, head: Any, children: tuple[Term, ...], length: Size) -> Term:
        key = (head, children, length, kind is GET, kind is PUT)
        term = self._interned.get(key)
        if term is None:
            term = self._interned[key] = Term(kind, head, children, length)
        return term

    def apply(self, head: Hashable, children: tuple[Term, ...] = (), length: Size = 0) -> Term:
        """An uninterpreted function of other terms."""
        return self._make(APPLY, head, children, length)

    def undefined(self, length: Size) -> Term:
        return self._make(UNDEFINED, None, (), length) if length != 0 else self.nothing

    def get(self, source: Term, where: IndexMap) -> Term:
        """The bytes of `source` at `where`."""
        if where.count == 0:
            return self.nothing
        if where.prefix and where.count == source.length:
            return source
        if source.kind is APPLY or self._depth > _DEEPEST:
            return self._make(GET, where, (source,), where.count)
        found = self._reads.get((source, where))
        if found is None:
            self._depth += 1
            found = self._reads[source, where] = self._read(source, where)
            self._depth -= 1
        return found

    def _read(self, source: Term, where: IndexMap) -> Term:
        maps, rest = self.maps, source
        inside: list[tuple[IndexMap, Term]] = []
        for _ in range(RECENT_WRITES):
            if rest.kind is not PUT:
                found = self._read_unwritten(rest, where)
                break
            base, value = rest.children
            if maps.disjoint(rest.head, where):
                rest = base
            elif within := maps.locate(where, rest.head):
                found = self.get(value, within)
                break
            elif (around := maps.locate(rest.head, where)) and maps.ascending(around):
                inside.append((around, value))
                rest = base
            else:
                found = self._make(GET, where, (rest,), where.count)
                break
        else:
            return self._make(GET, where, (source,), where.count)
        for around, value in reversed(inside):
            found = self.put(found, around, value)
        return found

    def _read_unwritten(self, source: Term, where: IndexMap) -> Term:
        if source.kind is UNDEFINED:
            return self.undefined(where.count)
        if source.kind is GET and (composed := self.maps.compose(source.head, where)):
            return self.get(source.children[0], composed)
        return self._make(GET, where, (source,), where.count)

    def put(self, base: Term, where: IndexMap, value: Term) -> Term:
        """`base` with `value` written at `where`, which must reach no address twice."""
        if where.count == 0:
            return base
        ascending = self.maps.ascending(where)
        assert ascending is not None
        where, value = ascending.addresses, self.get(value, ascending.gather)
        if where.prefix and where.count == base.length:
            return value
        if self._depth > _DEEPEST:
            return self._make(PUT, where, (base, value), base.length)
        if value is self.get(base, where):
            return base
        self._depth += 1
        core, nested = self._unnest(where, value)
        written = self._insert(base, where, core)
        for place, part in nested:
            written = self.put(written, place, part)
        self._depth -= 1
        return written

    def _unnest(self, where: IndexMap, value: Term) -> tuple[Term, list[tuple[IndexMap, Term]]]:
        """Writing an edited sequence is writing the original, and then making each edit."""
        core = value
        nested: list[tuple[IndexMap, Term]] = []
        while core.kind is PUT:
            place = self.maps.compose(where, core.head)
            if place is None or not self.maps.ascending(place) or len(nested) == RECENT_WRITES:
                return value, []
            nested.append((place, core.children[1]))
            core = core.children[0]
        return core, nested[::-1]

    def _insert(self, base: Term, where: IndexMap, value: Term) -> Term:
        """Add one write. It erases the writes that it covers, and disjoint writes are sorted."""
        maps, hint = self.maps, self.maps.sizes.hint
        kept: list[Term] = []  # the latest write first
        rest, erased, commutes, passed = base, False, True, 0
        while rest.kind is PUT and len(kept) < RECENT_WRITES:
            if maps.disjoint(rest.head, where):
                kept.append(rest)
                if (
                    commutes
                    and len(kept) <= _SORTED
                    and hint(rest.head.offset) > hint(where.offset)
                ):
                    passed = len(kept)
            elif maps.locate(rest.head, where):
                erased = True
            else:
                kept.append(rest)
                commutes = False
            rest = rest.children[0]
        if erased:
            return self.put(self._replay(rest, kept), where, value)
        if value is self.get(base, where):
            return base
        below = kept[passed - 1].children[0] if passed else base
        return self._replay(self._make(PUT, where, (below, value), base.length), kept[:passed])

    def _replay(self, base: Term, writes: list[Term]) -> Term:
        for write in reversed(writes):
            base = self._make(PUT, write.head, (base, write.children[1]), base.length)
        return base


class Refinement:
    """Decides whether terms are equal, but for bytes that were undefined before the pass."""

    def __init__(self) -> None:
        self.images: dict[Term, Term] = {}
        """The one term that each old term became. Both sides of `t - t` must become the same."""

    def mismatch(self, before: Term, after: Term) -> list[tuple[Term, Term]]:
        """Empty if `after` refines `before`, or else the path of pairs down to a difference."""
        Trail = tuple[Term, Term, Any]
        pending: list[Trail] = [(before, after, None)]
        while pending:
            trail = old, new, _ = pending.pop()
            if old.kind is UNDEFINED or (old is new and not old.partly_undefined):
                continue
            if self.images.get(old) is new:
                continue
            alike = (old.kind, old.head, old.length) == (new.kind, new.head, new.length)
            if not alike or len(old.children) != len(new.children) or old in self.images:
                pairs = []
                while trail is not None:
                    pairs.append(trail[:2])
                    trail = trail[2]
                return pairs[::-1]
            self.images[old] = new
            pending += [(a, b, trail) for a, b in zip(old.children, new.children, strict=True)]
        return []

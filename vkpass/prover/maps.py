"""Index maps: which bytes of a sequence a strided view reaches, and in what order.

Maps count bytes, so that a view with another dtype needs no rule of its own. If a question about
symbolic sizes cannot be settled, the answer is the safe one: None or False.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from vkpass.prover.sizes import Size, Sizes, divide, tidy

Dims = Sequence[tuple[Size, Size]]
"""Pairs of size and stride, outermost first."""


class IndexMap:
    """Position i, written in the mixed radix of the sizes, maps to offset + digits . strides.

    Maps are interned by `Maps.make`, so equal maps are the same object.
    """

    __slots__ = ("count", "dims", "end", "offset", "prefix")

    def __init__(self, offset: Size, dims: Dims) -> None:
        self.offset = offset
        self.dims = dims
        count = 1
        for size, _ in dims:
            count *= size
        self.count = tidy(count)
        self.end = tidy(offset + _extent(dims)) if self.count != 0 else 0
        self.prefix = offset == 0 and len(dims) < 2 and all(stride == 1 for _, stride in dims)
        """True for the map of the first `count` bytes, in order."""

    def __repr__(self) -> str:
        return f"IndexMap({self.offset}, {self.dims})"


class Ascending(NamedTuple):
    """A map with no repeated address, split into its addresses and the order of visiting them."""

    addresses: IndexMap
    gather: IndexMap
    """Rearranges a sequence from the order of the original map to that of `addresses`."""
    scatter: IndexMap
    """The inverse of `gather`."""


class Maps:
    """The maps of one proof, with cached operations on them."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._interned: dict[tuple[Size, Dims], IndexMap] = {}
        self.ascending = cache(self._ascending)
        self.compose = cache(self._compose)
        self.locate = cache(self._locate)
        self._interleaved = cache(self._interleave)

    def make(self, offset: Size, dims: Iterable[tuple[Size, Size]]) -> IndexMap:
        merged: list[tuple[Size, Size]] = []
        for size, stride in dims:
            if size == 0:
                offset, merged = 0, [(0, 1)]
                break
            if size == 1:
                continue
            stride = tidy(stride)
            if merged and merged[-1][1] == tidy(size * stride):
                size = tidy(merged.pop()[0] * size)
            merged.append((size, stride))
        key = (tidy(offset), tuple(merged))
        if key not in self._interned:
            self._interned[key] = IndexMap(*key)
        return self._interned[key]

    def _ascending(self, where: IndexMap) -> Ascending | None:
        """None if `where` may reach one address twice."""
        dims, hint = where.dims, self.sizes.hint
        order = sorted(range(len(dims)), key=lambda d: -hint(dims[d][1]))
        ordered = [dims[d] for d in order]
        for d, (_, stride) in enumerate(ordered):
            if not self.sizes.at_most(_extent(ordered[d + 1 :]), stride):
                return None
        places, new_places = _place_values(dims), _place_values(ordered)
        return Ascending(
            self.make(where.offset, ordered),
            self.make(0, [(dims[d][0], places[d]) for d in order]),
            self.make(0, [(size, new_places[order.index(d)]) for d, (size, _) in enumerate(dims)]),
        )

    def _compose(self, outer: IndexMap, inner: IndexMap) -> IndexMap | None:
        """The map i -> outer(inner(i)), if it is a strided one."""
        strides = [stride for _, stride in outer.dims]
        places = _place_values(outer.dims)
        return self._translate(inner.offset, inner.dims, outer, places, strides, outer.offset)

    def _locate(self, part: IndexMap, whole: IndexMap) -> IndexMap | None:
        """The map k with whole(k(i)) = part(i), if `part` lies inside `whole`."""
        at_most = self.sizes.at_most
        if not (at_most(whole.offset, part.offset) and at_most(part.end, whole.end)):
            return None
        ascending = self.ascending(whole)
        if ascending is None:
            return None
        frame = ascending.addresses
        strides = [stride for _, stride in frame.dims]
        start = tidy(part.offset - frame.offset)
        found = self._translate(start, part.dims, frame, strides, _place_values(frame.dims), 0)
        return found if found is None or frame is whole else self.compose(ascending.gather, found)

    def _translate(
        self, start: Size, dims: Dims, frame: IndexMap, old: list[Size], new: list[Size], base: Size
    ) -> IndexMap | None:
        """Express a map as digits with the place values `old`, then give them the values `new`.

        The result is a strided map if no digit can reach its size in `frame`, which would carry.
        """
        first = self._digits(start, old)
        if first is None:
            return None
        highest, translated = first, []
        for size, stride in (part for dim in dims for part in self._split(dim, old)):
            digits = self._digits(stride, old)
            if digits is None:
                return None
            highest = [top + (size - 1) * digit for top, digit in zip(highest, digits, strict=True)]
            translated.append((size, _weigh(digits, new)))
        for top, (size, _) in zip(highest, frame.dims, strict=True):
            if not self.sizes.at_most(top + 1, size):
                return None
        return self.make(base + _weigh(first, new), translated)

    def _digits(self, number: Size, weights: list[Size]) -> list[Size] | None:
        digits = []
        for weight in weights:
            digit, number = divide(number, weight)
            if not self.sizes.at_most(0, digit):
                return None
            digits.append(digit)
        return digits if number == 0 else None

    def _split(self, dim: tuple[Size, Size], weights: list[Size]) -> Dims:
        """Split a dimension wherever it crosses one of `weights`."""
        size, stride = dim
        parts = []
        for weight in reversed(weights) if stride != 0 else ():
            inner, rest = divide(weight, stride)
            if rest != 0 or inner in (0, 1):
                continue
            outer, rest = divide(size, inner)
            if rest == 0 and outer != 1:
                parts.append((inner, stride))
                size, stride = outer, weight
        return [(size, stride), *reversed(parts)]

    def disjoint(self, left: IndexMap, right: IndexMap) -> bool:
        """True if no byte is in both."""
        at_most = self.sizes.at_most
        if at_most(left.end, right.offset) or at_most(right.end, left.offset):
            return True
        return left is not right and self._interleaved(
            left.dims, right.dims, tidy(right.offset - left.offset)
        )

    def _interleave(self, left: Dims, right: Dims, gap: Size) -> bool:
        """True if `left`, and `right` moved by `gap`, differ modulo one of their strides."""
        at_most = self.sizes.at_most
        if at_most(_extent(left), gap) or at_most(_extent(right), -gap):
            return True
        for period in {stride for _, stride in (*left, *right)} - {0, 1}:
            left_rest, right_rest = (
                tuple(dim for dim in dims if divide(dim[1], period)[1] != 0)
                for dims in (left, right)
            )
            for low, high, distance in (
                (left_rest, right_rest, gap),
                (right_rest, left_rest, -gap),
            ):
                shift = divide(distance, period)[1]
                fits = at_most(_extent(low), period) and at_most(shift + _extent(high), period)
                if fits and at_most(0, shift) and self._interleaved(low, high, shift):
                    return True
        return False


def _extent(dims: Dims) -> Size:
    return sum((size - 1) * stride for size, stride in dims) + 1


def _place_values(dims: Dims) -> list[Size]:
    """The strides of a packed array with these sizes."""
    places, place = [], 1
    for size, _ in reversed(dims):
        places.append(place)
        place = tidy(place * size)
    return places[::-1]


def _weigh(digits: list[Size], weights: list[Size]) -> Size:
    return sum(digit * weight for digit, weight in zip(digits, weights, strict=True))

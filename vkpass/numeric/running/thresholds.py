"""Record how one run uses its inputs: what it compares them with, and what they index.

Random values almost never hit a threshold, a sentinel or the end of a table. Later trials use
this record to hit them on purpose.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from vkpass.compat.core import schema_of
from vkpass.numeric.running.decisions import (
    Decision,
    Dependencies,
    StorageTags,
    decides,
    decisions_in,
    listed,
)
from vkpass.numeric.running.device_checks import index_bounds
from vkpass.numeric.running.indices import CASTS, is_integer
from vkpass.ops.effects import bind, is_operator
from vkpass.values.tensors import is_strided, tensors_in

# For integers, what to add to the other operand to get a value on each side of the comparison.
_COMPARISONS = {"eq": (0,), "ne": (0,), "ge": (0, -1), "lt": (0, -1), "gt": (0, 1), "le": (0, 1)}
# An argument that is a threshold or a sentinel, and the arguments that are compared with it.
_THRESHOLDS = {
    "threshold": ("self",),
    "min_val": ("self",),
    "max_val": ("self",),
    "lambd": ("self",),
    "ignore_index": ("target",),
    "padding_idx": ("indices",),
    "boundaries": ("self",),
    "sorted_sequence": ("self",),
    "test_elements": ("elements",),
}
# Some elements of these ops' results are elements of their operands.
_PASSING = frozenset(
    "_to_copy cat clamp clamp_max clamp_min clone constant_pad_nd convert_element_type flip gather "  # noqa: SIM905
    "index index_select masked_fill maximum minimum relu repeat stack to where".split()
)
_PASSED = ("self", "a", "other", "tensors")
_MIRRORING = ("abs", "neg")
_SHIFTING = {"add": 1, "sub": -1}
_LARGEST_FLOAT = 1e4  # beyond it a threshold guards against overflow
_TIE = 1  # the value that two inputs both get if they are compared with each other
_SCALING = ("mul", "div")
_SCALES = ("weight", "running_var")
_SLICING = ("slice", "slice_copy", "slice_scatter")
_SPLITTING = ("split", "split_copy", "unsafe_split")
_TRIANGLES = ("tril", "triu")
_NO_BOUND = 2**31 - 1


Bound = tuple[int, int]
"""How far a slice or a triangle reaches, and the size of the dimension that it cuts."""


class _Origin(NamedTuple):
    """A tensor holds the elements of this input, perhaps shifted or with their sign changed."""

    position: int
    shift: int = 0
    mirrored: bool = False


@dataclass
class InputUses:
    """Inputs are identified by their positions."""

    thresholds: dict[int, dict[float, None]] = field(default_factory=lambda: defaultdict(dict))
    """The values that each input is compared with, in the order of the comparisons."""
    extents: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The sizes of the dimensions that each input indexes."""
    unsigned: set[int] = field(default_factory=set)
    """Indices for an op that does not count negative ones from the end."""
    factors: set[int] = field(default_factory=set)
    """Inputs that scale another tensor, as a gain or a filter does."""
    truncated: set[int] = field(default_factory=set)
    """Inputs that feed a cast from float to an integer type that is wide enough for an index."""
    decisions: list[Decision] = field(default_factory=list)
    bounds: set[Bound] = field(default_factory=set)


class UseTracker:
    """Follows inputs through the ops that keep their values."""

    def __init__(self, inputs: Sequence[Any], found: InputUses) -> None:
        self._found = found
        self._dependencies = Dependencies(inputs)
        self._origins: StorageTags[_Origin] = StorageTags()
        for position, value in enumerate(inputs):
            self._note(value, {_Origin(position)})

    def _note(self, value: Any, origins: Collection[_Origin]) -> None:
        if is_strided(value):
            self._origins.add(value, origins)

    def copied(self, copy: Any, original: Any) -> None:
        self._note(copy, self._origins.of(original))
        self._dependencies.add(copy, self._dependencies.of(original))

    def see(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not self._dependencies:
            return
        for index, lowest, extent in index_bounds(op, args, kwargs):
            for position in (
                o.position for o in self._origins.of(index) if o == _Origin(o.position)
            ):
                self._found.extents[position].add(extent)
                if lowest == 0:
                    self._found.unsigned.add(position)
        if name := _name_if_relevant(op):
            bound = bind(op, args, kwargs)
            self._see_values(name, bound, result)
            self._see_computed(op, name, bound, result)
        self._dependencies.see(op, args, kwargs, result)

    def _see_computed(self, op: Any, name: str, bound: Mapping[str, Any], result: Any) -> None:
        found, sources = self._found, self._dependencies.of
        if decides(op):
            found.decisions += decisions_in(
                name, bound, self._dependencies, lambda tensor: bool(self._origins.of(tensor))
            )
        found.bounds.update(_bounds(name, bound))
        if name in _SCALING and is_strided(result):
            operands = list(tensors_in(bound))
            broadcast = [tensor for tensor in operands if tensor.numel() < result.numel()]
            full = [tensor for tensor in operands if tensor.numel() >= result.numel()]
            found.factors |= sources(broadcast) - sources(full)
        found.factors |= sources([bound.get(n) for n in _SCALES]) - sources(bound.get("input"))
        if name in CASTS and is_integer(result) and result.element_size() > 1:
            found.truncated |= sources([t for t in tensors_in(bound) if t.is_floating_point()])

    def _see_values(self, name: str, bound: Mapping[str, Any], result: Any) -> None:
        if name in _COMPARISONS:
            self._compared(bound["self"], bound["other"], _COMPARISONS[name])
            self._compared(bound["other"], bound["self"], [-n for n in _COMPARISONS[name]])
        for argument in _THRESHOLDS.keys() & bound.keys():
            for limit in listed(bound[argument]):
                if (argument, limit) != ("padding_idx", -1):  # which means none
                    self._compared([bound.get(n) for n in _THRESHOLDS[argument]], limit, (0,))
        self._note(result, self._passed(name, bound, result))

    def _passed(self, name: str, bound: Mapping[str, Any], result: Any) -> Collection[_Origin]:
        if name in _PASSING:
            return self._origins.of([bound.get(argument) for argument in _PASSED])
        if name in _MIRRORING:
            return {
                o._replace(mirrored=True) for o in self._origins.of(bound["self"]) if not o.shift
            }
        # A shifted float would round, and then which side of a threshold it is on is chance.
        if name in _SHIFTING and type(bound["other"]) is int and not result.is_floating_point():
            step = _SHIFTING[name] * bound["other"] * bound.get("alpha", 1)
            return {o._replace(shift=o.shift + step) for o in self._origins.of(bound["self"])}
        return set()

    def _compared(self, tensor: Any, other: Any, steps: Sequence[int]) -> None:
        if not (origins := self._origins.of(tensor)):
            return
        if is_strided(other) and self._origins.of(other):
            other, steps = _TIE, (0,)
        elif len(numbers := listed(other)) == 1:
            other = numbers[0]
        floating = any(t.is_floating_point() for t in tensors_in(tensor))
        largest = _LARGEST_FLOAT if floating else 2**53
        if type(other) not in (int, float) or not abs(other) <= largest:
            return
        for origin in sorted(origins):
            for step in (0,) if floating else steps:
                value = other + step - origin.shift
                signed = (value, -value) if origin.mirrored else (value,)
                self._found.thresholds[origin.position].update(dict.fromkeys(signed))


@cache
def _name_if_relevant(op: Any) -> str | None:
    if not is_operator(op) or op.namespace not in ("aten", "prims"):
        return None
    name = op.overloadpacket.__name__.rstrip("_")
    arguments = {argument.name for argument in schema_of(op).arguments}
    if name in _COMPARISONS or name in _SHIFTING:
        return name if arguments >= {"self", "other"} else None
    if name in _MIRRORING:
        return name if "self" in arguments else None
    known = (*_PASSING, *_SCALING, *CASTS, *_SLICING, *_SPLITTING, *_TRIANGLES)
    return name if name in known or decides(op) or arguments & {*_THRESHOLDS, *_SCALES} else None


def _bounds(name: str, bound: Mapping[str, Any]) -> Iterator[Bound]:
    if name in (*_SLICING, *_SPLITTING) and "dim" in bound:
        # A step or a split size that spans the whole dimension has no effect until the size grows.
        length, extent = (
            bound.get("step", bound.get("split_size")),
            bound["self"].size(bound["dim"]),
        )
        if type(length) is int and max(extent, 2) <= length < _NO_BOUND:
            yield length, extent
    if name in _SLICING and "dim" in bound:
        reaches, dim = (bound["start"], bound["end"]), bound["dim"]
    elif name in _TRIANGLES:
        reaches, dim = (bound["diagonal"], None), -1 if bound["diagonal"] > 0 else -2
    else:
        return
    for reach in reaches:
        if reach is not None and 1 < abs(reach) < _NO_BOUND:
            yield abs(reach), bound["self"].shape[dim]

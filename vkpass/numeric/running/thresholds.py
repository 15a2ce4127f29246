"""The input values at which a program decides something: thresholds, sentinels, table ends.

Random draws almost never hit them, so one run is watched for what each input is compared with.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from vkpass.compat.core import schema_of
from vkpass.numeric.running.decisions import Decision, Dependencies, decides, decisions_in, listed
from vkpass.numeric.running.indices import CASTS, is_integer
from vkpass.ops.effects import bind, is_operator
from vkpass.values.tensors import is_strided, tensors_in

# For integers, the steps from the other operand to the values on both sides of the decision.
_COMPARISONS = {"eq": (0,), "ne": (0,), "ge": (0, -1), "lt": (0, -1), "gt": (0, 1), "le": (0, 1)}
# An argument that is a threshold or a sentinel, and the arguments that it is held against.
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
_ALONG_A_DIM = ("gather", "index_add", "index_copy", "index_select", "scatter", "scatter_add")
_ALONG_A_DIM_WRAPPING = ("index_fill",)
_WRAPPING = ("index", "index_put", *_ALONG_A_DIM_WRAPPING)
_LARGEST_FLOAT = 1e4  # beyond it a threshold guards against overflow
_TIE = 1
_SCALING = ("mul", "div")
_SCALES = ("weight", "running_var")
_SLICING = ("slice", "slice_copy", "slice_scatter")
_SPLITTING = ("split", "split_copy", "unsafe_split")
_TRIANGLES = ("tril", "triu")
_NO_BOUND = 2**31 - 1


Bound = tuple[int, int]
"""How far a slice or a triangle reaches, and the size of the dimension that it cuts."""


class _Origin(NamedTuple):
    position: int
    shift: int = 0
    mirrored: bool = False


@dataclass
class Landmarks:
    """By the position of the input."""

    values: dict[int, dict[float, None]] = field(default_factory=lambda: defaultdict(dict))
    """In the order in which they were met."""
    extents: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The sizes of the dimensions that it indexes."""
    unsigned: set[int] = field(default_factory=set)
    """Indices for an op that does not count negative ones from the end."""
    factors: set[int] = field(default_factory=set)
    """Inputs that scale another tensor, as a gain or a filter does."""
    truncated: set[int] = field(default_factory=set)
    """Inputs behind a float that is cast to an integer wide enough to be an index."""
    decisions: list[Decision] = field(default_factory=list)
    bounds: set[Bound] = field(default_factory=set)
    reference_decisions: Sequence[Decision] = ()
    candidate_decisions: Sequence[Decision] = ()
    reference_bounds: Collection[Bound] = ()
    candidate_bounds: Collection[Bound] = ()
    unreached: list[str] = field(default_factory=list)
    """A sentence for each boundary that the candidate moved, and that no trial could reach."""

    def learn(self, reference: "Landmarks", candidate: "Landmarks", cautious: set[int]) -> None:
        """Only the reference can say that a value is valid for the `cautious` inputs."""
        self.extents, self.unsigned = reference.extents, reference.unsigned
        self.factors = reference.factors | candidate.factors
        self.truncated = reference.truncated | candidate.truncated
        self.reference_decisions, self.reference_bounds = reference.decisions, reference.bounds
        self.candidate_decisions, self.candidate_bounds = candidate.decisions, candidate.bounds
        for position in sorted({*reference.values, *candidate.values}):
            ours = reference.values.get(position, {})
            theirs = {} if position in cautious else candidate.values.get(position, {})
            # What only one side tests for is the likeliest to show a difference.
            ranked = sorted({**ours, **theirs}, key=lambda value: value in ours and value in theirs)
            self.values[position] = dict.fromkeys(ranked)


class LandmarkTracker:
    """Follows inputs through the ops that keep their values."""

    def __init__(self, inputs: Sequence[Any], found: Landmarks) -> None:
        self._found = found
        self._dependencies = Dependencies(inputs)
        self._origins: WeakKeyDictionary[Any, set[_Origin]] = WeakKeyDictionary()
        for position, value in enumerate(inputs):
            self._note(value, {_Origin(position)})

    def _behind(self, value: Any) -> set[_Origin]:
        tensors = filter(is_strided, tensors_in(value))
        return {o for tensor in tensors for o in self._origins.get(tensor.untyped_storage(), ())}

    def _note(self, value: Any, origins: set[_Origin]) -> None:
        if origins and is_strided(value):
            self._origins.setdefault(value.untyped_storage(), set()).update(origins)

    def copied(self, copy: Any, original: Any) -> None:
        self._note(copy, self._behind(original))
        self._dependencies.note(copy, self._dependencies.behind(original))

    def see(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not self._dependencies:
            return
        if name := _name_if_relevant(op):
            bound = bind(op, args, kwargs)
            self._see_values(name, bound, result)
            self._see_computed(op, name, bound, result)
        self._dependencies.see(op, args, kwargs, result)

    def _see_computed(self, op: Any, name: str, bound: Mapping[str, Any], result: Any) -> None:
        found, behind = self._found, self._dependencies.behind
        if decides(op):
            found.decisions += decisions_in(
                name, bound, self._dependencies, lambda tensor: bool(self._behind(tensor))
            )
        found.bounds.update(_bounds(name, bound))
        if name in _SCALING and is_strided(result):
            operands = list(tensors_in(bound))
            spread = [tensor for tensor in operands if tensor.numel() < result.numel()]
            full = [tensor for tensor in operands if tensor.numel() >= result.numel()]
            found.factors |= behind(spread) - behind(full)
        found.factors |= behind([bound.get(n) for n in _SCALES]) - behind(bound.get("input"))
        if name in CASTS and is_integer(result) and result.element_size() > 1:
            found.truncated |= behind([t for t in tensors_in(bound) if t.is_floating_point()])

    def _see_values(self, name: str, bound: Mapping[str, Any], result: Any) -> None:
        if name in _COMPARISONS:
            self._compared(bound["self"], bound["other"], _COMPARISONS[name])
            self._compared(bound["other"], bound["self"], [-n for n in _COMPARISONS[name]])
        for argument in _THRESHOLDS.keys() & bound.keys():
            for limit in listed(bound[argument]):
                if (argument, limit) != ("padding_idx", -1):  # which means none
                    self._compared([bound.get(n) for n in _THRESHOLDS[argument]], limit, (0,))
        for index, extent in _indexed(name, bound):
            for position in (o.position for o in self._behind(index) if o == _Origin(o.position)):
                self._found.extents[position].add(extent)
                if name not in _WRAPPING:
                    self._found.unsigned.add(position)
        self._note(result, self._passed(name, bound, result))

    def _passed(self, name: str, bound: Mapping[str, Any], result: Any) -> set[_Origin]:
        if name in _PASSING:
            return self._behind([bound.get(argument) for argument in _PASSED])
        if name in _MIRRORING:
            return {o._replace(mirrored=True) for o in self._behind(bound["self"]) if not o.shift}
        # A shifted float would round, and then which side of a threshold it is on is chance.
        if name in _SHIFTING and type(bound["other"]) is int and not result.is_floating_point():
            step = _SHIFTING[name] * bound["other"] * bound.get("alpha", 1)
            return {o._replace(shift=o.shift + step) for o in self._behind(bound["self"])}
        return set()

    def _compared(self, tensor: Any, other: Any, steps: Sequence[int]) -> None:
        if not (origins := self._behind(tensor)):
            return
        if is_strided(other) and self._behind(other):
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
                self._found.values[origin.position].update(dict.fromkeys(signed))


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
    known = (*_PASSING, *_ALONG_A_DIM, *_WRAPPING, *_SCALING, *CASTS, *_SLICING, *_TRIANGLES)
    if name in _SPLITTING:
        return name
    return name if name in known or decides(op) or arguments & {*_THRESHOLDS, *_SCALES} else None


def _bounds(name: str, bound: Mapping[str, Any]) -> Iterator[Bound]:
    if name in (*_SLICING, *_SPLITTING) and "dim" in bound:
        # A step or a piece that spans the whole dimension has no effect until the size grows.
        piece, extent = bound.get("step", bound.get("split_size")), bound["self"].size(bound["dim"])
        if type(piece) is int and max(extent, 2) <= piece < _NO_BOUND:
            yield piece, extent
    if name in _SLICING and "dim" in bound:
        reaches, dim = (bound["start"], bound["end"]), bound["dim"]
    elif name in _TRIANGLES:
        reaches, dim = (bound["diagonal"], None), -1 if bound["diagonal"] > 0 else -2
    else:
        return
    for reach in reaches:
        if reach is not None and 1 < abs(reach) < _NO_BOUND:
            yield abs(reach), bound["self"].shape[dim]


def _indexed(name: str, bound: Mapping[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """Each tensor of indices that a call takes, with the size of the dimension it indexes."""
    table: Any = bound.get("self")
    if name == "embedding":
        yield bound["indices"], len(bound["weight"])
    elif name in (*_ALONG_A_DIM, *_ALONG_A_DIM_WRAPPING):
        yield bound["index"], table.shape[bound["dim"]] if table.dim() else 1
    elif name in _WRAPPING:
        for index, extent in zip(bound["indices"], table.shape, strict=False):
            if index is not None and index.element_size() == 1:
                return  # a mask, which may span several dimensions
            yield index, extent

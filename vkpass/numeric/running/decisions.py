"""The comparisons that one run makes, and the inputs that each of them depends on.

A decision is one comparison of an operand with a limit, as in `x > 0.5` or `clamp(x, max=6)`.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vkpass.compat.core import schema_of
from vkpass.ops.effects import ALLOCATORS, bind, is_operator, written_arguments
from vkpass.values.tensors import is_strided, tensors_in

ABOVE, BELOW, APART = 1, -1, 0
"""Whether an operand at the limit counts as above it, as below it, or, for `==`, as neither."""

_COMPARISONS = {"ge": ABOVE, "lt": ABOVE, "gt": BELOW, "le": BELOW, "eq": APART, "ne": APART}
# An argument that holds limits, the argument that is compared with them, and where a tie goes.
_LIMITS = {
    "threshold": ("self", BELOW),
    "lambd": ("self", BELOW),
    "boundaries": ("self", BELOW),
    "sorted_sequence": ("self", BELOW),
    "test_elements": ("elements", APART),
    **dict.fromkeys(("min", "max", "min_val", "max_val"), ("self", None)),
}
_EXTREMES = ("maximum", "minimum")
_Tag = TypeVar("_Tag")
_SAMPLE = 2048
_LONGEST_LIST = 8
_LARGEST_LIMIT = 2.0**40  # beyond it a limit is a mask value, or guards against overflow


class Cut(NamedTuple):
    """Where a decision divides the values of its operand."""

    limit: float
    tie: int | None
    """ABOVE, BELOW or APART. None if the result is continuous at the limit, as for `clamp`."""

    def matches(self, other: "Cut") -> bool:
        return self == other or (self.limit == other.limit and None in (self.tie, other.tie))

    def outcomes(self, operand: Tensor) -> Tensor:
        if self.tie == APART:
            return operand == self.limit
        return operand > self.limit if self.tie == BELOW else operand >= self.limit


@dataclass(frozen=True)
class Decision:
    cut: Cut
    left: Tensor
    """A sample of the left operand: its first and last elements."""
    right: Tensor | None
    """The same sample of the right operand. None if that is the constant limit."""
    sources: frozenset[int]
    """The positions of the inputs that it depends on."""
    direct: bool
    """True if the elements of an input are compared with no arithmetic in between."""

    @cached_property
    def operand(self) -> Tensor:
        """What is compared with the limit. For two tensors it is their difference."""
        left = self.left.cpu().double()
        return left if self.right is None else left - self.right.cpu().double()

    @cached_property
    def fingerprint(self) -> bytes:
        return self.operand.numpy().tobytes()

    @cached_property
    def magnitude(self) -> Tensor:
        """The size of the numbers that meet at the boundary, or of a typical operand if larger."""
        limits = self.operand.new_tensor(self.cut.limit) if self.right is None else self.right
        typical = self.operand.abs().nanmedian().nan_to_num(0.0, 0.0)
        return limits.cpu().double().abs().maximum(typical).expand_as(self.operand)

    @property
    def is_one_sided(self) -> bool:
        return len(self.cut.outcomes(self.operand).unique()) == 1

    @property
    def is_integer(self) -> bool:
        return not any(side.is_floating_point() for side in tensors_in((self.left, self.right)))


class StorageTags(Generic[_Tag]):
    """Sets of tags on tensors. They belong to the storage, so views share them."""

    def __init__(self) -> None:
        self._tags: WeakKeyDictionary[Any, frozenset[_Tag]] = WeakKeyDictionary()

    def of(self, value: Any) -> frozenset[_Tag]:
        tensors = filter(is_strided, tensors_in(value))
        return frozenset().union(*(self._tags.get(t.untyped_storage(), ()) for t in tensors))

    def add(self, value: Any, tags: Collection[_Tag]) -> None:
        for tensor in filter(is_strided, tensors_in(value)) if tags else ():
            self._tags[tensor.untyped_storage()] = self.of(tensor).union(tags)


class Dependencies(StorageTags[int]):
    """Tags each tensor of a run with the positions of the inputs that it depends on."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        for position, value in enumerate(inputs):
            self.add(value, {position})
        self._all = self.of(list(inputs))

    def __bool__(self) -> bool:
        return bool(self._all)

    def see(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if op in ALLOCATORS:  # a kernel may fill it with anything
            self.add(result, self._all)
        elif is_operator(op):
            written = [bind(op, args, kwargs)[name] for name in written_arguments(op)]
            self.add((result, written), self.of((args, kwargs)))


def decisions_in(
    name: str,
    bound: Mapping[str, Any],
    dependencies: Dependencies,
    is_direct: Callable[[Tensor], bool],
) -> Iterator[Decision]:
    """The decisions in one call of a built-in op. `is_direct` gives `Decision.direct`."""
    for left, right, tie in _compared(name, bound):
        if _is_constant(left, dependencies) and not _is_constant(right, dependencies):
            left, right, tie = right, left, tie and -tie
        if not _is_real(left):
            continue
        sources = dependencies.of((left, right))
        if _is_constant(right, dependencies):
            if cut := _cut(listed(right)[0], tie, left.dtype):
                yield Decision(cut, _sample(left), None, sources, is_direct(left))
        elif _is_real(right) and tie is not None:
            floats = left.is_floating_point() or right.is_floating_point()
            left, right = torch.broadcast_tensors(left, right.to(left.device))
            if left.numel() and (cut := _cut(0, tie, torch.float64 if floats else torch.int64)):
                yield Decision(cut, _sample(left), _sample(right), sources, False)


def _compared(name: str, bound: Mapping[str, Any]) -> Iterator[tuple[Any, Any, int | None]]:
    if name in _COMPARISONS or name in _EXTREMES:
        left, right = bound.get("self", bound.get("a")), bound.get("other", bound.get("b"))
        yield left, right, _COMPARISONS.get(name)
    for argument, (operand, tie) in _LIMITS.items():
        for limit in listed(bound[argument]) if bound.get(argument) is not None else ():
            yield bound.get(operand), limit, ABOVE if bound.get("right") else tie


@cache
def decides(op: Any) -> bool:
    name = op.overloadpacket.__name__.rstrip("_")
    arguments = {argument.name for argument in schema_of(op).arguments}
    return name in _COMPARISONS or name in _EXTREMES or not arguments.isdisjoint(_LIMITS)


def listed(value: Any) -> list[Any]:
    """A number, or the elements of a short tensor."""
    if not isinstance(value, Tensor):
        return [value]
    short = is_strided(value) and not value.is_meta and value.numel() <= _LONGEST_LIST
    return value.flatten().tolist() if short else []


def _is_real(value: Any) -> bool:
    if not is_strided(value) or value.is_meta or value.is_complex() or not value.numel():
        return False
    return value.dtype != torch.bool and (value.element_size() > 1 or not value.is_floating_point())


def _is_constant(value: Any, dependencies: Dependencies) -> bool:
    if isinstance(value, Tensor):
        return _is_real(value) and value.numel() == 1 and not dependencies.of(value)
    return type(value) in (int, float)


def _cut(limit: float, tie: int | None, dtype: torch.dtype) -> Cut | None:
    """A canonical form, so that `n > 4` and `n >= 5` on integers give the same cut."""
    if not abs(limit) <= _LARGEST_LIMIT:
        return None
    if dtype.is_floating_point:
        rounded = float(torch.tensor(limit, dtype=dtype, device="cpu"))
        return Cut(rounded, tie) if math.isfinite(rounded) else None
    if tie in (ABOVE, BELOW):
        return Cut(math.ceil(limit) if tie == ABOVE else math.floor(limit) + 1, ABOVE)
    return Cut(limit, tie)


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    if len(flat) <= 2 * _SAMPLE:
        return flat.clone()
    return torch.cat([flat[:_SAMPLE], flat[-_SAMPLE:]])


def changed(ours: Sequence[Decision], theirs: Sequence[Decision]) -> list[int]:
    """The indices of our decisions that the other side does not make on the same operand."""
    cuts = _cuts_by_operand(theirs)
    return [
        number
        for number, decision in enumerate(ours)
        if not any(map(decision.cut.matches, cuts.get(decision.fingerprint, ())))
    ]


def moved(ours: Sequence[Decision], theirs: Sequence[Decision]) -> dict[int, Cut]:
    """Our decisions for which the other side has another cut, each with the nearest such cut."""
    cuts = _cuts_by_operand([theirs[number] for number in changed(theirs, ours)])
    return {
        number: min(others, key=lambda cut: abs(cut.limit - ours[number].cut.limit))
        for number in changed(ours, theirs)
        if (others := cuts.get(ours[number].fingerprint))
    }


def _cuts_by_operand(decisions: Sequence[Decision]) -> dict[bytes, list[Cut]]:
    cuts: dict[bytes, list[Cut]] = {}
    for decision in decisions:
        cuts.setdefault(decision.fingerprint, []).append(decision.cut)
    return cuts

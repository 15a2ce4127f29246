"""How large the arguments of a function may be before a 32-bit offset in a kernel wraps."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from vkpass.checks.guarded_runs import GuardedFunction
from vkpass.compat.tracing import marked_maxima
from vkpass.numeric.offsets import Growth, Limit, as_given, find_limit
from vkpass.numeric.running.dry import DryProgram, Resized
from vkpass.numeric.running.subjects import CallSubject
from vkpass.ops.declarations import Declarations
from vkpass.results import Step, not_checked
from vkpass.values.tensors import is_strided

_ADVICE = "widen it with .to(tl.int64) before it grows, or declare a smaller size"

Place = tuple[int, int]
"""The position of a tensor, and one of its dimensions."""
Grown = tuple[Sequence[Place], int]
"""Dimensions that have one length, and that length."""


def check_offsets(checked: GuardedFunction, step: Step) -> None:
    """State the safe size in a note. Refute if `mark_dynamic(max=)` declares a larger one."""
    if not (checked.launched and step.verdict.clean and all(map(is_strided, checked.tensors))):
        return
    execute = partial(CallSubject(checked.call).execute, observer=None)
    program = DryProgram(execute, checked.tensors, Declarations())
    program.footprint = checked.footprint
    held: list[Grown] = []  # Two declared sizes may overflow only together.
    for place, largest in sorted(_growing_sizes(checked).items(), key=lambda x: (not x[1], x[0])):
        limits: list[Limit] = []
        for places in _companions(checked, place):
            limits.append(find_limit(program, _growth(checked, places, largest, held)))
            if not limits[-1].obstacle:
                break
        limit = limits[0] if limits[-1].obstacle else limits[-1]
        if limit.wrap and largest:
            step.add(limit.finding(checked.report.seed, _ADVICE))
            return
        if limit.obstacle and largest and limit.safe < largest:
            step.add(not_checked(f"the declared size {largest} was not reached, as {limit}"))
            return
        step.notes.append(str(limit))
        held += [(places, limit.safe)] if largest else []


def _arguments(checked: GuardedFunction) -> dict[int, Tensor]:
    weights = checked.invocation.weights
    return {i: t for i, t in enumerate(checked.tensors) if i not in weights and t.numel()}


def _growing_sizes(checked: GuardedFunction) -> dict[Place, int | None]:
    """Those that are marked. Or else the outermost size of the first and the largest argument."""
    arguments = {i: tensor for i, tensor in _arguments(checked).items() if tensor.dim()}
    marks = {(i, d): most for i, t in arguments.items() for d, most in marked_maxima(t).items()}
    if marks or not arguments:
        return marks
    by_length: dict[int, Place] = {}
    for i in (min(arguments), max(arguments, key=lambda i: arguments[i].numel())):
        dim = next((dim for dim, size in enumerate(arguments[i].shape) if size > 1), 0)
        by_length.setdefault(arguments[i].shape[dim], (i, dim))
    return dict.fromkeys(by_length.values())


def _companions(checked: GuardedFunction, place: Place) -> Iterator[tuple[Place, ...]]:
    """Guesses at the dimensions that have to grow with this one, as they have its length."""
    length = checked.tensors[place[0]].shape[place[1]]
    equal = [
        (i, dim)
        for i, tensor in _arguments(checked).items()
        for dim, size in enumerate(tensor.shape)
        if size == length and (i, dim) != place
    ]
    one_each = {i: (i, dim) for i, dim in reversed(equal) if i != place[0]}
    guesses = (place, *sorted(one_each.values())), (place,), (place, *equal)
    return iter(dict.fromkeys(guesses))


def _growth(
    checked: GuardedFunction, places: Sequence[Place], largest: int | None, held: Sequence[Grown]
) -> Growth:
    def inputs_at(size: int) -> list[Any]:
        inputs = [as_given(tensor) for tensor in checked.tensors]
        sizes = {place: n for group, n in (*others, (places, size)) for place in group}
        for i in {i for i, _ in sizes}:
            inputs[i] = _grown(checked.tensors[i], {d: n for (j, d), n in sizes.items() if j == i})
        return inputs

    def name(place: Place) -> str:
        return f"{checked.names[place[0]]}.shape[{place[1]}]"

    others = [(group, n) for group, n in held if group[0] not in places]
    settled = "".join(f"{name(group[0])} = {n} and " for group, n in others)
    start = checked.tensors[places[0][0]].shape[places[0][1]]
    return Growth(
        settled + name(places[0]), start, inputs_at, lambda size: not largest or size <= largest
    )


def _grown(tensor: Tensor, grown: Mapping[int, int]) -> Resized:
    """With the same order of dimensions, and with gaps in proportion."""
    sizes = [grown.get(dim, old) for dim, old in enumerate(tensor.shape)]
    strides, old_reach, reach = [0] * tensor.dim(), 1, 1
    for dim in sorted(range(tensor.dim()), key=lambda dim: (tensor.stride(dim), -dim)):
        if step := tensor.stride(dim):
            strides[dim] = -(-step * reach // old_reach)
            old_reach, reach = step * tensor.shape[dim], strides[dim] * sizes[dim]
    return Resized(tensor, (sizes, strides, 0))

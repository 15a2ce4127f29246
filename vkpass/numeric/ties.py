"""Runs that give the other answer to each tie that has two right answers.

A result that such a run changes is not promised by the program, so it cannot refute a pass.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vkpass.capture.tensors import is_plain
from vkpass.numeric.metrics import comparable, unequal_bits
from vkpass.numeric.observers import OpObserver
from vkpass.ops.effects import bind

aten, prims = torch.ops.aten, torch.ops.prims

ORDERINGS = frozenset({aten.sort, aten.argsort, aten.topk})
SELECTIONS = ORDERINGS | {
    aten.argmax,
    aten.argmin,
    aten.cummax,
    aten.cummin,
    aten.kthvalue,
    aten.max,
    aten.median,
    aten.min,
    aten.mode,
    aten.nanmedian,
}
"""The ops that return the position of a value, which may occur more than once."""

_SCALINGS = frozenset(
    {
        *(aten.div, aten.div_, prims.div, aten.mul, aten.mul_, prims.mul),
        *(aten.reciprocal, aten.reciprocal_, prims.reciprocal, aten.mean, aten.pow),
        *(aten.rsqrt, aten.rsqrt_, prims.rsqrt, aten.sqrt, aten.sqrt_, prims.sqrt),
    }
)
_TIP = 1e-11


def packet_of(op: Any) -> Any:
    return getattr(op, "overloadpacket", None)


class OtherTieOrder(OpObserver):
    """Replaces each position that an op returns by a later one that holds the same value."""

    def __init__(self, step: int, ops: frozenset[Any] = SELECTIONS) -> None:
        super().__init__()
        self._step, self._ops = step, ops
        self.met_ties = False

    def see(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        if packet_of(op) not in self._ops:
            return
        if isinstance(result, tuple):
            indices = result[1]
        elif packet_of(op) in (aten.argmax, aten.argmin, aten.argsort):
            indices = result
        else:
            return
        arguments, values = bind(op, args, kwargs), args[0]
        if arguments.get("stable") or values.numel() < 2 or not indices.numel():
            return
        dim = arguments.get("dim")
        if dim is None:
            values, dim, chosen = values.flatten(), 0, indices.reshape(1)
        else:
            chosen = indices if indices.dim() == values.dim() else indices.unsqueeze(dim)
        others = _next_equal(values.movedim(dim, -1), self._step).movedim(-1, dim)
        others = others.gather(dim, chosen).reshape(indices.shape)
        self.met_ties |= not torch.equal(others, indices)
        indices.copy_(others)


def _next_equal(values: Tensor, step: int) -> Tensor:
    """For each position of a row, the one that lies `step` further in the ring of equal values."""
    ordered, order = values.detach().sort(stable=True)
    left, right = ordered[..., :-1], ordered[..., 1:]
    breaks = (left != right) & ~(left.isnan() & right.isnan())
    edge = breaks.new_ones(*breaks.shape[:-1], 1)
    place = torch.arange(values.shape[-1], device=values.device)
    first = torch.where(torch.cat([edge, breaks], -1), place, 0).cummax(-1).values
    last = torch.where(torch.cat([breaks, edge], -1), place, len(place))
    last = last.flip(-1).cummin(-1).values.flip(-1)
    following = first + (place - first + step) % (last - first + 1)
    return torch.empty_like(order).scatter_(-1, order, order.gather(-1, following))


class TippedRoundings(OpObserver):
    """In a float64 run, moves very slightly each product or quotient that float32 would round.

    A tie that was reached through such a value is decided by rounding. One that exact values
    reach stays where it is, so that the program's own rule decides it.
    """

    def __init__(self, sign: int) -> None:
        super().__init__()
        self._sign, self._generator = sign, torch.Generator().manual_seed(0)

    def see(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        if packet_of(op) in _SCALINGS and is_plain(result) and result.dtype == torch.float64:
            noise = torch.randn(result.shape, generator=self._generator, device="cpu")
            step = noise.to(result.device) * (result.float() != result) * (self._sign * _TIP)
            result.detach().mul_(step.double().add_(1))


Rerun = Callable[[OpObserver], Tensor | None]
"""Runs a program under an observer, and returns one of its results."""


def left_to_ties(result: Tensor, rerun: Rerun, ops: frozenset[Any] = SELECTIONS) -> Tensor | None:
    """The elements of `result` that another order of ties changes. None if there are none."""
    changed = None
    for step in (1, -1, 2):
        order = OtherTieOrder(step, ops)
        other = rerun(order)
        if not order.met_ties:
            break
        if other is not None:
            differs = unequal_bits(result, other)
            if result.is_floating_point():  # a sum in another order is the same answer
                close = 16 * torch.finfo(result.dtype).eps if result.element_size() > 1 else 0.0
                left, right = comparable(result), comparable(other)
                scale = float(left.nan_to_num(0, 0, 0).abs().median())
                differs &= ~torch.isclose(left, right, rtol=close, atol=close * scale)
            changed = differs if changed is None else changed | differs
    return changed if changed is not None and changed.any() else None

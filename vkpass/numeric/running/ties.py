"""Find the results that depend on how an op breaks ties, by running it with other valid answers.

The program does not promise such a result, so a difference in it cannot refute a pass.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.elements import comparable, unequal_bits
from vkpass.numeric.running.observers import OpObserver
from vkpass.ops.effects import bind, written_arguments
from vkpass.values.tensors import is_strided

aten, prims = torch.ops.aten, torch.ops.prims

ORDERINGS = frozenset({aten.sort, aten.argsort, aten.topk})
_OVER_A_DIMENSION = ORDERINGS | {
    *(aten.argmax, aten.argmin, aten.max, aten.min),
    *(aten.kthvalue, aten.median, aten.nanmedian),
}
SELECTIONS = _OVER_A_DIMENSION | {
    *(aten.cummax, aten.cummin, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d),
    *(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices),
}
"""The ops that return the position of a value, which may occur more than once."""

_CASTS = frozenset({aten._to_copy, prims.convert_element_type})
_FIRST_WINS = frozenset({aten.argmax, aten.argmin, aten.max, aten.min})
"""torch documents that these return the first of equal values, and models rely on it."""
UNSPECIFIED = (SELECTIONS - _FIRST_WINS) | _CASTS | {aten.mode}
"""The ops with several valid answers. A cast of NaN or infinity to an integer is one of them."""
WHEN_SATURATED = UNSPECIFIED | _FIRST_WINS
"""On large values a function such as sigmoid makes ties, even in float64, by rounding alone."""

_SCALINGS = frozenset(
    {
        *(aten.div, aten.div_, prims.div, aten.mul, aten.mul_, prims.mul),
        *(aten.reciprocal, aten.reciprocal_, prims.reciprocal, aten.mean, aten.pow),
        *(aten.rsqrt, aten.rsqrt_, prims.rsqrt, aten.sqrt, aten.sqrt_, prims.sqrt),
    }
)
_TIP = 1e-11

# Each is a sign and a step for `_OtherAnswer`. The signs prefer the first or the last of equal
# values. The steps also move the tied positions that both of those orders leave in place.
_ORDERS = ((1, 0), (-1, 0), (0, 1), (0, 2))


def packet_of(op: Any) -> Any:
    return getattr(op, "overloadpacket", None)


class _OtherAnswer(OpObserver):
    """Breaks ties by `sign` times the position, or else moves `step` places among equal values."""

    def __init__(self, ops: frozenset[Any], sign: int, step: int) -> None:
        super().__init__()
        self._ops, self._sign, self._step = ops, sign, step
        self.met_an_op = self.changed = False

    def see(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        packet = packet_of(op)
        if packet not in self._ops or not is_strided(args[0]) or not args[0].numel():
            return
        if packet in _CASTS:
            if _casts_to_integer(args[0], result):
                undefined = ~comparable(args[0]).isfinite().to(result.device)
                self._replace(result, torch.where(undefined, result.bitwise_not(), result))
            return
        indices, arguments = _indices(packet, result), bind(op, args, kwargs)
        if indices is None or arguments.get("stable") or args[0].numel() < 2:
            return
        self.met_an_op = True
        values = args[0].detach()
        if self._step and (packet in _OVER_A_DIMENSION or packet is aten.mode):
            self._replace(indices, _stepped(values, arguments.get("dim"), indices, self._step))
        elif self._sign and packet in SELECTIONS and not written_arguments(op):
            again = op(_untied(values, self._sign), *args[1:], **kwargs)
            self._replace(indices, again[1] if isinstance(again, tuple) else again)

    def _replace(self, result: Tensor, other: Tensor) -> None:
        self.changed |= not torch.equal(result, other)
        result.copy_(other)


def _casts_to_integer(source: Tensor, result: Tensor) -> bool:
    integer = not (result.is_floating_point() or result.is_complex() or result.dtype == torch.bool)
    return integer and source.is_floating_point()


def _indices(packet: Any, result: Any) -> Tensor | None:
    if isinstance(result, tuple):
        return result[1]
    return result if packet in (aten.argmax, aten.argmin, aten.argsort) else None


def _untied(values: Tensor, sign: int) -> Tensor:
    """Distinct numbers in the same order as the values. NaN stays NaN."""
    values = comparable(values)
    finite = values.double().nan_to_num(0, math.inf, -math.inf)
    ranks = (finite if values.is_floating_point() else values).unique(return_inverse=True)[1]
    places = torch.arange(values.numel(), device=values.device).view(values.shape)
    return (ranks * values.numel() + sign * places).double().masked_fill(values.isnan(), math.nan)


def _stepped(values: Tensor, dim: int | None, indices: Tensor, step: int) -> Tensor:
    if dim is None:
        values, dim, chosen = values.flatten(), 0, indices.reshape(1)
    else:
        chosen = indices if indices.dim() == values.dim() else indices.unsqueeze(dim)
    others = _next_equal(values.movedim(dim, -1), step).movedim(-1, dim)
    return others.gather(dim, chosen).reshape(indices.shape)


def _next_equal(values: Tensor, step: int) -> Tensor:
    """For each position in a row, the `step`-th next one with an equal value, wrapping around."""
    ordered, order = values.sort(stable=True)
    left, right = ordered[..., :-1], ordered[..., 1:]
    breaks = (left != right) & ~(left.isnan() & right.isnan())
    edge = breaks.new_ones(*breaks.shape[:-1], 1)
    place = torch.arange(values.shape[-1], device=values.device)
    first = torch.where(torch.cat([edge, breaks], -1), place, 0).cummax(-1).values
    last = torch.where(torch.cat([breaks, edge], -1), place, len(place))
    last = last.flip(-1).cummin(-1).values.flip(-1)
    following = first + (place - first + step) % (last - first + 1)
    return torch.empty_like(order).scatter_(-1, order, order.gather(-1, following))


def other_answers(
    run: Callable[[OpObserver], Tensor | None], ops: frozenset[Any] = UNSPECIFIED
) -> Iterator[Tensor]:
    """One result under other tie orders. `run` computes it under the observer that it gets."""
    for sign, step in _ORDERS:
        observer = _OtherAnswer(ops, sign, step)
        result = run(observer)
        if observer.changed and result is not None:
            yield result
        if not observer.met_an_op:
            return


def changed_elements(result: Tensor, others: Sequence[Tensor]) -> Tensor | None:
    """Where any of the other answers differs from `result`. None if that is nowhere."""
    masks = [_differs(result, other) for other in others]
    changed = torch.stack(masks).any(0) if masks else None
    return changed if changed is not None and changed.any() else None


def _differs(result: Tensor, other: Tensor) -> Tensor:
    differs = unequal_bits(result, other)
    if not result.is_floating_point() or result.element_size() == 1:
        return differs
    # A sum of the same terms in another order is the same answer.
    close = 4 * torch.finfo(result.dtype).eps
    scale = float(result.nan_to_num(0, 0, 0).abs().median())
    return differs & ~torch.isclose(result, other, rtol=close, atol=close * scale)


class TippedRoundings(OpObserver):
    """In a float64 run, moves very slightly each product or quotient that float32 would round.

    This breaks the ties that depend on rounding. A tie between exact values stays, so that the
    program's own rule decides it.
    """

    def __init__(self, sign: int) -> None:
        super().__init__()
        self._sign, self._generator = sign, torch.Generator().manual_seed(0)

    def see(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        if packet_of(op) in _SCALINGS and is_strided(result) and result.dtype == torch.float64:
            noise = torch.randn(result.shape, generator=self._generator, device="cpu")
            step = noise.to(result.device) * (result.float() != result) * (self._sign * _TIP)
            result.detach().mul_(step.double().add_(1))

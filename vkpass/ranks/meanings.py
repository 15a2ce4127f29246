"""What each pattern of communication computes, in aten ops on the tensors of all ranks.

A meaning takes the requests in the order of the group, and returns the results of each. It does
the shared work once, so that the joined graph grows only as fast as the number of ranks. It writes
no size into the graph, so that sizes which disagree at run time raise.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch.fx import Node

from vkpass.compat.core import no_dispatch_modes
from vkpass.ranks.builder import Builder, shape_of
from vkpass.ranks.calls import Pattern, Request
from vkpass.results import Undecidable
from vkpass.values.example import meta_twin, traced_size
from vkpass.values.layouts import significant_strides

aten = torch.ops.aten

Requests = Sequence[Request]
Results = list[list[Node]]
Meaning = Callable[[Builder, Requests], Results]


class Disagreement(Exception):
    """The ranks have met, but what they ask for does not fit together."""


_IN_ONE_BUFFER = (Pattern.ALL_REDUCE, Pattern.REDUCE, Pattern.BROADCAST)
_OVER_STACK = {"max": aten.amax.default, "min": aten.amin.default}
_PAIRWISE = {
    "product": aten.mul.Tensor,
    "band": aten.bitwise_and.Tensor,
    "bor": aten.bitwise_or.Tensor,
    "bxor": aten.bitwise_xor.Tensor,
}


def _reduced(add: Builder, parts: Sequence[Node], how: str | None) -> Node:
    if how in _PAIRWISE:
        return reduce(lambda left, right: add(_PAIRWISE[how], left, right), parts)
    stacked, dtype = add(aten.stack.default, list(parts)), add.value(parts[0]).dtype
    if how in _OVER_STACK:
        return add(_OVER_STACK[how], stacked, [0])
    if how not in ("sum", "avg"):
        raise Undecidable(f"the reduction {how!r} has no meaning here")
    total = add(aten.sum.dim_IntList, stacked, [0], dtype=dtype)
    if how == "sum":
        return total
    rounding = None if dtype.is_floating_point or dtype.is_complex else "trunc"
    return add(aten.div.Scalar_mode, total, len(parts), rounding_mode=rounding)


def shaped_like(add: Builder, tensor: Node, model: Node) -> Node:
    """A backend sees flat memory, so two tensors fit if their dtypes and lengths are equal."""
    have, want = add.value(tensor), add.value(model)
    if have.dtype != want.dtype or traced_size(have.numel()) != traced_size(want.numel()):
        raise Disagreement("sizes" if have.dtype == want.dtype else "dtypes")
    same = shape_of(have) == shape_of(want)
    return tensor if same else add(aten.reshape_as.default, tensor, model)


def _combined(add: Builder, requests: Requests, combine: Callable[[list[Node]], Node]) -> Results:
    """For each tensor of each rank, the combination of all ranks' tensors, in that rank's shape."""
    if len({len(request.sent) for request in requests}) > 1:
        raise Disagreement("numbers of tensors")
    made: dict[Any, Node] = {}

    def result(position: int, own: Node) -> Node:
        if (key := (position, shape_of(add.value(own)))) not in made:
            made[key] = combine([shaped_like(add, r.sent[position], own) for r in requests])
        return made[key]

    return [[result(*each) for each in enumerate(request.sent)] for request in requests]


def _all_reduce(add: Builder, requests: Requests) -> Results:
    return _combined(add, requests, lambda parts: _reduced(add, parts, requests[0].reduction))


def _reduce(add: Builder, requests: Requests) -> Results:
    results = zip(requests, _all_reduce(add, requests), strict=True)
    return [total if rank == r.peer else r.sent for rank, (r, total) in enumerate(results)]


def _broadcast(add: Builder, requests: Requests) -> Results:
    return _combined(add, requests, lambda parts: parts[requests[0].peer or 0])


def _all_gather(add: Builder, requests: Requests) -> Results:
    def gathered(parts: list[Node]) -> Node:
        return add(aten.cat.default if add.value(parts[0]).dim() else aten.stack.default, parts)

    return _combined(add, requests, gathered)


def _reduce_scatter(add: Builder, requests: Requests) -> Results:
    count = len(requests)

    @cache
    def in_parts(total: Node, is_flat: bool) -> Node:
        total = add(aten.reshape.default, total, [-1]) if is_flat else total
        if not add.value(total).dim() or traced_size(add.value(total).shape[0]) % count:
            raise Disagreement(f"a size that does not divide into {count} parts")
        return add(aten.unflatten.int, total, 0, [count, -1])

    return [
        [
            add(aten.select.int, in_parts(t, requests[rank].into is not None), 0, rank)
            for t in totals
        ]
        for rank, totals in enumerate(_all_reduce(add, requests))
    ]


def _all_to_all(add: Builder, requests: Requests) -> Results:
    count = len(requests)

    def pieces(request: Request) -> list[Node]:
        (tensor,), sizes = request.sent, list(request.splits[0])
        rows, given = traced_size(add.value(tensor).shape[0]), [add.known(n) for n in sizes]
        uneven = len(sizes) != count or (None not in given and sum(given) != rows)
        if uneven if sizes else rows % count:
            raise Disagreement("split sizes that do not add up")
        if sizes:
            return add.items(add(aten.split_with_sizes.default, tensor, sizes))
        return add.items(add(aten.unbind.int, add(aten.unflatten.int, tensor, 0, [count, -1])))

    def received(piece: Node, request: Request, source: int) -> Node:
        if add.value(piece).dtype != add.value(request.sent[0]).dtype:
            raise Disagreement("dtypes")
        if not (sizes := request.splits[1]):
            return shaped_like(add, piece, sent[source][0])
        rows, expected = add.known(add.value(piece).shape[0]), add.known(sizes[source])
        if None not in (rows, expected) and rows != expected:
            raise Disagreement("split sizes")
        return add(aten.unflatten.int, piece, 0, [sizes[source]])

    if any(len(request.splits[1]) not in (0, count) for request in requests):
        raise Disagreement("split sizes that do not add up")
    if len({shape_of(add.value(request.sent[0]))[1:] for request in requests}) > 1:
        raise Disagreement("sizes")
    sent = [pieces(request) for request in requests]
    return [
        [add(aten.cat.default, [received(own[rank], request, i) for i, own in enumerate(sent)])]
        for rank, request in enumerate(requests)
    ]


def _one_each(tensors: Sequence[Node], requests: Requests) -> Sequence[Node]:
    if len(tensors) != len(requests):
        raise Disagreement("numbers of tensors")
    return tensors


def _all_gather_list(add: Builder, requests: Requests) -> Results:
    return [[tensor for request in requests for tensor in request.sent] for _ in requests]


def _gather(add: Builder, requests: Requests) -> Results:
    everything = _all_gather_list(add, requests)[0]
    return [everything if rank == request.peer else [] for rank, request in enumerate(requests)]


def _scatter(add: Builder, requests: Requests) -> Results:
    return [[tensor] for tensor in _one_each(requests[requests[0].peer or 0].sent, requests)]


def _all_to_all_list(add: Builder, requests: Requests) -> Results:
    return [list(own) for own in zip(*(_one_each(r.sent, requests) for r in requests), strict=True)]


def _reduce_scatter_list(add: Builder, requests: Requests) -> Results:
    return [
        [_reduced(add, [shaped_like(add, part, own[0]) for part in own], requests[0].reduction)]
        for own in _all_to_all_list(add, requests)
    ]


MEANINGS: dict[Pattern, Meaning] = {
    Pattern.ALL_REDUCE: _all_reduce,
    Pattern.REDUCE: _reduce,
    Pattern.BROADCAST: _broadcast,
    Pattern.ALL_GATHER: _all_gather,
    Pattern.ALL_GATHER_LIST: _all_gather_list,
    Pattern.GATHER: _gather,
    Pattern.SCATTER: _scatter,
    Pattern.REDUCE_SCATTER: _reduce_scatter,
    Pattern.REDUCE_SCATTER_LIST: _reduce_scatter_list,
    Pattern.ALL_TO_ALL: _all_to_all,
    Pattern.ALL_TO_ALL_LIST: _all_to_all_list,
    Pattern.BARRIER: lambda add, requests: [[] for _ in requests],
    Pattern.SEND: lambda add, requests: [[], requests[0].sent],  # the sender, then the receiver
}


def _check_strides(add: Builder, requests: Requests) -> None:
    """A backend works on a buffer's memory as it lies, where a functional op makes a copy."""
    is_pair = requests[0].pattern is Pattern.SEND
    if not (is_pair or requests[0].pattern in _IN_ONE_BUFFER):
        return
    for tensors in zip(*(request.into or request.sent for request in requests), strict=False):
        used = (add.value(t) for t, r in zip(tensors, requests, strict=True) if not r.copies)
        twins = meta_twin(list(used), {})
        if all(twin.is_contiguous() for twin in twins):
            continue
        layouts = {(twin.shape, significant_strides(twin)) for twin in twins}
        in_order = twins[0].permute(twins[0].dim_order())
        if is_pair or len(twins) < len(tensors) or len(layouts) > 1 or not in_order.is_contiguous():
            raise Disagreement("strides")


def deliver(add: Builder, requests: Requests) -> Results:
    """Carry out one exchange. Returns each rank's results: its own buffers, or new tensors."""
    first = requests[0]
    if first.pattern is not Pattern.SEND:
        asked: dict[str, set[Any]] = {
            "ops": {request.pattern for request in requests},
            "reductions": {request.reduction for request in requests},
            "roots": {request.peer for request in requests},
            "group sizes": {len(requests), *filter(None, (r.group_size for r in requests))},
        }
        for what, values in asked.items():
            if len(values) > 1:
                raise Disagreement(what)
    with no_dispatch_modes():
        _check_strides(add, requests)
    results = MEANINGS[first.pattern](add, requests)
    # All results are copied before any is stored, as a buffer may also be the source of another.
    copies = [[add.copy(tensor) for tensor in own] for own in results]
    for request, own in zip(requests, copies, strict=True):
        if request.into is not None:
            if len(request.into) != len(own):
                raise Disagreement("numbers of tensors")
            for buffer, tensor in zip(request.into, own, strict=True):
                add(aten.copy_.default, buffer, shaped_like(add, tensor, buffer))
    return [own if r.into is None else r.into for r, own in zip(requests, copies, strict=True)]

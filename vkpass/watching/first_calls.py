"""Intercept compiled code: its first call, and the later ones that could show another fault."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from vkpass.compat import pipeline, whole_compile
from vkpass.values.sizes import DynamicSizes
from vkpass.watching.graphs import WatchedGraph
from vkpass.watching.inputs import CallInputs, InputNames, is_uniform, sizes_of_call
from vkpass.watching.subscribers import Route, Subscribers
from vkpass.watching.whole import WholeCall, WholeCompile

_MOST_WARM_UPS = 16


def _shapes(values: Sequence[Any]) -> Hashable:
    shapes = (value if type(value) is int else getattr(value, "shape", None) for value in values)
    return str(list(shapes))  # The size of a nested tensor cannot be hashed.


def _held_route(subscribers: Subscribers, send: Callable[..., Any]) -> Route:
    route = Route(torch.compiler.disable(send))
    for subscriber in subscribers.active:
        subscriber.holds(route)
    return route


def _uniform(values: Sequence[Any], positions: Iterable[int]) -> list[int]:
    with pipeline.plain_eager():
        return [i for i in positions if is_uniform(values[i])]


def with_whole_calls_watched(whole: WholeCompile, subscribers: Subscribers) -> Callable[..., Any]:
    """A warm-up on zeros hides most faults, so the call that first varies such an input counts."""
    compiled, counts = whole.compiled, Counter[Hashable]()
    assert compiled is not None
    met: dict[Hashable, list[int]] = {}  # For each set of sizes, the inputs that never varied.

    def send(function: Callable[[Any], Any], values: Any) -> Any:
        if whole_compile.is_checking():
            return whole_compile.stand_in_for(whole, compiled)(*values)
        known = met.get(shapes := _shapes(values))
        if known is not None and (not known or counts[shapes] > _MOST_WARM_UPS):
            return function(values)
        calls, uniform, inputs = [], [], [*values, *whole.held.values()]
        with subscribers.faults_contained():
            uniform = _uniform(inputs, known or range(len(inputs)))
            if uniform != known:
                calls.append(WholeCall.before(whole, values))
        outputs = function(values)  # A call that raises is not judged, so the next one has to be.
        met[shapes] = uniform
        counts[shapes] += 1
        for subscriber in subscribers.active if calls else ():
            subscriber.whole_called(calls[0])
        return outputs

    route = _held_route(subscribers, send)

    @functools.wraps(compiled)
    def watched(*values: Any) -> Any:
        return route(lambda values: compiled(*values), values)

    return watched


def with_calls_watched(
    compiled: Any,
    graph: WatchedGraph,
    graphs: Sequence[WatchedGraph],
    signature: tuple[list[str], DynamicSizes | None],
    users_names: InputNames,
    subscribers: Subscribers,
) -> Any:
    """`compiled` is the code of `graph`. `graphs` holds it and those that it was made from."""
    (names, sizes), met = signature, set[Hashable]()
    without_inputs: list[WatchedGraph] = []

    def is_followed() -> bool:
        return sizes is not None and any(each.follows(graphs) for each in subscribers.active)

    def send(function: Callable[[Any], Any], values: Any) -> Any:
        if whole_compile.is_checking():
            return whole_compile.stand_in_for(graph, function)(values)
        shapes = _shapes(values)
        if not subscribers.active or shapes in met or (met and not is_followed()):
            return function(values)
        is_first = not met
        later: dict[WatchedGraph, CallInputs] = {}
        with subscribers.faults_contained():
            # No variable may hold the values, as backward code frees each as soon as it can.
            call = CallInputs.before(
                graph.recorder, dict(zip(names, values, strict=True)), users_names
            )
            without_inputs.extend(each for each in graphs if is_first and not each.call)
            for each in graphs:
                if is_first:  # This replaces the inputs of an earlier call that raised.
                    each.call = call if each in without_inputs else each.call
                elif sizes and each.call and each.recorder.first and graph.call:
                    at = sizes_of_call(sizes, list(values))
                    later[each] = each.call.again(each.recorder.first, graph.call, call, at)
        outputs = function(values)
        met.add(shapes)
        for subscriber in subscribers.active:
            if is_first:
                subscriber.called(graphs)
            else:
                subscriber.called_again(later)
        return outputs

    return pipeline.route_calls(compiled, _held_route(subscribers, send))

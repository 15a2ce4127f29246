"""The mutations of a program, and the order in which they are tried.

To add one, write a generator of programs, the most promising first, and give it a row here. A
program that does not run costs a millisecond and none of the budget, so a generator may guess.
"""

import heapq
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from vkpass.fuzzing.mutations import arguments, flow, operands, siblings, sizes
from vkpass.programs.editing import Site, fewer_outputs
from vkpass.programs.program import Program

Mutation = Callable[..., Iterator[Program]]

# A mutation with twice the weight is tried twice as often.
_OF_A_PROGRAM: dict[Mutation, float] = {
    flow.isolated: 8,
    operands.other_dtypes: 4,
    operands.other_sizes: 6,
    sizes.linked_sizes: 4,
    sizes.empty_tensors: 1,
    operands.complex_inputs: 1,
    operands.grown_unit_dimensions: 4,
    operands.other_ranks: 2,
    flow.repeated_pattern: 4,
    siblings.two_random_ops: 2,
    fewer_outputs: 1,
    operands.dynamic_sizes: 1,
}
_OF_A_CALL: dict[Mutation, float] = {
    flow.result_readers: 3,
    arguments.reordered: 2,
    flow.result_writes: 1.5,
    flow.out_of_place: 2,
    flow.removed: 1.5,
    flow.repeated: 1.5,
    flow.layout_readers: 1,
    siblings.relatives: 1.5,
    siblings.cycled_dimensions: 1.5,
    siblings.replaced_by_random: 1,
    siblings.replaced_by_custom: 1.5,
    siblings.custom_readers: 2,
    arguments.respelt: 1,
}
_OF_AN_ARGUMENT: dict[Mutation, float] = {
    arguments.other_values: 3,
    arguments.other_values_together: 2,
    arguments.dynamic_size: 2,
    arguments.tensor_for_number: 1.5,
    arguments.longer_list: 2,
    sizes.empty_member: 1,
    siblings.custom_producers: 1,
    arguments.repeated_with_other_values: 0.6,
}
_OF_AN_OPERAND: dict[Mutation, float] = {
    operands.other_dtype: 1.5,
    operands.other_layout: 2,
    operands.broadcast: 1.5,
    operands.other_axis: 1.5,
    flow.other_source: 1.5,
    flow.operand_readers: 1.5,
    flow.passed_twice: 1,
    flow.negative_integers: 1,
    flow.operand_writes: 1,
}
_BY_DISTANCE = (1.0, 0.4, 0.15)
"""The factor on the weight for a touched call, for its neighbours, and for all other calls."""

_MOST_OPERANDS = 6
_MOVES_ON = 0.7


def systematic(program: Program, custom_ops: Sequence[Any]) -> Iterator[Program]:
    """Yield every single mutation, taking turns among the mutations and the places."""
    streams = _streams(program, custom_ops)
    queue = [(1 / weight, number) for number, (weight, _) in enumerate(streams)]
    heapq.heapify(queue)
    while queue:
        turn, number = heapq.heappop(queue)
        weight, stream = streams[number]
        if (mutant := next(stream, None)) is not None:
            heapq.heappush(queue, (turn + 1 / weight, number))
            yield mutant


def at_random(program: Program, custom_ops: Sequence[Any], rng: random.Random) -> Program | None:
    streams = _streams(program, custom_ops)
    weights = [weight for weight, _ in streams]
    for _, stream in rng.choices(streams, weights, k=8):
        mutant = None
        for mutant in stream:  # noqa: B007
            if rng.random() > _MOVES_ON:
                break
        if mutant is not None:
            return mutant
    return None


def _streams(program: Program, custom_ops: Sequence[Any]) -> list[tuple[float, Iterator[Program]]]:
    streams = [(weight, mutate(program)) for mutate, weight in _OF_A_PROGRAM.items()]
    touched = [call for call in program.calls if call.touched]
    near = {name for call in touched for name in chain(call.operands, call.results)}
    for at, call in enumerate(program.calls):
        distance = 0 if call.touched else 1 if near & {*call.operands, *call.results} else 2
        site, share = Site(program, at, custom_ops), _BY_DISTANCE[distance]
        places: list[tuple[dict[Mutation, float], tuple[Any, ...]]] = [(_OF_A_CALL, ())]
        places += [(_OF_AN_ARGUMENT, (slot,)) for slot in site.slots]
        places += [(_OF_AN_OPERAND, (operand,)) for operand in site.operands[:_MOST_OPERANDS]]
        for mutations, place in places:
            streams += [
                (weight * share, mutate(site, *place)) for mutate, weight in mutations.items()
            ]
    return [(weight, _until_refused(stream)) for weight, stream in streams]


def _until_refused(stream: Iterator[Program]) -> Iterator[Program]:
    """End one stream, not the search, if torch cannot make a tensor of some dtype or layout."""
    with suppress(RuntimeError, IndexError, TypeError, ValueError):
        yield from stream

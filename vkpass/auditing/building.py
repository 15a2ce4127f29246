"""Make programs on which a pattern fires, or say how far the best attempt got."""

import random
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.nn import Parameter

from vkpass.auditing.as_written import graph_of, prepared
from vkpass.auditing.catalogue import Pattern
from vkpass.auditing.from_function import from_function
from vkpass.auditing.from_tree import NoProgram, from_tree
from vkpass.auditing.guessing import Guesser
from vkpass.auditing.variety import could_be_traced, traits_of
from vkpass.compat import inductor, pattern_trees
from vkpass.compat.tracing import lazy_module
from vkpass.ops.framework import FRAMEWORK
from vkpass.options import Options
from vkpass.programs.placement import moved
from vkpass.programs.printing import annotated_source
from vkpass.programs.program import Call, Program
from vkpass.programs.slots import slots, with_argument
from vkpass.programs.transcribing import transcribe
from vkpass.results import brief
from vkpass.values.example import Example
from vkpass.values.seeds import seed_generators

_ROUNDS, _GUESSES_PER_ROUND = 3, 80
_ATTEMPTS_FROM_EXAMPLES = 8
_ATTEMPTS_FROM_GUESSES = 24
_MOST_RAISING = 2


class Progress(IntEnum):
    """How far an attempt got."""

    NO_PROGRAM = 0
    NO_MATCH = 1
    REFUSED = 2
    DECLINED = 3
    RAISED = 4
    FIRED = 5


_REASONS = {
    Progress.NO_PROGRAM: "no valid program could be built",
    Progress.NO_MATCH: "it does not match the programs that were built for it",
    Progress.REFUSED: "it matched, but every match was refused",
    Progress.DECLINED: "it matched, but its handler changed nothing",
    Progress.RAISED: "it matched, but it raised every time",
}


@dataclass
class Built:
    programs: list[Program] = field(default_factory=list)
    """The pattern changes each of these, except for a few on which it raises."""
    progress: Progress = Progress.NO_PROGRAM
    error: str = ""
    """Why an attempt gave no program."""

    @property
    def why_not(self) -> str:
        detail = f" ({self.error})" if self.progress is Progress.NO_PROGRAM else ""
        return f"the pattern could not be made to fire: {_REASONS[self.progress]}{detail}"


def build_programs(
    pattern: Pattern, options: Options, device: torch.device, wanted: int, deadline: float
) -> Built:
    """After `deadline`, one program is enough."""
    built, rng, raising = Built(), random.Random(options.seed), []
    seen: set[str] = set()
    covered: set[Hashable] = set()
    seed_generators(options.seed)
    for graph, tensors in _candidates(pattern, rng, built, covered):
        tensors = _with_parameters(tensors, rng) if pattern.frozen and tensors else tensors
        try:
            program = _as_program(graph, tensors, options, device)
            if (source := annotated_source(program)) in seen:
                continue
            seen.add(source)
            progress = try_on(pattern, program)
        except Exception as error:
            built.error = brief(error)
            continue
        built.progress = max(built.progress, progress)
        if progress is Progress.FIRED:
            built.programs.append(program)
            covered |= traits_of(graph, tensors)
        elif progress is Progress.RAISED:
            raising.append(program)
        if len(built.programs) >= wanted or (built.programs and time.monotonic() > deadline):
            break
    built.programs += raising[:_MOST_RAISING]
    return built


def _candidates(
    pattern: Pattern, rng: random.Random, built: Built, covered: set[Hashable]
) -> Iterator[tuple[Graph, list[Tensor]]]:
    """The caller updates `built` and `covered` between two candidates."""
    search = pattern_trees.search_function(pattern.entry)
    traces = _ATTEMPTS_FROM_EXAMPLES if search and search.examples else _ATTEMPTS_FROM_GUESSES
    for attempt in range(traces) if search else ():
        try:
            assert search is not None
            yield from_function(search, Guesser(rng), attempt)
        except Exception as error:
            why = str(error) if isinstance(error, NoProgram) else brief(error)
            built.error = built.error or why
    # A traced pattern checks each match with a new trace, so guessing at its tree is slow.
    if search and built.progress >= Progress.REFUSED:
        return
    tree = pattern_trees.tree_of(pattern.entry)
    for _ in range(_ROUNDS):
        guesses = []
        for _ in range(_GUESSES_PER_ROUND):
            try:
                guess = from_tree(tree, Guesser(rng))
                guesses.append((could_be_traced(guess[0]), traits_of(*guess), guess))
            except Exception as error:
                why = str(error) if isinstance(error, NoProgram) else brief(error)
                built.error = built.error or why
        if not guesses:
            return
        while guesses:
            ranks = [(is_usual, len(traits - covered)) for is_usual, traits, _ in guesses]
            yield guesses.pop(ranks.index(max(ranks)))[-1]


def _with_parameters(tensors: list[Tensor], rng: random.Random) -> list[Tensor]:
    data = rng.choice([0, rng.randrange(len(tensors))])
    return [t if i == data else Parameter(t, requires_grad=False) for i, t in enumerate(tensors)]


def _as_program(
    graph: Graph, tensors: list[Tensor], options: Options, device: torch.device
) -> Program:
    """Guesses first run on the CPU, where a bad index does no lasting harm."""
    example = Example(tensors, [f"x{position}" for position in range(len(tensors))])
    program = transcribe(
        graph.owning_module or lazy_module({}, graph),
        example,
        options.declarations,
        every_keyword=True,
    )
    calls = tuple(replace(call, touched=True) for call in program.calls)
    program = replace(program, calls=calls, dynamic=options.dynamic)
    if device.type == "cpu":
        return program
    return moved(replace(program, calls=tuple(map(_naming_its_device, calls))), device)


def _naming_its_device(call: Call) -> Call:
    """A call with no operand makes its tensor on the CPU unless it is told otherwise."""
    slot = next((slot for slot in slots(call) if slot.name == "device"), None)
    if call.operands or slot is None or slot.value is not None:
        return call
    return with_argument(call, slot.key, torch.device("cpu"))


def try_on(pattern: Pattern, program: Program) -> Progress:
    """Apply the pattern to the program's graph, and judge nothing."""
    graph = graph_of(program).graph
    if not (pattern.place.normaliser or pattern_trees.matches_somewhere(pattern.entry, graph)):
        return Progress.NO_MATCH
    module, fake_mode = prepared(pattern, program, program.tensors)
    if not pattern_trees.matches_somewhere(pattern.entry, module.graph):
        return Progress.NO_MATCH
    before = str(module.graph)
    with pattern_trees.firings(pattern.entry) as firings:
        try:
            after = _text_after(pattern, module, fake_mode)
        except Exception:
            return Progress.RAISED
    if not firings:
        return Progress.REFUSED
    if pattern.owner and after != before:  # the rest of the pass may have made the change
        with pattern_trees.switched_off([pattern.entry]), suppress(Exception):
            before = _text_after(pattern, *prepared(pattern, program, program.tensors))
    return Progress.DECLINED if after == before else Progress.FIRED


def _text_after(pattern: Pattern, module: GraphModule, fake_mode: Any) -> str:
    with FRAMEWORK.pass_context([]), inductor.hook_surroundings(fake_mode), torch.no_grad():
        return str(pattern.apply(module).graph)

"""The programs that a search starts from: the user's model, or the part that a pass touches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from vkpass import kernels
from vkpass.capture.dynamo import PreGrad
from vkpass.capture.invocation import Invocation
from vkpass.capture.make_fx import Aten
from vkpass.capture.stage import Stage
from vkpass.judging.trace import captured
from vkpass.programs.editing import subprogram
from vkpass.programs.job import Job
from vkpass.programs.program import Program
from vkpass.programs.transcribing import transcribe
from vkpass.results import UsageError
from vkpass.values.seeds import random_state_kept

SMALL = 24
"""A program with more calls is cut into neighbourhoods of the calls that a pass touched."""

_UNTOUCHED_NEIGHBOURS = 5
_MOST_NEIGHBOURHOODS = 6


def programs_of(
    job: Job, args: Sequence[Any], kwargs: Mapping[str, Any] | None, *, largest: int
) -> list[Program]:
    """Make one program for each graph. The model's tensors may have `largest` elements in all."""
    tensors = Invocation(job.model, args, kwargs).tensors
    advice = "use a small configuration of the model"
    if any(tensor.is_meta for tensor in tensors):
        raise UsageError(f"programs need real tensors, and these are on the meta device; {advice}")
    if (elements := sum(tensor.numel() for tensor in tensors)) > largest:
        raise UsageError(f"the model has {elements:,} elements, over {largest:,}; {advice}")
    # A pre-grad pass looks for torch functions and methods, which an aten trace has lost.
    stage = job.options.stage
    try:
        return _transcribed(job, args, kwargs, stage if stage.before_autograd else Aten())
    except UsageError:
        if stage.before_autograd or not stage.uses_dynamo:
            raise
        return _transcribed(job, args, kwargs, PreGrad())  # Dynamo handles graph breaks


def _transcribed(job: Job, args: Any, kwargs: Any, stage: Stage) -> list[Program]:
    options = replace(job.options, stage=stage, backward=False)
    with captured(job.model, args, (), options, kwargs=kwargs) as capture:
        graphs = [(g.history.untouched, g.example) for g in capture.graphs if g.example]
    with random_state_kept(), kernels.cpu_triton():
        programs = [transcribe(*graph, options.declarations) for graph in graphs]
    return [replace(p, dynamic=options.dynamic) for p in programs if p.calls and p.inputs]


def with_touched_calls(program: Program) -> Program:
    """Mark every call as touched if none is, which happens when a pass only moves nodes."""
    if any(call.touched for call in program.calls):
        return program
    return replace(program, calls=tuple(replace(call, touched=True) for call in program.calls))


def neighbourhoods(program: Program) -> list[Program]:
    """Cut a large program that has run into small ones, each around some touched calls."""
    found: dict[tuple[str, ...], Program] = {}
    covered: set[int] = set()
    for at, call in enumerate(program.calls):
        if call.touched and at not in covered and len(found) < _MOST_NEIGHBOURHOODS:
            near = _around(program, at)
            covered |= near
            part = subprogram(program, near, "")
            found.setdefault(tuple(c.op for c in part.calls), replace(part, changes=()))
    return list(found.values())


def _around(program: Program, centre: int) -> set[int]:
    """Select the touched calls that dataflow links to `centre`, and a few untouched neighbours.

    A touched call brings its producers, since a pattern often matches those without changing them.
    """
    names = [
        {n for n in (*call.operands, *call.results) if isinstance(program.values[n], Tensor)}
        for call in program.calls
    ]
    producers = {name: at for at, call in enumerate(program.calls) for name in call.results}
    near: set[int] = set()
    frontier, untouched = {centre}, 0
    while frontier and len(near) < SMALL:
        at = min(frontier, key=lambda i: (not program.calls[i].touched, abs(i - centre), i))
        untouched += not program.calls[at].touched
        if untouched > _UNTOUCHED_NEIGHBOURS:
            break
        feeding = (producers[name] for name in program.calls[at].operands if name in producers)
        added = {at, *feeding} if program.calls[at].touched else {at}
        if len(near | added) > SMALL:
            added = {at}
        near |= added
        linked = set().union(*(names[new] for new in added))
        frontier |= {other for other in range(len(names)) if linked & names[other]}
        frontier -= near
    return near

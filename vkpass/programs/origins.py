"""The programs that a search starts from: the user's model, or the part that a pass touches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from vkpass import kernels
from vkpass.capture.invocation import Invocation
from vkpass.judging.trace import captured
from vkpass.programs.editing import carved
from vkpass.programs.job import Job
from vkpass.programs.program import Program
from vkpass.programs.transcribing import transcribe
from vkpass.results import UsageError
from vkpass.values.seeds import random_state_kept

SMALL = 24
"""A program of more calls is cut down to the neighbourhoods of the touched ones."""

_UNTOUCHED_NEIGHBOURS = 5
_MOST_NEIGHBOURHOODS = 6


def programs_of(
    job: Job, args: Sequence[Any], kwargs: Mapping[str, Any] | None, *, largest: int
) -> list[Program]:
    """One program for each graph. `largest` limits the elements of the model's tensors."""
    tensors = Invocation(job.model, args, kwargs).tensors
    advice = "use a small configuration of the model"
    if any(tensor.is_meta for tensor in tensors):
        raise UsageError(f"programs need real tensors, and these are on the meta device; {advice}")
    if (elements := sum(tensor.numel() for tensor in tensors)) > largest:
        raise UsageError(f"the model has {elements:,} elements, over {largest:,}; {advice}")
    # A pre-grad pass looks for torch functions and methods, which an aten trace has lost.
    try:
        return _transcribed(job, args, kwargs, "pre_grad" if job.stage == "pre_grad" else "aten")
    except UsageError:
        if job.stage != "post_grad":
            raise
        return _transcribed(job, args, kwargs, "pre_grad")  # which gets past graph breaks


def _transcribed(job: Job, args: Any, kwargs: Any, stage: str) -> list[Program]:
    options: dict[str, Any] = {"kwargs": kwargs, "stage": stage, "dynamic": job.dynamic}
    with captured(job.model, args, declarations=job.declarations, **options) as capture:
        graphs = [(g.history.untouched, g.example) for g in capture.graphs if g.example]
    with random_state_kept(), kernels.cpu_triton():
        programs = [transcribe(*graph, job.declarations) for graph in graphs]
    return [replace(p, dynamic=job.dynamic) for p in programs if p.calls and p.inputs]


def aimed(program: Program) -> Program:
    """If no touched call is known, as when a pass only moves nodes, any might matter."""
    if any(call.touched for call in program.calls):
        return program
    return replace(program, calls=tuple(replace(call, touched=True) for call in program.calls))


def neighbourhoods(program: Program) -> list[Program]:
    """Small programs, each around some of the touched calls of a large one that has run."""
    found: dict[tuple[str, ...], Program] = {}
    covered: set[int] = set()
    for at, call in enumerate(program.calls):
        if call.touched and at not in covered and len(found) < _MOST_NEIGHBOURHOODS:
            near = _around(program, at)
            covered |= near
            part = carved(program, near, "")
            found.setdefault(tuple(c.op for c in part.calls), replace(part, changes=()))
    return list(found.values())


def _around(program: Program, centre: int) -> set[int]:
    """The touched calls that data links to `centre`, and a few untouched ones beside them.

    Each touched call comes with its producers, which a pattern often reads and leaves as they are.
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

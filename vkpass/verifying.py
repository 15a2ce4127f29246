"""`verify`, with each refutation shrunk to a small program and written as a test."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vkpass.capture.calling import resolve_passes
from vkpass.differ import Count
from vkpass.judging.passes import verify as verify_whole
from vkpass.judging.passes import wants_backward
from vkpass.ops.declarations import Declarations, Domain, InputName, State
from vkpass.programs.finds import Find, Shrinker, attach
from vkpass.programs.job import Job
from vkpass.programs.origins import programs_of
from vkpass.programs.placement import places_to_shrink
from vkpass.programs.pool import DEFAULT_TIMEOUT, ProgramPool
from vkpass.programs.preconditions import Preconditions
from vkpass.programs.probing import Fault, Probe, faults_of
from vkpass.programs.program import Program
from vkpass.programs.reproducers import checked_folder
from vkpass.results import Report, Verdict, VkpassError, brief

_LARGEST_MODEL = 1 << 22
_MOST_NODES = 500
_MOST_FAULTS = 3
_ATTEMPTS, _SECONDS = 24, 4.0
_ATTEMPTS_FOR_A_FILE = 100


def verify(
    model: Any,
    args: Sequence[Any],
    passes: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    stage: str = "aten",
    dynamic: bool = False,
    backward: bool | None = None,
    exact: bool = False,
    expect: Iterable[Count] = (),
    allow_unchanged: bool | Iterable[str] = False,
    seed: int = 0,
    donated: Iterable[InputName] = (),
    domains: Mapping[InputName, Domain] | None = None,
    stateful: Iterable[Any] = (),
    state: State = (),
    references: Mapping[Any, Callable[..., Any]] | None = None,
    waive: Mapping[str, str] | Iterable[str] | None = None,
    shrink: bool = True,
    reproducers: str | os.PathLike[str] | None = None,
) -> Report:
    """Give a verdict on each pass, for each graph that `model(*args, **kwargs)` makes at `stage`.

    The model, its tensors and the random state are left as they were. docs/first-test.md
    describes the options, and docs/verdicts.md the declarations from `donated` to `waive`.
    With `shrink`, a refutation also gets a small program that shows it, and with `reproducers`
    a pytest file in that folder. Neither changes a verdict.
    """
    folder, members = checked_folder(reproducers), resolve_passes(passes)
    declarations = Declarations.checked(
        donated=donated,
        domains=domains,
        stateful=stateful,
        state=state,
        references=references,
        waive=waive,
    )
    backward = wants_backward(backward, stage, args, kwargs)
    options: dict[str, Any] = {"stage": stage, "dynamic": dynamic, "backward": backward}
    options |= {"exact": exact, "expect": expect, "allow_unchanged": allow_unchanged, "seed": seed}
    report = verify_whole(model, args, members, kwargs=kwargs, **options, **vars(declarations))
    if shrink or folder:
        job = Job(model, members, stage, dynamic, backward, exact, seed, declarations)
        try:
            reasons = _shrink_findings(report, job, args, kwargs, folder)
        except Exception as error:  # the verdict stands, whatever goes wrong here
            reasons = [str(error) if isinstance(error, VkpassError) else brief(error)]
        report.notes += [f"no reproducer was written: {why}" for why in reasons if folder]
    return report


def _shrink_findings(
    report: Report, job: Job, args: Any, kwargs: Any, folder: Path | None
) -> list[str]:
    """Returns why findings were left as they are. Without a folder, it only tries briefly."""
    faults = faults_of(report)
    wanted = [fault for fault in faults if folder or fault.verdict == Verdict.REFUTED]
    wanted = wanted[: _MOST_FAULTS if folder else 1]
    if not wanted:
        return []
    if any(len(faults[fault][0].before.graph.nodes) > _MOST_NODES for fault in wanted):
        return [f"the graph has over {_MOST_NODES} nodes"]
    programs, reasons = programs_of(job, args, kwargs, largest=_LARGEST_MODEL), []
    for fault in wanted:
        step, finding = faults[fault]
        finds = (_smallest(job, program, fault, thorough=bool(folder)) for program in programs)
        if find := next(filter(None, finds), None):
            step.notes += attach(finding, find, job, folder)
        else:
            reasons.append(f"{fault.kind} of {step.name} does not show on the model's bare calls")
    return reasons


def _smallest(job: Job, program: Program, fault: Fault, *, thorough: bool) -> Find | None:
    attempts, seconds = (_ATTEMPTS_FOR_A_FILE, None) if thorough else (_ATTEMPTS, _SECONDS)
    for placement, placed in places_to_shrink(job, program, may_spawn=thorough):
        with ProgramPool(placement, placed, jobs=1, timeout=DEFAULT_TIMEOUT) as lab:
            first = lab.probe(placed)
            if isinstance(first, Probe) and first.program and fault in first.faults:
                preconditions = Preconditions([placed])
                shrinker = Shrinker(lab, preconditions, fault, attempts=attempts, seconds=seconds)
                return shrinker.smallest(first.program)
    return None

"""Give each refutation of `verify` a small program that shows it, and perhaps a test file."""

from pathlib import Path
from typing import Any

from vkpass.ops.ordering import silence
from vkpass.programs.failures import FailingProgram, Shrinker, attach
from vkpass.programs.job import Job
from vkpass.programs.origins import programs_of
from vkpass.programs.placement import places_to_shrink
from vkpass.programs.pool import DEFAULT_TIMEOUT, ProgramPool
from vkpass.programs.preconditions import Preconditions
from vkpass.programs.probing import Probe, ProbePlan, Symptom, symptoms_in
from vkpass.programs.program import Program
from vkpass.results import Report, Verdict, VkpassError, brief

_LARGEST_MODEL = 1 << 22
_MOST_NODES = 500
_MOST_SYMPTOMS = 3
_ATTEMPTS, _SECONDS = 24, 4.0
_ATTEMPTS_FOR_A_FILE = 100


def add_counterexamples(
    report: Report, job: Job, args: Any, kwargs: Any, folder: Path | None
) -> None:
    """With a `folder`, shrink for longer and write reproducers there. No verdict changes."""
    try:
        with silence():
            reasons = _shrink_findings(report, job, args, kwargs, folder)
    except Exception as error:  # the verdict stands, whatever goes wrong here
        reasons = [str(error) if isinstance(error, VkpassError) else brief(error)]
    report.notes += [f"no reproducer was written: {why}" for why in reasons if folder]


def _shrink_findings(
    report: Report, job: Job, args: Any, kwargs: Any, folder: Path | None
) -> list[str]:
    """Return the reason for each finding that gets no program."""
    symptoms = symptoms_in(report)
    wanted = [symptom for symptom in symptoms if folder or symptom.verdict == Verdict.REFUTED]
    wanted = wanted[: _MOST_SYMPTOMS if folder else 1]
    if not wanted:
        return []
    if not job.options.stage.traces:
        return [f"a graph at the stage {job.options.stage} is not shrunk, as that would trace it"]
    if any(len(symptoms[symptom][0].before.graph.nodes) > _MOST_NODES for symptom in wanted):
        return [f"the graph has over {_MOST_NODES} nodes"]
    programs, reasons = programs_of(job, args, kwargs, largest=_LARGEST_MODEL), []
    for symptom in wanted:
        step, finding = symptoms[symptom]
        attempts = (_smallest(job, program, symptom, thorough=bool(folder)) for program in programs)
        if found := next(filter(None, attempts), None):
            step.notes += attach(finding, found, job, folder)
        else:
            reasons.append(f"the model's ops alone do not reproduce {symptom.kind} in {step.name}")
    return reasons


def _smallest(
    job: Job, program: Program, symptom: Symptom, *, thorough: bool
) -> FailingProgram | None:
    attempts, seconds = (_ATTEMPTS_FOR_A_FILE, None) if thorough else (_ATTEMPTS, _SECONDS)
    for placement, placed in places_to_shrink(job, program, may_spawn=thorough):
        with ProgramPool(placement, placed, jobs=1, timeout=DEFAULT_TIMEOUT) as pool:
            first = pool.probe(placed, ProbePlan())
            if isinstance(first, Probe) and first.program and symptom in first.symptoms:
                shrinker = Shrinker(pool, Preconditions([placed]), symptom, attempts, seconds)
                return shrinker.smallest(first.program)
    return None

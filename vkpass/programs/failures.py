"""Confirm that a program fails, shrink it, and attach it to a finding."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.programs import shrinking
from vkpass.programs.job import Job
from vkpass.programs.pool import ProgramPool
from vkpass.programs.preconditions import Preconditions
from vkpass.programs.printing import annotated_source
from vkpass.programs.probing import OWN_VALUES, Confirmation, ProbePlan, Symptom, symptoms_in
from vkpass.programs.program import Program
from vkpass.programs.reproducers import write_reproducer
from vkpass.results import Counterexample, Finding, Kind, Report, Step, Verdict
from vkpass.results.progress import announce
from vkpass.workers import Failure, OutOfTime

FATAL = (Kind.HANG, Kind.PROCESS_DIED)
_ATTEMPTS_AT_A_HANG = 6
_HEADROOM = 4


@dataclass
class FailingProgram:
    symptom: Symptom
    program: Program
    evidence: Confirmation | Failure

    def as_step(self) -> tuple[Step, Finding]:
        """Return the step and the finding that `verify` reported for this symptom."""
        if isinstance(self.evidence, Failure):
            finding = self.evidence.finding()
            return Step(self.symptom.step, Verdict.CRASHED, [finding]), finding
        step, finding = symptoms_in(Report.from_dict(self.evidence.report))[self.symptom]
        if finding.counterexample:
            witness = self.evidence.witnesses.get(self.symptom, {})
            finding.counterexample.inputs = tuple(witness.values())
        return step, finding


def fatal_symptom(job: Job, failure: Failure) -> Symptom:
    """Name all the passes, since a dead process cannot say which one was running."""
    return Symptom(job.name, failure.kind, Verdict.CRASHED)


def is_long_enough(timeout: float, control_seconds: float, job: Job) -> bool:
    """True if a timeout means a hang, given the time of the same work with a harmless pass."""
    return timeout > _HEADROOM * len(job.passes) * control_seconds


def confirmed(
    pool: ProgramPool, program: Program, symptom: Symptom, until: float
) -> FailingProgram | None:
    """Check that `verify` shows the symptom too. Only the wait for a hang ends at `until`."""
    evidence = pool.confirm(program, until if symptom.kind == Kind.HANG else math.inf)
    if isinstance(evidence, Failure):
        return FailingProgram(symptom, program, evidence) if evidence.kind == symptom.kind else None
    if evidence and symptom in symptoms_in(Report.from_dict(evidence.report)):
        return FailingProgram(symptom, program, evidence)
    return None


class Shrinker:
    """Shrinks a failing program. When the budget runs out, the smallest so far is the result."""

    def __init__(
        self,
        pool: ProgramPool,
        preconditions: Preconditions,
        symptom: Symptom,
        attempts: int,
        seconds: float | None,
    ) -> None:
        self._pool, self._preconditions, self._symptom = pool, preconditions, symptom
        self._attempts = _ATTEMPTS_AT_A_HANG if symptom.kind == Kind.HANG else attempts
        self._spent = 0
        self._deadline = time.monotonic() + (seconds or math.inf)
        self._plan = ProbePlan()

    def smallest(self, program: Program, *, too_slow: bool = False) -> FailingProgram | None:
        """Return the smallest program that `verify` confirms. `program` must have run."""
        if too_slow:
            self._plan = ProbePlan(OWN_VALUES)
        smaller = self._run(program, shrinking.STRUCTURE)
        try:
            found = confirmed(self._pool, smaller, self._symptom, self._deadline)
        except OutOfTime:
            return None
        if found is None or not isinstance(found.evidence, Confirmation):
            return found
        # From here on, the program's own inputs must show the symptom without generated ones.
        witness = found.evidence.witnesses.get(self._symptom)
        self._plan = ProbePlan(OWN_VALUES)
        with suppress(OutOfTime):
            smaller = self.still_fails(shrinking.with_values(smaller, witness or {})) or smaller
        simpler = self._run(smaller, shrinking.VALUES)
        if simpler is found.program:
            return found
        return confirmed(self._pool, simpler, self._symptom, math.inf) or found

    def _run(self, program: Program, phases: tuple[shrinking.Phase, ...]) -> Program:
        with suppress(OutOfTime):
            for smaller in shrinking.shrink(program, phases, self.still_fails):
                program = smaller
        return program

    def still_fails(self, program: Program) -> Program | None:
        if self._spent >= self._attempts or time.monotonic() > self._deadline:
            raise OutOfTime
        if not self._preconditions.hold_for(program):
            return None
        announce(f"shrinking: {len(program.calls)} calls", self._spent, self._attempts)
        ran = None
        if self._symptom.kind in FATAL:  # the worker will die, so get the values without the passes
            harmless = ProbePlan(OWN_VALUES, with_passes=False)
            control = self._pool.probe(program, harmless, self._deadline)
            if isinstance(control, Failure) or (ran := control.program) is None:
                return None
        result = self._pool.probe(program, self._plan, self._deadline)
        self._spent += isinstance(result, Failure) or result.program is not None
        if isinstance(result, Failure):
            return ran if result.kind == self._symptom.kind else None
        return result.program if self._symptom in result.symptoms else None


def show_program(finding: Finding, program: Program, job: Job) -> Counterexample:
    example = finding.counterexample or Counterexample(TrialKind.GIVEN.value, job.options.seed)
    finding.counterexample, example.program = example, annotated_source(program)
    return example


def attach(finding: Finding, found: FailingProgram, job: Job, folder: Path | None) -> list[str]:
    """Add the program and its reproducer to a finding. Return notes on what the file lacks."""
    example = show_program(finding, found.program, job)
    if folder is None:
        return []
    try:
        path, gaps = write_reproducer(folder, job, found.program, found.symptom, finding)
    except OSError as error:  # the report must not be lost with the file
        return [f"no reproducer was written to {folder}: {error.strerror or error}"]
    example.reproducer, finding.reproduce = str(path), f"pytest {path}"
    return [f"{gap} cannot be imported by name: fill in the marked line of {path}" for gap in gaps]

"""From a program that shows a fault to a reported step: confirm, shrink, and write the test."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vkpass.numeric.inputs.recipes import ALL_TRIALS, GIVEN, SIZES
from vkpass.programs import shrinking
from vkpass.programs.job import Job
from vkpass.programs.pool import ProgramPool
from vkpass.programs.preconditions import Preconditions
from vkpass.programs.printing import annotated_source
from vkpass.programs.probing import Confirmation, Fault, Method, faults_of
from vkpass.programs.program import Program
from vkpass.programs.reproducers import write_reproducer
from vkpass.results import Counterexample, Finding, Kind, Report, Step, Verdict
from vkpass.results.progress import announce
from vkpass.workers import Failure, OutOfTime

FATAL = (Kind.HANG, Kind.PROCESS_DIED)
_ATTEMPTS_AT_A_HANG = 6
_HEADROOM = 4


@dataclass
class Find:
    fault: Fault
    program: Program
    evidence: Confirmation | Failure

    def as_step(self) -> tuple[Step, Finding]:
        """The step of the real `verify` on the program, and its finding for this fault."""
        if isinstance(self.evidence, Failure):
            finding = self.evidence.finding()
            return Step(self.fault.step, Verdict.CRASHED, [finding]), finding
        step, finding = faults_of(Report.from_dict(self.evidence.report))[self.fault]
        if finding.counterexample:
            witness = self.evidence.witnesses.get(self.fault, {})
            finding.counterexample.inputs = tuple(witness.values())
        return step, finding


def fatal_fault(job: Job, failure: Failure) -> Fault:
    """A dead process cannot say which of several passes was running."""
    return Fault(job.name, failure.kind, Verdict.CRASHED)


def is_long_enough(timeout: float, control_seconds: float, job: Job) -> bool:
    """Whether to call it a hang, given how long the same work takes with a harmless pass."""
    return timeout > _HEADROOM * len(job.passes) * control_seconds


def confirmed(lab: ProgramPool, program: Program, fault: Fault, until: float) -> Find | None:
    """Only a hang has to show by `until`. Any other finding is worth the short wait."""
    evidence = lab.confirm(program, until if fault.kind == Kind.HANG else math.inf)
    if isinstance(evidence, Failure):
        return Find(fault, program, evidence) if evidence.kind == fault.kind else None
    if evidence and fault in faults_of(Report.from_dict(evidence.report)):
        return Find(fault, program, evidence)
    return None


class Shrinker:
    """Holds the smallest program so far, so that running out of budget loses nothing."""

    def __init__(
        self,
        lab: ProgramPool,
        preconditions: Preconditions,
        fault: Fault,
        *,
        attempts: int,
        seconds: float | None = None,
    ) -> None:
        self._lab, self._preconditions, self._fault = lab, preconditions, fault
        self._budget = _ATTEMPTS_AT_A_HANG if fault.kind == Kind.HANG else attempts
        self._spent = 0
        self._deadline = time.monotonic() + (seconds or math.inf)
        self._trials: tuple[str, ...] = ALL_TRIALS

    def smallest(self, program: Program) -> Find | None:
        """The smallest program that is confirmed. `program` must have run."""
        smaller = self._run(program, shrinking.STRUCTURE)
        try:
            find = confirmed(self._lab, smaller, self._fault, self._deadline)
        except OutOfTime:
            return None
        if find is None or not isinstance(find.evidence, Confirmation):
            return find
        # From here on the given inputs should show the fault, with no help from hard ones.
        witness = find.evidence.witnesses.get(self._fault)
        self._trials = (GIVEN, SIZES)
        with suppress(OutOfTime):
            smaller = self.still_fails(shrinking.with_values(smaller, witness or {})) or smaller
        simpler = self._run(smaller, shrinking.VALUES)
        if simpler is find.program:
            return find
        return confirmed(self._lab, simpler, self._fault, math.inf) or find

    def _run(self, program: Program, phases: tuple[shrinking.Phase, ...]) -> Program:
        with suppress(OutOfTime):
            for smaller in shrinking.shrink(program, phases, self.still_fails):
                program = smaller
        return program

    def still_fails(self, program: Program) -> Program | None:
        if self._spent >= self._budget or time.monotonic() > self._deadline:
            raise OutOfTime
        if not self._preconditions.hold_for(program):
            return None
        announce(f"shrinking: {len(program.calls)} calls", self._spent, self._budget)
        ran = None
        if self._fault.kind in FATAL:  # the process that could tell the values will not live
            untouched = self._lab.probe(
                program, Method((GIVEN,), with_passes=False), self._deadline
            )
            if isinstance(untouched, Failure) or (ran := untouched.program) is None:
                return None
        result = self._lab.probe(program, Method(self._trials), self._deadline)
        self._spent += isinstance(result, Failure) or result.program is not None
        if isinstance(result, Failure):
            return ran if result.kind == self._fault.kind else None
        return result.program if self._fault in result.faults else None


def attach(finding: Finding, find: Find, job: Job, folder: Path | None) -> list[str]:
    """Put the program and its test file on a finding. Returns notes on what the file lacks."""
    example = finding.counterexample = finding.counterexample or Counterexample(GIVEN, job.seed)
    example.program = annotated_source(find.program)
    if folder is None:
        return []
    try:
        path, gaps = write_reproducer(folder, job, find.program, find.fault, finding)
    except OSError as error:  # the report must not be lost with the file
        return [f"no reproducer was written to {folder}: {error.strerror or error}"]
    example.reproducer, finding.reproduce = str(path), f"pytest {path}"
    return [f"{gap} cannot be imported by name: fill in the marked line of {path}" for gap in gaps]

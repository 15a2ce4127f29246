"""One search: its budget, its counts, and what it has found."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from vkpass.fuzzing.corpus import Corpus
from vkpass.numeric.inputs.recipes import AIMED_TRIALS, ALL_TRIALS, FEW_TRIALS, GIVEN
from vkpass.programs import origins
from vkpass.programs.finds import Find, Shrinker, confirmed, fatal_fault, is_long_enough
from vkpass.programs.job import Job
from vkpass.programs.pool import ProgramPool, Request
from vkpass.programs.preconditions import Preconditions
from vkpass.programs.printing import annotated_source
from vkpass.programs.probing import Fault, Method, Probe
from vkpass.programs.program import Program
from vkpass.programs.tensors import MOST_ELEMENTS, MOST_GROWTH
from vkpass.results import Counterexample, Finding, Kind, Verdict
from vkpass.results.progress import announce
from vkpass.workers import Failure, OutOfTime

_BATCH = 32
"""Programs are chosen this many at a time, for any number of workers, so that a seed repeats."""

GRACE = 5.0
"""Seconds past the deadline for work that has to be finished, such as shrinking a finding."""

_THOROUGH_PROGRAMS = 300
_TRIES_PER_PROGRAM = 10
_SHRINKING_ATTEMPTS = 100
_STALLED_SECONDS, _STALLED_FACTOR = 5.0, 10
_MOST_CRASHES = 3
_MOST_CONFIRMATIONS = 8
_ONLY_DYNAMIC = "{step} is {verdict} once sizes are dynamic, which counts only with dynamic=True"
_UNCONFIRMED = "{step} failed ({kind}) in the search's quick check, but not under verify"
_KEEPS_STATE = (
    "{step} failed ({kind}) after other programs, but not alone in a fresh process: "
    "the pass or an op may keep state between graphs"
)


@dataclass(frozen=True)
class Budget:
    programs: int | None
    deadline: float
    keep_going: bool


@dataclass
class Results:
    figures: Counter[str] = field(default_factory=lambda: Counter(tried=0, valid=0, fired=0))
    judged: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each step, the programs on which it fired and got a verdict."""
    near_misses: int = 0
    """The valid changed programs on which no step was undecided."""
    judged_on_a_near_miss: set[str] = field(default_factory=set)
    finds: dict[Fault, Find] = field(default_factory=dict)
    findings: dict[tuple[Kind, Verdict | None], Finding] = field(default_factory=dict)
    """Warnings, and what was left unchecked. The first of each sort is kept."""
    notes: list[str] = field(default_factory=list)


class Search:
    """Everything goes into `results` as soon as it is known, so an interruption loses nothing."""

    def __init__(self, job: Job, lab: ProgramPool, budget: Budget, results: Results) -> None:
        self._job, self._lab, self._budget, self._results = job, lab, budget, results
        self._confirmations: Counter[Fault] = Counter()
        self._proofs = False
        self._most_elements = math.inf

    def run(self, programs: Sequence[Program]) -> None:
        try:
            self._search(programs)
        except OutOfTime as cut:
            if cut.seconds > max(_STALLED_SECONDS, _STALLED_FACTOR * self._lab.slowest):
                message = f"the time ran out on a program that had run for {cut.seconds:.0f} s"
                self._unchecked(f"{message}, so a pass may hang; set timeout below seconds")

    def _search(self, programs: Sequence[Program]) -> None:
        self._preconditions = Preconditions(programs)
        starts = list(self._starting_points(programs))
        starts = [(program, start) for program, start in starts if start.judged] or starts
        custom_ops = self._job.custom_ops(programs)
        corpus = Corpus([p for p, _ in starts], custom_ops, self._preconditions, self._job.seed)
        for _, start in starts:
            corpus.learn(start)
        sizes = (v.numel() for p, _ in starts for v in p.values.values() if isinstance(v, Tensor))
        self._most_elements = max(MOST_ELEMENTS, MOST_GROWTH * max(sizes, default=0))
        while starts and not self._is_over():
            batch = [program for _ in range(_BATCH) if (program := corpus.next_program())]
            if not batch:
                self._results.notes.append("the search ran out of nearby programs")
                return
            first = self._results.figures["tried"]
            requests = [self._request(program, n) for n, program in enumerate(batch, first)]
            outcomes = self._lab.probes(requests, self._budget.deadline)
            for (program, method), outcome in zip(requests, outcomes, strict=True):
                if result := self._record(program, method, outcome):
                    corpus.learn(result)
                if self._is_over():
                    return

    def _starting_points(self, programs: Sequence[Program]) -> Iterator[tuple[Program, Probe]]:
        waiting = list(programs)
        for program in waiting:
            if self._results.figures["tried"] and self._is_over():
                return
            outcome = self._lab.probe(program, Method(), self._budget.deadline)
            result = self._record(program, Method(), outcome)
            if result is None or result.program is None:
                why = outcome.message if isinstance(outcome, Failure) else outcome.why_invalid
                self._results.notes.append(f"a part of the model was left out: {why}")
                continue
            program = origins.aimed(result.program)
            if len(program.calls) > origins.SMALL:
                waiting += origins.neighbourhoods(program)
                continue
            # A second run takes the other branch of any cache in a pass.
            again = self._lab.probe(program, Method((GIVEN,)), self._budget.deadline)
            again = again if isinstance(again, Probe) else Probe()
            result.reached |= again.reached
            # A proof only saves trials, and one that fails here will mostly fail nearby too.
            self._proofs |= result.proved
            yield program, result

    def _request(self, program: Program, number: int) -> Request:
        """Later programs get two kinds of hard input each, in turn."""
        trials = ALL_TRIALS
        if number >= _THOROUGH_PROGRAMS:
            always = (*FEW_TRIALS, *AIMED_TRIALS)
            others = [name for name in ALL_TRIALS if name not in always]
            trials = (*always, *(others[(2 * number + i) % len(others)] for i in (0, 1)))
        method = Method(trials, proofs=self._proofs)
        return program, replace(method, most_elements=self._most_elements)

    def _is_over(self) -> bool:
        budget, figures = self._budget, self._results.figures
        refuted = any(fault.verdict == Verdict.REFUTED for fault in self._results.finds)
        if (refuted and not budget.keep_going) or time.monotonic() >= budget.deadline:
            return True
        limit = budget.programs
        if limit is None:
            return False
        return figures["valid"] >= limit or figures["tried"] >= _BATCH + _TRIES_PER_PROGRAM * limit

    def _record(self, program: Program, method: Method, outcome: Probe | Failure) -> Probe | None:
        """Count one program, and follow up what it showed. Returns the result of a valid one."""
        self._results.figures["tried"] += 1
        try:
            result = self._explained(program, method, outcome)
            if result is None or result.program is None:
                return None
            self._count(program, result)
            for fault in result.faults:
                self._follow_up(result.program, method, fault)
        except OutOfTime:
            message = "a program did not pass, and the time ran out before the cause was known"
            self._unchecked(f"{message}; raise seconds", program)
            raise
        return result

    def _count(self, program: Program, result: Probe) -> None:
        figures = self._results.figures
        figures["valid"] += 1
        figures["fired"] += bool(result.judged or result.undecided or result.faults)
        if result.undecided:
            figures["undecided"] += 1
        if program.changes:
            self._results.near_misses += not result.undecided
            self._results.judged_on_a_near_miss.update(result.judged)
        failed = {fault.step for fault in result.faults}
        for name in dict.fromkeys(name for name in result.judged if name not in failed):
            self._results.judged[name].append("; ".join(program.changes) or "the model's own calls")
        announce(f"searching: {figures['fired']} fired", figures["valid"], self._budget.programs)

    def _explained(
        self, program: Program, method: Method, outcome: Probe | Failure
    ) -> Probe | None:
        """If a program got no verdict, a harmless pass shows whether the user's are the cause."""
        if isinstance(outcome, Probe) and not outcome.undecided:
            return outcome
        harmless = replace(method, with_passes=False, proofs=False)
        control = self._lab.probe(program, harmless, self._budget.deadline + GRACE)
        if isinstance(control, Failure):
            kind = Kind.NOT_CHECKED if control.kind == Kind.HANG else control.kind
            message = f"a program was left out, as it fails without the passes: {control.message}"
            self._add(Finding(kind, message, None, detail=control.stack or None), program)
            return None
        if isinstance(outcome, Probe):
            if control.program and not control.undecided:
                message = f"what the passes make of a program was not judged: {outcome.undecided}"
                self._unchecked(message, program)
            return outcome
        if control.program is None:
            return None
        if outcome.kind == Kind.INTERNAL:
            message = f"vkpass failed on what the passes make of a program: {outcome.message}"
            self._add(replace(outcome.finding(), message=message), program)
            return None
        slow = not is_long_enough(self._lab.timeout, control.seconds, self._job)
        if outcome.kind == Kind.HANG and slow:
            message = f"a program that is slow without the passes too {outcome.message}"
            self._unchecked(f"{message}; raise timeout", program)
            return None
        return Probe(control.program, faults=[fatal_fault(self._job, outcome)])

    def _follow_up(self, program: Program, method: Method, fault: Fault) -> None:
        finds, until = self._results.finds, self._budget.deadline + GRACE
        crashes = [f for f in finds if f.kind == fault.kind and f.verdict == Verdict.CRASHED]
        spent = self._confirmations[fault] >= _MOST_CONFIRMATIONS
        if fault in finds or len(crashes) >= _MOST_CRASHES:
            return
        # After many false leads, follow every tenth.
        self._confirmations[fault] += 1
        if spent and self._confirmations[fault] % 10:
            return
        find = confirmed(self._lab, program, fault, until)
        if find is None:
            self._results.figures["unconfirmed"] += 1
            alone = self._lab.probe_alone(program, method, until)
            if isinstance(alone, Probe) and fault not in alone.faults:
                self._unchecked(_KEEPS_STATE.format(**vars(fault)), program)
            else:
                message = _UNCONFIRMED.format(**vars(fault))
                self._add(Finding(Kind.NOT_CHECKED, message, None), program)
            return
        if program.dynamic and not self._job.dynamic:
            self._add(Finding(fault.kind, _ONLY_DYNAMIC.format(**vars(fault)), None), program)
            return
        finds[fault] = find
        if fault.kind == Kind.HANG:
            self._lab.expect_hangs()
        seconds = max(self._budget.deadline - time.monotonic(), GRACE)
        shrinker = Shrinker(
            self._lab, self._preconditions, fault, attempts=_SHRINKING_ATTEMPTS, seconds=seconds
        )
        finds[fault] = shrinker.smallest(program) or find

    def _unchecked(self, message: str, program: Program | None = None) -> None:
        self._add(Finding(Kind.NOT_CHECKED, message, Verdict.UNKNOWN), program)

    def _add(self, finding: Finding, program: Program | None) -> None:
        if program:
            source = annotated_source(program)
            finding.counterexample = Counterexample(GIVEN, self._job.seed, program=source)
        self._results.findings.setdefault((finding.kind, finding.verdict), finding)

"""One search: its limits, its counts, and what it has found."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from vkpass.fuzzing.corpus import Corpus
from vkpass.numeric.inputs.recipes import ALL_TRIALS, FEW_TRIALS, TARGETED_TRIALS
from vkpass.numeric.inputs.resizing import MOST_ELEMENTS, MOST_GROWTH
from vkpass.numeric.settings import Budget
from vkpass.programs import origins
from vkpass.programs.failures import (
    FailingProgram,
    Shrinker,
    confirmed,
    fatal_symptom,
    is_long_enough,
    show_program,
)
from vkpass.programs.job import Job
from vkpass.programs.pool import ProgramPool, Request
from vkpass.programs.preconditions import Preconditions
from vkpass.programs.probing import OWN_VALUES, Probe, ProbePlan, Symptom
from vkpass.programs.program import Program
from vkpass.results import Finding, Kind, Verdict, not_checked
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
_TOO_SLOW = (
    "some enlarged programs ran on one set of values, as their kernels are slow to interpret"
)
_KEEPS_STATE = (
    "{step} failed ({kind}) after other programs, but not alone in a fresh process: "
    "the pass or an op may keep state between graphs"
)


@dataclass(frozen=True)
class Limits:
    """When a search stops."""

    programs: int | None
    deadline: float
    keep_going: bool


@dataclass
class Results:
    figures: Counter[str] = field(default_factory=lambda: Counter(tried=0, valid=0, fired=0))
    judged: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each step, the programs on which it fired and got a verdict."""
    nearby: int = 0
    """The number of valid mutated programs on which no step was undecided."""
    judged_nearby: set[str] = field(default_factory=set)
    failing: dict[Symptom, FailingProgram] = field(default_factory=dict)
    findings: dict[tuple[Kind, Verdict | None], Finding] = field(default_factory=dict)
    """Warnings, and what was left unchecked. Only the first of each kind and verdict is kept."""
    notes: list[str] = field(default_factory=list)


class Search:
    """Everything goes into `results` as soon as it is known, so an interruption loses nothing."""

    def __init__(self, job: Job, pool: ProgramPool, limits: Limits, results: Results) -> None:
        self._job, self._pool, self._limits, self._results = job, pool, limits, results
        self._confirmations: Counter[Symptom] = Counter()
        self._proofs = False
        self._large_elements = math.inf

    def run(self, programs: Sequence[Program]) -> None:
        try:
            self._search(programs)
        except OutOfTime as cut:
            if cut.seconds > max(_STALLED_SECONDS, _STALLED_FACTOR * self._pool.slowest):
                message = f"the time ran out on a program that had run for {cut.seconds:.0f} s"
                self._unchecked(f"{message}, so a pass may hang; set timeout below seconds")

    def _search(self, programs: Sequence[Program]) -> None:
        self._preconditions = Preconditions(programs)
        starts = list(self._starting_points(programs))
        starts = [(program, start) for program, start in starts if start.judged] or starts
        custom_ops = self._job.custom_ops(programs)
        corpus = Corpus(
            [p for p, _ in starts], custom_ops, self._preconditions, self._job.options.seed
        )
        for _, start in starts:
            corpus.learn(start)
        self._large_elements = MOST_GROWTH * max((p.most_elements for p, _ in starts), default=0)
        while starts and not self._is_over():
            batch = [program for _ in range(_BATCH) if (program := corpus.next_program())]
            if not batch:
                self._results.notes.append("the search ran out of nearby programs")
                return
            first = self._results.figures["tried"]
            requests = [self._request(program, n) for n, program in enumerate(batch, first)]
            replies = self._pool.probes(requests, self._limits.deadline)
            for (program, plan), reply in zip(requests, replies, strict=True):
                if result := self._record(program, plan, reply):
                    corpus.learn(result)
                if self._is_over():
                    return

    def _starting_points(self, programs: Sequence[Program]) -> Iterator[tuple[Program, Probe]]:
        waiting = list(programs)
        for program in waiting:
            if self._results.figures["tried"] and self._is_over():
                return
            reply = self._pool.probe(program, ProbePlan(), self._limits.deadline)
            result = self._record(program, ProbePlan(), reply)
            if result is None or result.program is None:
                why = reply.message if isinstance(reply, Failure) else reply.why_invalid
                self._results.notes.append(f"a part of the model was left out: {why}")
                continue
            program = origins.with_touched_calls(result.program)
            if len(program.calls) > origins.SMALL:
                waiting += origins.neighbourhoods(program)
                continue
            # A second run takes the other branch of any cache in a pass.
            again = self._pool.probe(program, ProbePlan(OWN_VALUES), self._limits.deadline)
            again = again if isinstance(again, Probe) else Probe()
            result.reached |= again.reached
            # If the prover fails here it will mostly fail nearby too, so do not spend time on it.
            self._proofs |= result.proved
            yield program, result

    def _request(self, program: Program, number: int) -> Request:
        """Early programs get every trial. Later ones get a few, and two more in rotation."""
        trials = ALL_TRIALS
        if number >= _THOROUGH_PROGRAMS:
            always = (*FEW_TRIALS, *TARGETED_TRIALS)
            others = [name for name in ALL_TRIALS if name not in always]
            trials = (*always, *(others[(2 * number + i) % len(others)] for i in (0, 1)))
        large, budget = self._large_elements, Budget(trials=trials, proofs=self._proofs)
        most = max(MOST_ELEMENTS, large)
        return program, ProbePlan(budget, most_elements=most, large_elements=large)

    def _is_over(self) -> bool:
        limits, figures = self._limits, self._results.figures
        refuted = any(symptom.verdict == Verdict.REFUTED for symptom in self._results.failing)
        if (refuted and not limits.keep_going) or time.monotonic() >= limits.deadline:
            return True
        limit = limits.programs
        if limit is None:
            return False
        return figures["valid"] >= limit or figures["tried"] >= _BATCH + _TRIES_PER_PROGRAM * limit

    def _record(self, program: Program, plan: ProbePlan, reply: Probe | Failure) -> Probe | None:
        """Count a program and follow up its symptoms. Return its result if it is valid."""
        self._results.figures["tried"] += 1
        try:
            result = self._explained(program, plan, reply)
            if result is None or result.program is None:
                return None
            self._count(program, result)
            for symptom in result.symptoms:
                self._follow_up(result.program, plan, symptom, too_slow=result.too_slow)
        except OutOfTime:
            message = "a program did not pass, and the time ran out before the cause was known"
            self._unchecked(f"{message}; raise seconds", program)
            raise
        return result

    def _count(self, program: Program, result: Probe) -> None:
        figures = self._results.figures
        figures["valid"] += 1
        figures["fired"] += bool(result.judged or result.undecided or result.symptoms)
        if result.undecided:
            figures["undecided"] += 1
        if result.too_slow:
            self._results.notes.append(_TOO_SLOW)
        if program.changes:
            self._results.nearby += not result.undecided
            self._results.judged_nearby.update(result.judged)
        failed = {symptom.step for symptom in result.symptoms}
        for name in dict.fromkeys(name for name in result.judged if name not in failed):
            self._results.judged[name].append("; ".join(program.changes) or "the model's own calls")
        announce(f"searching: {figures['fired']} fired", figures["valid"], self._limits.programs)

    def _explained(self, program: Program, plan: ProbePlan, reply: Probe | Failure) -> Probe | None:
        """If a program got no verdict, try a harmless pass to see whether the passes caused it."""
        if isinstance(reply, Probe) and not reply.undecided:
            return reply
        harmless = replace(plan, with_passes=False, budget=replace(plan.budget, proofs=False))
        control = self._pool.probe(program, harmless, self._limits.deadline + GRACE)
        if isinstance(control, Failure):
            kind = Kind.NOT_CHECKED if control.kind == Kind.HANG else control.kind
            message = f"a program was left out, as it fails without the passes: {control.message}"
            self._add(Finding(kind, message, None, detail=control.stack or None), program)
            return None
        if isinstance(reply, Probe):
            if control.program and not control.undecided:
                message = f"a program could not be judged after the passes ran: {reply.undecided}"
                self._unchecked(message, program)
            return reply
        if control.program is None:
            return None
        if reply.kind == Kind.INTERNAL:
            message = f"vkpass failed on a program after the passes ran: {reply.message}"
            self._add(replace(reply.finding(), message=message), program)
            return None
        slow = not is_long_enough(self._pool.timeout, control.seconds, self._job)
        if reply.kind == Kind.HANG and slow:
            message = f"a program that is slow without the passes too {reply.message}"
            self._unchecked(f"{message}; raise timeout", program)
            return None
        return Probe(control.program, symptoms=[fatal_symptom(self._job, reply)])

    def _follow_up(
        self, program: Program, plan: ProbePlan, symptom: Symptom, *, too_slow: bool
    ) -> None:
        failing, until = self._results.failing, self._limits.deadline + GRACE
        crashes = [f for f in failing if f.kind == symptom.kind and f.verdict == Verdict.CRASHED]
        spent = self._confirmations[symptom] >= _MOST_CONFIRMATIONS
        if symptom in failing or len(crashes) >= _MOST_CRASHES:
            return
        # If a symptom has often failed to be confirmed, try only every tenth time.
        self._confirmations[symptom] += 1
        if spent and self._confirmations[symptom] % 10:
            return
        found = confirmed(self._pool, program, symptom, until)
        if found is None:
            self._results.figures["unconfirmed"] += 1
            alone = self._pool.probe_alone(program, plan, until)
            if isinstance(alone, Probe) and symptom not in alone.symptoms:
                self._unchecked(_KEEPS_STATE.format(**vars(symptom)), program)
            elif too_slow:  # `verify` runs every trial, so it may have timed out
                self._unchecked(f"{_UNCONFIRMED.format(**vars(symptom))}; raise timeout", program)
            else:
                message = _UNCONFIRMED.format(**vars(symptom))
                self._add(Finding(Kind.NOT_CHECKED, message, None), program)
            return
        if program.dynamic and not self._job.options.dynamic:
            self._add(Finding(symptom.kind, _ONLY_DYNAMIC.format(**vars(symptom)), None), program)
            return
        failing[symptom] = found
        if symptom.kind == Kind.HANG:
            self._pool.expect_hangs()
        seconds = max(self._limits.deadline - time.monotonic(), GRACE)
        shrinker = Shrinker(self._pool, self._preconditions, symptom, _SHRINKING_ATTEMPTS, seconds)
        failing[symptom] = shrinker.smallest(program, too_slow=too_slow) or found

    def _unchecked(self, message: str, program: Program | None = None) -> None:
        self._add(not_checked(message), program)

    def _add(self, finding: Finding, program: Program | None) -> None:
        if program:
            show_program(finding, program, self._job)
        self._results.findings.setdefault((finding.kind, finding.verdict), finding)

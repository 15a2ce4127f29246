"""One search: its budget, its counts, and what it has found."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vkpass.checks.workers import Failure
from vkpass.fuzzing import origins
from vkpass.fuzzing.corpus import Corpus
from vkpass.fuzzing.finds import Find, Shrinker, confirmed, fatal_fault
from vkpass.fuzzing.job import Job
from vkpass.fuzzing.laboratory import Laboratory, Request
from vkpass.fuzzing.preconditions import Preconditions
from vkpass.fuzzing.printing import annotated_source
from vkpass.fuzzing.probing import Fault, Method, Probe
from vkpass.fuzzing.program import Program
from vkpass.numeric.recipes import AIMED_TRIALS, ALL_TRIALS, FEW_TRIALS, GIVEN
from vkpass.results import Counterexample, Finding, Kind, Verdict
from vkpass.results.progress import announce

_BATCH = 32
"""Programs are chosen this many at a time, for any number of workers, so that a seed repeats."""

_THOROUGH_PROGRAMS = 300
_TRIES_PER_PROGRAM = 10
_SHRINKING_ATTEMPTS = 100
_SHRINKING_GRACE = 5.0
_MOST_CRASHES = 3
_MOST_CONFIRMATIONS = 8
_ONLY_DYNAMIC = "{step} is {verdict} once sizes are dynamic, which counts only with dynamic=True"
_UNCONFIRMED = (
    "{step} failed ({kind}) in the search, but not when verified alone in a fresh process: "
    "the pass or an op may keep state, or the program may not be valid"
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
    judged_on_a_near_miss: set[str] = field(default_factory=set)
    finds: dict[Fault, Find] = field(default_factory=dict)
    warnings: dict[Kind, Finding] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Search:
    """Everything goes into `results` as soon as it is known, so an interruption loses nothing."""

    def __init__(self, job: Job, lab: Laboratory, budget: Budget, results: Results) -> None:
        self._job, self._lab, self._budget, self._results = job, lab, budget, results
        self._confirmations: Counter[Fault] = Counter()
        self._abridged, self._proofs = True, False

    def run(self, programs: Sequence[Program]) -> None:
        self._preconditions = Preconditions(programs)
        starts = list(self._starting_points(programs))
        starts = [(program, start) for program, start in starts if start.judged] or starts
        custom_ops = self._job.custom_ops(programs)
        corpus = Corpus([p for p, _ in starts], custom_ops, self._preconditions, self._job.seed)
        for _, start in starts:
            corpus.learn(start)
        while starts and not self._is_over():
            batch = [program for _ in range(_BATCH) if (program := corpus.next_program())]
            if not batch:
                self._results.notes.append("the search ran out of nearby programs")
                return
            first = self._results.figures["tried"]
            requests = (self._request(program, n) for n, program in enumerate(batch, first))
            for program, outcome in zip(batch, self._lab.probes(requests), strict=True):
                if result := self._record(program, outcome):
                    corpus.learn(result)
                if self._is_over():
                    return

    def _starting_points(self, programs: Sequence[Program]) -> Iterator[tuple[Program, Probe]]:
        waiting = list(programs)
        for program in waiting:
            if self._results.figures["tried"] and self._is_over():
                return
            outcome = self._lab.probe(program)
            result = self._record(program, outcome)
            if result is None or result.program is None:
                why = outcome.message if isinstance(outcome, Failure) else outcome.why_invalid
                self._results.notes.append(f"a part of the model was left out: {why}")
                continue
            program = origins.aimed(result.program)
            if len(program.calls) > origins.SMALL:
                waiting += origins.neighbourhoods(program)
                continue
            # A second run takes the other branch of any cache in a pass. It also shows whether
            # the abridged AOTAutograd will do for these passes, settings and version of torch.
            again = self._lab.probe(program, Method((GIVEN,), abridged=self._abridged))
            again = again if isinstance(again, Probe) else Probe()
            result.reached |= again.reached
            self._abridged = again.abridged and again.graphs == result.graphs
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
        return program, Method(trials, proofs=self._proofs, abridged=self._abridged)

    def _is_over(self) -> bool:
        budget, figures = self._budget, self._results.figures
        refuted = any(fault.verdict == Verdict.REFUTED for fault in self._results.finds)
        if (refuted and not budget.keep_going) or time.monotonic() >= budget.deadline:
            return True
        limit = budget.programs
        if limit is None:
            return False
        return figures["valid"] >= limit or figures["tried"] >= _BATCH + _TRIES_PER_PROGRAM * limit

    def _record(self, program: Program, outcome: Probe | Failure) -> Probe | None:
        """Count one program, and follow up its faults. Returns the result of a valid one."""
        figures = self._results.figures
        figures["tried"] += 1
        result = self._after_failure(program, outcome) if isinstance(outcome, Failure) else outcome
        if result is None or result.program is None:
            return None
        figures["valid"] += 1
        figures["fired"] += bool(result.judged or result.undecided or result.faults)
        if program.changes:
            self._results.near_misses += 1
            self._results.judged_on_a_near_miss.update(result.judged)
        if result.undecided:
            figures["undecided"] += 1
        failed = {fault.step for fault in result.faults}
        for name in dict.fromkeys(name for name in result.judged if name not in failed):
            self._results.judged[name].append("; ".join(program.changes) or "the model's own calls")
        announce(f"searching: {figures['fired']} fired", figures["valid"], self._budget.programs)
        for fault in result.faults:
            self._follow_up(result.program, fault)
        return result

    def _after_failure(self, program: Program, failure: Failure) -> Probe | None:
        if failure.kind == Kind.INTERNAL:
            self._warn(failure.kind, f"vkpass failed on a program: {failure.message}", program)
            self._results.warnings[failure.kind].detail = failure.stack
            return None
        untouched = self._lab.probe(program, Method(with_passes=False))
        if isinstance(untouched, Failure):
            message = f"a program was left out, as before any pass {untouched.message}"
            self._warn(untouched.kind, message, program)
            return None
        untouched.faults = [fatal_fault(self._job, failure)]
        return untouched

    def _follow_up(self, program: Program, fault: Fault) -> None:
        finds = self._results.finds
        crashes = [f for f in finds if f.kind == fault.kind and f.verdict == Verdict.CRASHED]
        spent = self._confirmations[fault] >= _MOST_CONFIRMATIONS
        if fault in finds or len(crashes) >= _MOST_CRASHES:
            return
        # After many false leads, follow every tenth.
        self._confirmations[fault] += 1
        if spent and self._confirmations[fault] % 10:
            return
        find = confirmed(self._lab, program, fault)
        if find is None:
            self._results.figures["unconfirmed"] += 1
            self._warn(Kind.NOT_CHECKED, _UNCONFIRMED.format(**vars(fault)), program)
            return
        if program.dynamic and not self._job.dynamic:
            self._warn(fault.kind, _ONLY_DYNAMIC.format(**vars(fault)), program)
            return
        finds[fault] = find
        if fault.kind == Kind.HANG:
            self._lab.expect_hangs()
        seconds = max(self._budget.deadline - time.monotonic(), _SHRINKING_GRACE)
        shrinker = Shrinker(
            self._lab, self._preconditions, fault, attempts=_SHRINKING_ATTEMPTS, seconds=seconds
        )
        finds[fault] = shrinker.smallest(program) or find

    def _warn(self, kind: Kind, message: str, program: Program) -> None:
        example = Counterexample(GIVEN, self._job.seed, program=annotated_source(program))
        self._results.warnings.setdefault(
            kind, Finding(kind, message, None, counterexample=example)
        )

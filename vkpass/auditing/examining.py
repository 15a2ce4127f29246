"""The verdict on one pattern: judge programs on which it fires, and programs near those."""

import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vkpass import kernels
from vkpass.auditing import reproducers
from vkpass.auditing.as_written import AsWrittenJob, graph_of
from vkpass.auditing.building import Progress, build_programs, try_on
from vkpass.auditing.catalogue import Pattern
from vkpass.auditing.compiling import compiled, fault_in, is_reached
from vkpass.auditing.variety import could_be_traced, reorders_pieces
from vkpass.compat.global_settings import settings_kept
from vkpass.compat.pattern_trees import calls_in, search_function, tree_of
from vkpass.fuzzing.corpus import Corpus
from vkpass.numeric.inputs.recipes import ALL_TRIALS, FEW_TRIALS, TARGETED_TRIALS
from vkpass.numeric.inputs.resizing import MOST_ELEMENTS, TooLarge
from vkpass.numeric.screening import LAYOUT
from vkpass.numeric.settings import Budget
from vkpass.options import Options
from vkpass.programs.editing import resized, sizes_in
from vkpass.programs.failures import FailingProgram, Shrinker, confirmed, show_program
from vkpass.programs.placement import Placement, quiet
from vkpass.programs.pool import DEFAULT_TIMEOUT, ProgramPool
from vkpass.programs.preconditions import Preconditions
from vkpass.programs.probing import Probe, ProbePlan, Symptom, probe
from vkpass.programs.program import Program
from vkpass.programs.running import Invalid, run
from vkpass.results import Finding, Kind, Step, Verdict, not_checked
from vkpass.values.seeds import random_state_kept
from vkpass.values.tensors import tensors_in
from vkpass.watching.draws import is_random

_HIDING = (*LAYOUT, Kind.LOST_NAN, Kind.NEW_NAN)
"""A comparison stops at its first fault. These kinds could hide a wrong value."""
_TRIES_PER_PROGRAM = 8
_MOST_CONFIRMATIONS = 2
_SIZES_TO_GROW, _LARGER_SIZES, _MOST_GROWN_ELEMENTS = 3, (1025, 257, 33), 1 << 17
_LARGE = 7
"""A traced pattern with this many calls is slow to judge, so it gets fewer programs."""
_OTHER_DRAWS = "values cannot be compared, as Inductor draws other random numbers on purpose"
_NOT_REACHED = (
    "the pattern fails ({}) on this graph as written, but a real compile does not reach it there"
)
_BEYOND_LOWERINGS = "{} cannot be met: a lowering is judged only by running generated code"
_REPAIRED = "a real compile of this program is right, but directly after the pattern"


@dataclass(frozen=True)
class Plan:
    """What an audit holds fixed for all patterns."""

    options: Options
    device: torch.device
    programs: int | None = None
    """The number of nearby programs for each pattern. None chooses by the pattern's size."""
    folder: Path | None = None
    is_collection: bool = False
    """A collection has hundreds of patterns, so each gets less effort than a user's own."""


@dataclass(frozen=True)
class _Effort:
    starts: int
    nearby: int
    shrinking: int


_EFFORTS = {  # by whether the pattern is in a collection, and whether it is large
    (False, False): _Effort(12, 80, 60),
    (False, True): _Effort(4, 40, 30),
    (True, False): _Effort(12, 16, 16),
    (True, True): _Effort(2, 2, 3),
}
_EFFORT_FOR_A_LOWERING = {False: _Effort(6, 4, 0), True: _Effort(3, 0, 0)}
"""Each of its programs costs a real compile."""


@dataclass
class Outcome:
    step: Step
    fired: bool = False
    programs: int = 0


def examine(pattern: Pattern, plan: Plan, deadline: float) -> Outcome:
    """After `deadline`, finish the program in hand. At least one is judged."""
    is_large = len(calls_in(tree_of(pattern.entry))) >= _LARGE
    effort = _EFFORTS[plan.is_collection, is_large and bool(search_function(pattern.entry))]
    effort = _EFFORT_FOR_A_LOWERING[plan.is_collection] if pattern.is_lowering else effort
    effort = effort if plan.programs is None else replace(effort, nearby=plan.programs)
    with quiet(), random_state_kept(), settings_kept(), kernels.cpu_triton():
        if pattern.place.tf32:
            torch.set_float32_matmul_precision("high")
        built = build_programs(pattern, plan.options, plan.device, effort.starts, deadline)
        if built.progress is Progress.NO_MATCH and pattern.place.alone:
            return examine(replace(pattern, place=pattern.place.alone), plan, deadline)
        if not built.programs:
            return Outcome(Step(pattern.name, Verdict.UNKNOWN, [not_checked(built.why_not)]))
        examination = _Examination(pattern, plan, effort)
        step = examination.run(built.programs, deadline)
        return Outcome(step, built.progress is Progress.FIRED, examination.count)


class _Examination:
    def __init__(self, pattern: Pattern, plan: Plan, effort: _Effort) -> None:
        self._pattern, self._plan, self._effort = pattern, plan, effort
        self._step, self.count = Step(pattern.name, Verdict.TESTED), 0
        # A joint graph returns gradients, and autograd accepts those with any strides.
        is_joint = (search := search_function(pattern.entry)) and search.is_joint
        self._ignored = {Kind.STRIDES} if pattern.place.restores_strides or is_joint else set()
        self._attempts: Counter[Hashable] = Counter()
        self._doubts: dict[Kind, Finding] = {}
        """By kind, what is reported unless a fault of that kind is confirmed."""
        self._why_no_run = "no program that was built for it is valid"

    def run(self, starts: list[Program], deadline: float) -> Step:
        for program in self._programs(starts):
            if self.count and time.monotonic() > deadline:
                self._step.notes.append(
                    f"its share of the time ran out after {self.count} programs"
                )
                break
            self.count += 1
            (self._judge_compiled if self._pattern.is_lowering else self._judge)(program)
        step = self._step
        found = {finding.kind for finding in step.findings}
        step.add(*(doubt for kind, doubt in self._doubts.items() if kind not in found))
        if not step.runs and step.verdict == Verdict.TESTED:
            step.add(not_checked(f"the pattern fired, but {self._why_no_run}"))
        options = self._plan.options
        if self._pattern.is_lowering and step.verdict == Verdict.TESTED:
            for name in (name for name in ("exact", "require_proof") if getattr(options, name)):
                step.add(not_checked(_BEYOND_LOWERINGS.format(name)))
        if options.require_proof and step.verdict == Verdict.TESTED:
            step.notes.append("each of its programs is proved, exactly or over the reals")
        return step

    def _programs(self, starts: list[Program]) -> Iterator[Program]:
        """The starting programs, and then those of `fuzz`'s mutants on which the pattern fires."""
        options, valid = self._plan.options, []
        for program in starts:
            with suppress(Invalid):
                valid.append(run(program, options.declarations))
        yield from valid
        if not valid:
            return
        corpus = Corpus(valid, self._job().custom_ops(valid), Preconditions(()), options.seed)
        wanted = self._effort.nearby
        largest = max(MOST_ELEMENTS, *(program.most_elements for program in valid))
        only_traced = could_be_traced(graph_of(valid[0]).graph)
        grown = _grown(valid[0]) if self._pattern.owner else iter(())
        for _ in range(_TRIES_PER_PROGRAM * wanted):
            mutant = (next(grown, None) or corpus.next_program()) if wanted else None
            if mutant is None:
                return
            try:
                mutant = run(mutant, options.declarations, largest)
                if only_traced and not could_be_traced(graph_of(mutant).graph):
                    continue
                fires = try_on(self._pattern, mutant) >= Progress.RAISED
            except Exception:  # a mutant that cannot run, with real or with fake tensors
                continue
            if fires and mutant.dynamic == options.dynamic:
                corpus.learn(Probe(mutant, judged=[self._pattern.name]))
                wanted -= 1
                yield mutant

    def _job(self) -> AsWrittenJob:
        options = self._plan.options
        waived = {**dict.fromkeys(map(str, self._ignored), ""), **options.declarations.waive}
        pattern = self._pattern
        return AsWrittenJob(None, [pattern.as_pass()], options.declaring(waive=waived), pattern)

    def _ran(self, program: Program) -> None:
        self._step.runs.append("; ".join(program.changes) or f"program {self.count}")
        self._step.device = self._plan.device.type

    def _judge(self, program: Program) -> None:
        job, ignored = self._job(), set(self._ignored)
        is_brief = self._plan.is_collection and program.changes
        trials = (*FEW_TRIALS, *TARGETED_TRIALS) if is_brief else ALL_TRIALS
        plan = ProbePlan(Budget(trials=trials, proofs=job.options.require_proof))
        result = probe(job, program, plan)
        if result.program is None:
            self._why_no_run = f"its programs cannot be judged: {result.why_invalid}"
        elif result.symptoms:
            self._follow_up(job, program, result.symptoms[0])
            if self._ignored != ignored:
                self._judge(program)
        elif result.undecided:
            self._why_no_run = f"its programs cannot be judged: {result.undecided}"
            control = probe(job, program, replace(plan, with_passes=False))
            if job.options.require_proof or (control.program and not control.undecided):
                message = f"a program could not be judged after the pattern: {result.undecided}"
                self._doubt(Kind.NOT_CHECKED, not_checked(message), program)
        elif result.judged:
            self._ran(program)
        else:
            self._why_no_run = "it changed nothing that a result depends on"

    def _is_reached(self, program: Program) -> bool:
        return is_reached(self._pattern, program, self._plan.options)

    def _is_wanted(self, kind: Kind, program: Program) -> bool:
        """Count an attempt to confirm a fault. One fault is reported for each `_key`."""
        self._attempts[_key(kind, program)] += 1
        if self._attempts[_key(kind, program)] >= _MOST_CONFIRMATIONS and kind in _HIDING:
            self._ignored.add(kind)
        return self._attempts[_key(kind, program)] <= _MOST_CONFIRMATIONS

    def _follow_up(self, job: AsWrittenJob, program: Program, symptom: Symptom) -> None:
        pattern, kind = self._pattern, symptom.kind
        if not pattern.owner:
            if kind in (Kind.RANDOM_STREAM, Kind.VALUE) and is_random(graph_of(program)):
                self._doubts[Kind.RANDOM_STREAM] = not_checked(_OTHER_DRAWS)
                return
            is_open = self._attempts[_key(kind, program)] < _MOST_CONFIRMATIONS
            if is_open and not self._is_reached(program):
                self._doubt(kind, not_checked(_NOT_REACHED.format(kind)), program)
                return
        if not self._is_wanted(kind, program):
            return
        with ProgramPool(
            Placement(job, "inline"), program, jobs=1, timeout=DEFAULT_TIMEOUT
        ) as pool:
            shrinker = Shrinker(pool, Preconditions(()), symptom, self._effort.shrinking, None)
            found = shrinker.smallest(program) or confirmed(pool, program, symptom, float("inf"))
        if found is None:
            message = f"it failed ({kind}) in the quick check, but not under verify"
            self._doubt(kind, not_checked(message), program)
        elif pattern.owner:
            step, finding = found.as_step()
            self._step.notes += reproducers.for_a_pass(
                finding, found, pattern, job, self._plan.folder
            )
            self._report(finding, program, step)
        else:
            self._confirm(found, program)

    def _confirm(self, found: FailingProgram, original: Program) -> None:
        """One of Inductor's patterns is at fault only if a real compile shows it."""
        (step, finding), kind = found.as_step(), found.symptom.kind
        ignored = {*self._ignored, *_HIDING} - {kind}
        # Shrinking may have led away from the pattern.
        program = found.program if self._is_reached(found.program) else original
        with compiled(self._pattern, program, self._plan.options) as code:
            judged = code.judge(program, ignored)
            if shown := fault_in(judged):
                program, shown = code.showing(program, shown, ignored)
        if shown and (shown.kind == kind or self._needs_pattern(program, shown, ignored)):
            self._report_compiled(shown, program, original, step)
            self._attempts[_key(kind, original)] = _MOST_CONFIRMATIONS
        elif judged.verdict.clean and not is_random(graph_of(program)):
            self._ran(original)
            if self._plan.options.require_proof:
                why = "a proof is required, and a program is right only after a whole compile"
                self._doubt(Kind.NOT_CHECKED, not_checked(why), program)
            self._ignored |= {kind} & set(LAYOUT)
            message = f"{_REPAIRED} {finding.message}"
            self._doubt(kind, replace(finding, message=message, verdict=None), program)
        else:
            message = f"a real compile of this program cannot be judged, but {finding.message}"
            self._doubt(kind, not_checked(message), program)

    def _judge_compiled(self, program: Program) -> None:
        """A lowering has no effect until code is generated."""
        if not self._is_reached(program):
            self._why_no_run = "a real compile of its programs does not reach it"
            return
        with compiled(self._pattern, program, self._plan.options) as code:
            faults, ignored = [], {*self._ignored, Kind.STRIDES}
            while shown := fault_in(judged := code.judge(program, ignored)):
                if self._is_wanted(shown.kind, program):
                    faults.append((*code.showing(program, shown, ignored), set(ignored)))
                if shown.kind not in _HIDING:
                    break
                ignored.add(shown.kind)
        for witness, shown, ignored in faults:
            if self._needs_pattern(witness, shown, ignored):
                self._report_compiled(shown, witness, program, None)
        if judged.verdict.clean:
            self._ran(program)
        else:
            why = next(finding.message for finding in judged.findings if finding.verdict)
            self._why_no_run = f"its compiled programs cannot be judged: {why}"

    def _needs_pattern(self, program: Program, finding: Finding, ignored: set[Kind]) -> bool:
        """False if the compile is wrong in the same way with the pattern switched off."""
        with compiled(self._pattern, program, self._plan.options, with_pattern=False) as code:
            control = fault_in(code.judge(program, ignored))
        return control is None or control.kind != finding.kind

    def _report_compiled(
        self, finding: Finding, program: Program, original: Program, step: Step | None
    ) -> None:
        finding.message = f"under torch.compile, {finding.message}"
        show_program(finding, program, self._job())
        self._step.notes += reproducers.for_a_compile(
            finding, program, self._pattern, self._plan.folder
        )
        self._report(finding, original, step)

    def _report(self, finding: Finding, original: Program, step: Step | None) -> None:
        self._attempts[_key(finding.kind, original)] = _MOST_CONFIRMATIONS
        self._ignored |= {finding.kind} & set(_HIDING)
        self._step.diff = self._step.diff or (step.diff if step else None)
        self._step.add(finding)

    def _doubt(self, kind: Kind, finding: Finding, program: Program) -> None:
        show_program(finding, program, self._job())
        known = self._doubts.get(kind)
        if known is None or (finding.verdict and not known.verdict):
            self._doubts[kind] = finding


def _grown(program: Program) -> Iterator[Program]:
    """Guessed programs are tiny, and a replacement may be right only within one tile."""
    for old in sizes_in(program)[:_SIZES_TO_GROW]:
        for new in _LARGER_SIZES:
            with suppress(TooLarge):
                grown = resized(program, {old: new}, f"size {old} is {new}", only_shapes=True)
                if all(tensor.numel() <= _MOST_GROWN_ELEMENTS for tensor in grown.tensors):
                    yield grown
                    break


def _key(kind: Kind, program: Program) -> Hashable:
    """Integer inputs, casts to integers and reordered lists each have their own wrong values."""

    def has_integers(values: Any) -> bool:
        return any(not t.is_floating_point() and t.dtype != torch.bool for t in tensors_in(values))

    if kind != Kind.VALUE:
        return kind
    integers = has_integers(program.tensors), has_integers(list(program.values.values()))
    return *integers, reorders_pieces(graph_of(program).graph)

"""Run a reference and a candidate on each trial, and turn differences into findings."""

import gc
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from vkpass import kernels
from vkpass.compat.core import is_out_of_memory
from vkpass.numeric.comparing import structure
from vkpass.numeric.comparing.attribution import attribute
from vkpass.numeric.comparing.counterexample import counterexample, locate
from vkpass.numeric.comparing.faults import JudgedRun
from vkpass.numeric.comparing.layer_errors import error_by_layer
from vkpass.numeric.comparing.metrics import Fault
from vkpass.numeric.comparing.paired_run import Pair, is_large
from vkpass.numeric.comparing.severity import Severity
from vkpass.numeric.elements import comparable
from vkpass.numeric.evidence import Evidence
from vkpass.numeric.inputs.drawing import is_float
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.inputs.trials import Trial, Trials
from vkpass.numeric.races import new_race
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.poison import POISONS
from vkpass.numeric.running.subjects import Subject
from vkpass.numeric.settings import Settings
from vkpass.numeric.state import with_state
from vkpass.numeric.tuning import under_each_config
from vkpass.ops.effects import is_check
from vkpass.ops.framework import FRAMEWORK
from vkpass.ops.origin import nearest_source_line
from vkpass.results import (
    Counterexample,
    Finding,
    KernelFault,
    Kind,
    Label,
    Role,
    Undecidable,
    Verdict,
    brief,
    new_findings,
    not_checked,
    of_new_kinds,
)
from vkpass.values.example import Example
from vkpass.values.seeds import random_state_kept
from vkpass.values.tensors import is_strided, is_uniform, same_bits, tensors_in

_NUMERIC = (Kind.VALUE, Kind.PRECISION, Kind.BITS)

_NO_RANGE = (
    "max_error holds over the range of the given inputs, but each holds a single value: give "
    "realistic inputs, or domains"
)
ONLY_EMPTY_RESULTS = (
    "nothing was compared, as all inputs or all results are empty: give inputs that have elements"
)


def examine(
    reference: Subject, candidate: Subject, example: Example, settings: Settings
) -> Evidence:
    """Run the trials of the budget until one refutes. `example` must hold real tensors."""

    def once(example: Example, settings: Settings) -> Evidence:
        pair = Pair(reference, candidate, example)
        return under_each_config(
            lambda names: _Examination(pair, settings.with_trials(names)).run(),
            settings.budget.trials,
        )

    if settings.lossy:
        # A lossy pass is fitted to the weights, and a scale that it computes spreads any NaN.
        example = replace(example, pinned=example.pinned | example.weights)
        trials = [kind for kind in settings.budget.trials if kind != TrialKind.SPECIALS]
        settings = settings.with_trials(trials)
    with random_state_kept(), kernels.cpu_triton():
        evidence = with_state(once, (reference, candidate), example, settings)
    is_redrawn = settings.lossy and TrialKind.REDRAWN in settings.budget.trials
    if is_redrawn and evidence.clean and _has_no_range(example):
        evidence.findings.append(not_checked(_NO_RANGE))
    return evidence


def _has_no_range(example: Example) -> bool:
    """True if fresh inputs from the range of the given ones would all be the given ones."""
    arguments = [v for i, v in enumerate(example.values) if i not in example.weights]
    tensors = [value for value in arguments if is_strided(value) and value.numel() > 1]
    return bool(tensors) and not example.domains and all(map(is_uniform, tensors))


class _Examination:
    """The trials of one pair, under one autotune config."""

    def __init__(self, pair: Pair, settings: Settings) -> None:
        self.pair, self.settings, self.evidence = pair, settings, Evidence()
        self.contract = settings.contract
        subjects = pair.reference, pair.candidate
        self._trials = Trials(pair.example, settings.seed, subjects, in_range=settings.lossy)
        self._lossiest: Trial | None = None
        self._informative = self._nonempty = self._resized = self._ran_in_float64 = False
        self._ran_opaque_ops = self._launched = False
        self._referenced: set[str] = set()
        self._always_tied: set[Label] | None = None
        self._known_violations: set[tuple[str, str]] = set()

    def run(self) -> Evidence:
        example, evidence = self.pair.example, self.evidence
        try:
            self._run_trials()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            message = (
                f"memory ran out after {len(evidence.runs)} trials: use smaller inputs, or a "
                "machine with more memory"
            )
            self._undecided(message)
        if self._referenced:
            ops = ", ".join(sorted(self._referenced))
            self._note(f"run through a reference implementation, and not its kernel: {ops}")
        device = next((t.device.type for t in tensors_in(example.values) if not t.is_cpu), "cpu")
        interpreted = device == "cpu" and self._launched
        evidence.device = "cpu, Triton interpreted" if interpreted else device
        return evidence

    def _run_trials(self) -> None:
        pair, settings = self.pair, self.settings
        wanted = self._trials.of(settings.budget.trials, settings.contract.new_guards)
        for number, trial in enumerate(wanted):
            if not self._run_trial(trial, POISONS[number % 2]) or self.evidence.refuted:
                break
            # An exception or a closure can keep a finished run's tensors in a cycle.
            if is_large(pair.example.values):
                gc.collect()
        else:
            self._check_coverage()
        if self._lossiest and self.evidence.error:
            values, conditions = self._lossiest.draw(0), Conditions(settings.seed)
            self.evidence.error_by_layer = error_by_layer(pair, values, conditions)
        if self._ran_in_float64 and self._ran_opaque_ops:
            # An op may keep state, which a float64 run must not be the last to touch.
            pair.reference.run(pair.example.values, Conditions(settings.seed))

    def _run_trial(self, trial: Trial, poison: int) -> bool:
        conditions = Conditions(self.settings.seed, poison, trial.audit)
        run = JudgedRun(self.pair, trial.draw(0), conditions, self.settings.criterion)
        # Large integers may be sizes, and then the inputs are simply not valid for the original.
        error = run.expected.error or run.actual.error
        invalid = run.expected.error is not None and trial.kind == TrialKind.LARGE_INTEGERS
        if error is not None and is_out_of_memory(error) and not invalid:
            raise error
        going_on = self._record(trial, run)
        if self.settings.lossy and run.expected.error is None and run.actual.error is None:
            reached = max(run.errors.values(), default=0.0)
            if self.evidence.error is None or reached > self.evidence.error:
                self.evidence.error, self._lossiest = reached, trial
        self._ran_in_float64 |= run.widened
        self._note(*run.limits())
        # Drawn indices could repeat where the user's never do.
        if trial.kind == TrialKind.GIVEN and run.actual.launched and self.evidence.clean:
            self._look_for_races(trial, run)
        return going_on

    def _look_for_races(self, trial: Trial, run: JudgedRun) -> None:
        on_cpu = all(tensor.is_cpu for tensor in tensors_in(run.values))
        if not on_cpu or run.actual.error or Kind.RACE in self.contract.ignore:
            return
        if finding := new_race(run, self.settings.criterion):
            finding.counterexample = self._counterexample(trial, run)
            self.evidence.findings.append(self.settings.declarations.waived(finding))

    def _record(self, trial: Trial, run: JudgedRun) -> bool:
        """Record what one trial shows. False if further trials would be of no use."""
        expected, actual = run.expected, run.actual
        self._ran_opaque_ops |= bool(expected.opaque or actual.opaque)
        self._launched |= expected.launched or actual.launched
        if expected.error is not None:
            if trial.kind == TrialKind.GIVEN:
                self._reference_failed(trial, run)
            elif actual.error is None and expected.node and is_check(expected.node.target):
                message = f"it no longer raises where the original does: {brief(expected.error)}"
                node, source = expected.node.name, nearest_source_line(expected.node)
                self._report(Finding(Kind.EXCEPTION, message, node=node, source=source), trial, run)
            return trial.kind != TrialKind.GIVEN  # otherwise the drawn inputs were not valid
        if trial.kind in (TrialKind.GIVEN, TrialKind.REDRAWN):
            # Aliasing is left out: an op of the original may return a table that it keeps.
            violations = [f for f in expected.audit.values() if f.kind != Kind.ALIASING]
            self._inherit(trial, run, *violations)
            self._known_violations.update(expected.audit)
        elif expected.audit.keys() - self._known_violations:
            return True  # the original breaks a schema on these inputs, so they are not valid
        if trial.kind == TrialKind.GIVEN:
            self._trials.seen.learn(expected, actual)
        if actual.error is not None and (reason := _obstacle(actual.error)):
            self._undecided(reason, actual)
            return False
        for finding in self._differences(trial, run):
            self._report(finding, trial, run)
            if self.evidence.refuted:
                break
        if actual.error is None:
            self.evidence.runs.append(trial.name)
            self._resized |= trial.resized
            self._informative = self._informative or _has_finite_result(run)
            self._nonempty = self._nonempty or not _has_only_empty_results(run)
        self._referenced |= expected.referenced | actual.referenced
        return True

    def _differences(self, trial: Trial, run: JudgedRun) -> Iterator[Finding]:
        expected, actual, example = run.expected, run.actual, self.pair.example
        if actual.error is not None:
            yield _failure(actual.error)
            return
        mismatches = [
            *structure.layout_mismatches(*run.seen, may_pad=self.contract.may_pad),
            *structure.aliasing_mismatches(
                expected, actual, example, self.contract.internal_outputs
            ),
        ]
        # A wrong shape or a broken schema explains a wrong value, so it is reported first.
        late = [m for m in mismatches if m.kind in (Kind.STRIDES, Kind.ALIASING)]
        yield from (self._from_mismatch(m, trial, run) for m in mismatches if m not in late)
        yield from (finding for key, finding in actual.audit.items() if key not in expected.audit)
        effects = structure.effect_mismatches(expected, actual)
        yield from (self._from_mismatch(mismatch, trial, run) for mismatch in effects)
        drew_random = expected.drew_random or actual.drew_random
        if drew_random and Kind.RANDOM_STREAM in self.contract.ignore:
            message = "the two sides draw different random numbers, so values were not compared"
            yield Finding(Kind.NOT_CHECKED, message, verdict=None)
        else:
            yield from self._value_differences(trial, run)
        yield from (self._from_mismatch(mismatch, trial, run) for mismatch in late)
        for name, how in actual.stale.items():
            if trial.kind == TrialKind.GIVEN and name not in expected.stale:
                yield Finding(Kind.STALE_METADATA, f'meta["val"] {how}', verdict=None, node=name)

    def _value_differences(self, trial: Trial, run: JudgedRun) -> Iterator[Finding]:
        severity = Severity(run, trial)
        for label, unpromised in run.unpromised_orders() if trial.finite else ():
            yield self._from_fault(label, unpromised, trial, run)
        for label in run.unequal:
            fault = run.fault(label, trial)
            if run.leaves_undefined(label) and label not in self.contract.internal_outputs:
                message = f"{label} depends on memory that nobody wrote, even in the original"
                identity = Kind.UNINITIALISED, label
                finding = Finding(Kind.UNINITIALISED, message, Verdict.UNKNOWN, identity=identity)
                self._inherit(trial, run, finding)
            may_keep_state = trial.kind == TrialKind.GIVEN and run.expected.opaque
            if (fault or may_keep_state) and run.reference_is_erratic(label, trial):
                if trial.kind in (TrialKind.GIVEN, TrialKind.REDRAWN):
                    message = f"{label} changes from one run of the original to the next"
                    yield Finding(Kind.NONDETERMINISM, message, Verdict.UNKNOWN)
            elif fault:
                for graded, shown_by in severity.grade(label, fault):
                    yield self._from_fault(label, graded, trial, shown_by)
        if trial.finite and (trial.kind == TrialKind.LARGE_INTEGERS or not trial.extreme):
            tied = run.mostly_tied
            self._always_tied = tied if self._always_tied is None else self._always_tied & tied

    def _counterexample(self, trial: Trial, run: JudgedRun) -> Counterexample:
        found = counterexample(trial.name, self.settings.seed, self.pair.example.names, run.values)
        found.trial_kind = trial.kind
        return found

    def _from_mismatch(self, mismatch: structure.Mismatch, trial: Trial, run: JudgedRun) -> Finding:
        example = self._counterexample(trial, run)
        example.point_at(mismatch.label)
        return Finding(mismatch.kind, mismatch.message, counterexample=example)

    def _from_fault(self, label: Label, fault: Fault, trial: Trial, run: JudgedRun) -> Finding:
        kind = fault.kind
        if kind in _NUMERIC and label.role is Role.GRADIENT:
            kind = Kind.GRADIENT
        elif kind in _NUMERIC and label.is_side_effect:
            kind = Kind.MUTATION
        example = self._counterexample(trial, run)
        locate(example, label, run.seen[0][label], run.seen[1][label], fault.error)
        example.in_float64 = fault.in_float64
        return Finding(kind, f"{label} {fault.message}", fault.verdict, counterexample=example)

    def _report(self, finding: Finding, trial: Trial, run: JudgedRun) -> None:
        findings = self.evidence.findings
        if finding.kind in self.contract.ignore or not of_new_kinds([finding], findings):
            return
        if finding.verdict == Verdict.REFUTED:
            finding.counterexample = finding.counterexample or self._counterexample(trial, run)
            attribute(finding, run)
            if trial.broken_guard is not None:
                finding.kind = Kind.PINNED_SIZE
                finding.message += f"; the pass assumed {trial.broken_guard}"
        findings += of_new_kinds([self.settings.declarations.waived(finding)], findings)

    def _inherit(self, trial: Trial, run: JudgedRun, *findings: Finding) -> None:
        for finding in new_findings(findings, self.evidence.inherited):
            finding.counterexample = self._counterexample(trial, run)
            self.evidence.inherited.append(self.settings.declarations.waived(finding))

    def _reference_failed(self, trial: Trial, run: JudgedRun) -> None:
        error = run.expected.error
        assert error is not None
        if isinstance(error, KernelFault):
            self._inherit(trial, run, _failure(error))
        reason = _obstacle(error) or brief(error)
        self._undecided(f"the original cannot run here: {reason}", run.expected)

    def _undecided(self, message: str, outcome: Outcome | None = None) -> None:
        node = outcome.node.name if outcome and outcome.node else None
        self.evidence.findings.append(Finding(Kind.NOT_CHECKED, message, Verdict.UNKNOWN, node))

    def _check_coverage(self) -> None:
        for reason in self._trials.seen.unreached:
            self._undecided(reason)
        for label in sorted(self._always_tied or (), key=str):
            message = (
                f"{label} differs, but mostly where the order of ties decides it: sort with "
                "stable=True on both sides, or give inputs with fewer ties"
            )
            self._undecided(message)
        if not self._informative:
            reason = "no run gave a finite result" if self.evidence.runs else "no run finished"
            self._undecided(f"nothing was compared: {reason}")
        elif not self._nonempty:
            self.evidence.empty = True
            if not self.contract.may_be_empty:
                self._undecided(ONLY_EMPTY_RESULTS)
        sizes, wanted = self.pair.example.sizes, self.settings.budget.trials
        if sizes and sizes.symbols and TrialKind.SIZES in wanted and not self._resized:
            message = "only the traced sizes were run: no other value that was tried is valid"
            self.evidence.findings.append(Finding(Kind.NOT_CHECKED, message, verdict=None))

    def _note(self, *notes: str) -> None:
        self.evidence.notes += [note for note in notes if note not in self.evidence.notes]


def _obstacle(error: Exception) -> str | None:
    """Why a run could not be made here, if the error is no fault of the program."""
    return str(error) if isinstance(error, Undecidable) else FRAMEWORK.reason_it_cannot_run(error)


def _failure(error: Exception) -> Finding:
    if isinstance(error, KernelFault):
        return Finding(error.kind, str(error), source=error.source)
    return Finding(Kind.EXCEPTION, f"it raises where the original does not: {brief(error)}")


def _has_only_empty_results(run: JudgedRun) -> bool:
    """An input counts as a result only if the run changed it."""
    expected, given = run.expected, list(tensors_in(run.values))
    if given and not any(t.numel() for t in given):
        return True  # a sum over no elements is the same whatever is summed
    results = list(tensors_in([expected.outputs, structure.stateful_arguments(expected)]))
    tensors = [*results, *given]
    if any(t.numel() for t in results) or all(t.numel() for t in tensors):
        return False
    inputs = zip(given, tensors_in(expected.inputs), strict=False)
    return all(same_bits(before, after) for before, after in inputs)


def _has_finite_result(run: JudgedRun) -> bool:
    """False if every result is NaN or infinite, which any two programs could agree on."""
    if not any(map(is_float, run.values)):
        return True  # an infinity is then the program's own constant
    results = [value for label, value in run.seen[0].items() if label in run.expected.outputs]
    floats = [v for v in results if isinstance(v, Tensor) and v.is_floating_point() and v.numel()]
    return not floats or any(bool(comparable(tensor).isfinite().any()) for tensor in floats)

"""`verify_rewrite`: the diff, the proof and the hard inputs for a pair of programs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from vkpass import kernels
from vkpass.capture.calling import name_of
from vkpass.capture.declared_sizes import DeclaredSizes
from vkpass.checks.compare.sides import Sides
from vkpass.checks.rewrite.graphs import TracedPair, traced_pair
from vkpass.differ import Count
from vkpass.judging import methods
from vkpass.judging.costs import add_costs
from vkpass.judging.effects import used_declarations
from vkpass.judging.judge import Judge
from vkpass.judging.passes import checked_expectations, say_how_to_reproduce
from vkpass.judging.whole_model import compare_with_model
from vkpass.numeric.harness import examine
from vkpass.numeric.inputs.recipes import ALL_TRIALS, TrialKind
from vkpass.numeric.settings import Settings
from vkpass.ops.declarations import Domain, InputName, State
from vkpass.options import Options
from vkpass.results import (
    Finding,
    Kind,
    Report,
    Step,
    Undecidable,
    UsageError,
    Verdict,
    new_findings,
    not_checked,
    of_new_kinds,
    progress,
)
from vkpass.values.seeds import random_state_kept


@progress.shown()
def verify_rewrite(
    before: Any,
    after: Any,
    args: Sequence[Any],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic: bool = False,
    backward: bool | None = None,
    exact: bool = False,
    require_proof: bool = False,
    max_error: float | None = None,
    expect: Iterable[Count] = (),
    seed: int = 0,
    donated: Iterable[InputName] = (),
    domains: Mapping[InputName, Domain] | None = None,
    stateful: Iterable[Any] = (),
    state: State = (),
    references: Mapping[Any, Callable[..., Any]] | None = None,
    waive: Mapping[str, str] | Iterable[str] | None = None,
) -> Report:
    """Give one verdict on replacing `before` by `after`: functions, modules or exported programs.

    Both are traced to aten ops, and the graphs are judged as if a pass had made one from the other.
    Programs that cannot be traced are only run. docs/how-to/rewrites.md describes the options.
    """
    if before is after:
        raise UsageError(
            "before and after are the same object; give a tool that works in place a "
            "copy.deepcopy of the model"
        )
    options = Options.checked(
        args,
        kwargs,
        dynamic=dynamic,
        backward=backward,
        exact=exact,
        require_proof=require_proof,
        max_error=max_error,
        seed=seed,
        donated=donated,
        domains=domains,
        stateful=stateful,
        state=state,
        references=references,
        waive=waive,
    )
    expectations, name = checked_expectations(expect), f"{name_of(before)} to {name_of(after)}"
    shown = {key: value for key, value in options.shown().items() if key != "stage"}
    report = Report("verify_rewrite", name_of(before), options=shown, seed=seed)
    programs = _callable("before", before), _callable("after", after)
    sides = Sides(*programs, args, kwargs, options.declarations, backward)
    with random_state_kept(), kernels.cpu_triton():
        try:
            with traced_pair(name, sides, args, kwargs, options) as pair:
                _judge_graphs(report, pair, sides, options)
        except Undecidable as reason:
            if expectations:
                raise UsageError(f"expect needs two graphs, but {reason}") from None
            if DeclaredSizes.of(sides.models[0], args, kwargs or {}):
                options = replace(options, dynamic=True)
            _judge_calls(report, name, sides, options, str(reason))
    (step,) = report.steps
    if sides.has_gradients and sides.frozen and step.verdict.clean:
        step.add(not_checked(f"after no longer trains {', '.join(sides.frozen[:4])}"))
    # Neither proof covers gradients, nor what the runs of the programs themselves have found.
    step.equal_over_reals &= step.verdict == Verdict.TESTED and not sides.has_gradients
    methods.require_proof(step, Settings(options))
    if step.verdict != Verdict.PROVED and not step.equal_over_reals:
        step.assumptions.clear()
    report.expectations = [each.check([step.before], [step.after]) for each in expectations]
    report.declarations = used_declarations(options.declarations, report).lines()
    say_how_to_reproduce(report)
    return report


def _callable(role: str, program: Any) -> Any:
    if isinstance(program, ExportedProgram):
        return program.module()
    if not callable(program):
        raise UsageError(
            f"{role} should be a function, a module or an ExportedProgram, not {program!r}"
        )
    return program


def _judge_graphs(report: Report, pair: TracedPair, sides: Sides, options: Options) -> None:
    judge = Judge(Settings(options))
    step = judge(pair.edit, pair.example)
    if pair.edit.new_guards and step.verdict.clean:
        # A pass leaves one graph for all sizes, but a program may branch to other code.
        guards = ", ".join(map(str, pair.edit.new_guards))
        message = f"after was traced only where {guards}; verify the other sizes separately"
        step.findings = [finding for finding in step.findings if finding.kind != Kind.NEW_GUARD]
        step.add(options.declarations.waived(Finding(Kind.NEW_GUARD, message, Verdict.UNKNOWN)))
    add_costs(step)
    report.steps = [step]
    report.findings += judge.inherited
    if not sides.example.has_data:
        report.notes.append("with no weights, those of the same name were taken to be equal")
        if sides.has_gradients:
            step.add(not_checked("gradients cannot be compared on the meta device"))
        return
    for capture in pair.captures:
        differences = compare_with_model(capture, options, final=False)
        report.findings += new_findings(differences, report.all_findings)
    # A trace shows neither the gradients nor what a call does to Python objects.
    if step.verdict.clean:
        _run_calls(report, sides, options, ALL_TRIALS if sides.has_gradients else [TrialKind.GIVEN])
    if sides.has_gradients and step.verdict == Verdict.PROVED:
        step.verdict = Verdict.TESTED


def _judge_calls(report: Report, name: str, sides: Sides, options: Options, reason: str) -> None:
    """Decide without graphs, for this `reason`."""
    step = Step(name, Verdict.TESTED)
    report.steps = [step]
    if not sides.example.has_data:
        step.add(not_checked(reason))
        return
    step.notes.append(f"the programs were only run, with no diff and no proof: {reason}")
    _run_calls(report, sides, options, ALL_TRIALS)
    if options.dynamic:
        step.add(not_checked("dynamic sizes need two graphs, so only the given sizes were run"))


def _run_calls(report: Report, sides: Sides, options: Options, trials: Sequence[TrialKind]) -> None:
    (step,), settings = report.steps, Settings(replace(options, dynamic=False)).with_trials(trials)
    evidence = examine(sides.reference, sides.candidate, sides.example, settings)
    step.add(*of_new_kinds(evidence.findings, step.findings))
    step.runs += [run for run in evidence.runs if run not in step.runs]
    step.notes += [note for note in evidence.notes if note not in step.notes]
    evidence.report_error(step)
    step.device = step.device or evidence.device
    report.findings += new_findings(evidence.inherited, report.all_findings)

"""Judge the passes on one program: quickly with `probe`, or in full with `confirm`."""

import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.fx import Graph

from vkpass import kernels
from vkpass.capture.calling import resolve_passes
from vkpass.capture.dynamo import PostGrad, PostGradWithoutDynamo
from vkpass.judging.passes import judge_capture, judge_passes
from vkpass.judging.trace import captured
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.settings import Budget, Settings
from vkpass.options import Options
from vkpass.programs.coverage import Line, TracedPass
from vkpass.programs.job import Job
from vkpass.programs.printing import call_behind, function_of, module_of
from vkpass.programs.program import Program
from vkpass.programs.running import Invalid, run
from vkpass.programs.slots import is_opaque
from vkpass.results import Kind, Report, Step, Undecidable, UsageError, Verdict
from vkpass.values.tensors import by_storage, same_bits

OWN_VALUES = Budget(trials=(TrialKind.GIVEN, TrialKind.SIZES))
"""Run a program on its own inputs, and if its sizes are dynamic, on resized ones."""

_MOST_KERNEL_INSTANCES = 128
"""Interpreting a launch takes milliseconds for each point of its grid, in every trial."""


@dataclass(frozen=True)
class Symptom:
    """Two programs show the same finding if their symptoms are equal."""

    step: str
    kind: Kind
    verdict: Verdict
    raised_at: str | None = None


@dataclass(frozen=True)
class ProbePlan:
    """How a program is probed."""

    budget: Budget = field(default_factory=Budget)
    with_passes: bool = True
    """If False, judge a harmless pass instead, to see what the program itself causes."""
    most_elements: float = math.inf
    """A program with a larger tensor is not valid."""
    large_elements: float = math.inf
    """With a larger tensor, a program whose kernels are slow to interpret gets `OWN_VALUES`."""


@dataclass
class Probe:
    program: Program | None = None
    """The program as it ran, with its values and touched calls. None if it is not valid."""
    why_invalid: str = ""
    judged: list[str] = field(default_factory=list)
    """The steps that fired and got a verdict."""
    proved: bool = False
    """True if some step was proved."""
    undecided: str | None = None
    """Why some step got the verdict `unknown`."""
    symptoms: list[Symptom] = field(default_factory=list)
    reached: set[Any] = field(default_factory=set)
    """The coverage: the lines of the passes that ran, and the ops that they added and removed."""
    too_slow: bool = False
    """True if it got only `OWN_VALUES`, because its kernels are slow to interpret."""
    seconds: float = 0.0


@dataclass
class Confirmation:
    report: dict[str, Any]
    """From `Report.to_dict`."""
    witnesses: dict[Symptom, dict[str, Any]]
    """For each symptom, the inputs that showed it, by name."""


def symptoms_in(report: Report) -> dict[Symptom, tuple[Step, Any]]:
    found = {}
    for step in report.steps:
        for finding in step.findings:
            if finding.verdict in (Verdict.REFUTED, Verdict.CRASHED):
                place = finding.source if finding.kind == Kind.PASS_RAISED else None
                symptom = Symptom(step.name, finding.kind, finding.verdict, place)
                found[symptom] = step, finding
    return found


def probe(job: Job, program: Program, plan: ProbePlan) -> Probe:
    """Judge quickly, to guide the search and the shrinker. A failure still needs `confirm`."""
    try:
        program = run(program, job.options.declarations, plan.most_elements)
        if program.changes and not program.reads_an_input:
            raise Invalid("no call that reads an input is left")
    except Invalid as error:
        return Probe(why_invalid=str(error))
    if program.most_elements > plan.large_elements:
        with kernels.recorded_launches() as launches:
            first = _probe(job, program, replace(plan, budget=OWN_VALUES))
        # Counting, unlike timing, lets a seed repeat.
        instances = sum(math.prod(launch.grid) for launch in launches if launch.interpreted)
        if instances > _MOST_KERNEL_INSTANCES:
            return replace(first, too_slow=True)
    return _probe(job, program, plan)


def _probe(job: Job, program: Program, plan: ProbePlan) -> Probe:
    lines: set[Line] = set()
    members = job.passes if plan.with_passes else resolve_passes([harmless_pass])
    passes = [TracedPass(**vars(member), lines=lines) for member in members]
    try:
        report = _judged(job, program, passes, plan)
    except (UsageError, Undecidable) as error:
        return Probe(why_invalid=str(error))
    if reasons := [finding.message for finding in report.findings if finding.verdict]:
        control = replace(plan, with_passes=False)
        if not (plan.with_passes and _probe(job, program, control).program):
            return Probe(why_invalid=reasons[0])
        _blame_the_passes(job, report)
    undecided = (f for step in report.steps for f in step.findings if f.verdict == Verdict.UNKNOWN)
    why = next((finding.message for finding in undecided), None)
    if not plan.with_passes:
        return Probe(program, undecided=why)
    result = Probe(symptoms=list(symptoms_in(report)), reached=set(lines), undecided=why)
    touched = set()
    for step in report.steps:
        result.proved |= step.verdict == Verdict.PROVED
        if step.verdict not in (Verdict.UNCHANGED, Verdict.UNKNOWN):
            result.judged.append(step.name)
        if step.diff:
            result.reached.add((step.name, *step.diff.delta.items()))
            touched |= _touched_calls(step)
    calls = [replace(c, touched=c.touched or at in touched) for at, c in enumerate(program.calls)]
    result.program = replace(program, calls=tuple(calls))
    return result


def _blame_the_passes(job: Job, report: Report) -> None:
    """Move findings about the whole program into a step, since only the passes cause them."""
    if findings := [finding for finding in report.findings if finding.verdict]:
        report.steps.append(Step(job.name, Verdict.TESTED))
        report.steps[-1].add(*findings)
        report.findings = [finding for finding in report.findings if not finding.verdict]


def _judged(job: Job, program: Program, passes: list[Any], plan: ProbePlan) -> Report:
    options, report = job.options_for(program), Report("fuzz")
    if _can_skip_dynamo(options, program):
        options = replace(options, stage=PostGradWithoutDynamo(module_of(program)))
    # With no AOTAutograd wrapper, a final comparison with the model would only repeat the steps.
    final = options.backward or options.stage.uses_dynamo
    with captured(function_of(program), program.tensors, passes, options) as capture:
        judge_capture(report, capture, Settings(options, budget=plan.budget), final=final)
    return report


def _can_skip_dynamo(options: Options, program: Program) -> bool:
    """True if Dynamo would do nothing but copy the calls into a graph."""
    plain = all(":" not in call.op and call.stem != "size" for call in program.calls)
    apart = len(by_storage(program.tensors)) == len(program.tensors)
    tensors = all(isinstance(program.values[name], Tensor) for name in program.outputs)
    static_inference = not (options.dynamic or options.backward)
    return isinstance(options.stage, PostGrad) and static_inference and plain and apart and tensors


def _touched_calls(step: Step) -> set[int]:
    assert step.diff is not None
    nodes = {node.name: node for node in step.before.graph.nodes}
    names = []
    for hunk in step.diff.hunks:
        names += [view.name for view in hunk.before] or [n for v in hunk.after for n in v.inputs]
    found = (call_behind(nodes[name]) for name in names if name in nodes)
    return {at for at in found if at is not None}


def confirm(job: Job, program: Program) -> Confirmation | None:
    """Run `verify` on the printed source. Return None if it fails without the passes too."""
    function, options = function_of(program), job.options_for(program)
    try:
        # An op that keeps state can make a graph differ from its own copy.
        if not judge_passes(function, program.tensors, [harmless_pass], options).verdict.clean:
            return None
        report = judge_passes(function, program.tensors, job.passes, options, allow_unchanged=True)
    except (UsageError, Undecidable):
        return None
    _blame_the_passes(job, report)
    witnesses = {}
    for symptom, (_, finding) in symptoms_in(report).items():
        if (example := finding.counterexample) and example.names:
            # Outside state comes last in `names`, and has no entry in `inputs`.
            witnesses[symptom] = dict(zip(example.names, example.inputs, strict=False))
    return Confirmation(report.to_dict(), witnesses)


def harmless_pass(graph: Graph) -> None:
    """Replace the first output `x` with `[x][0]`. This change is live, so it gets judged."""
    output = graph.output_node()
    for node in output.all_input_nodes[:1]:
        with graph.inserting_before(output):
            same = graph.call_function(operator.getitem, ([node], 0))
        same.meta.update(node.meta)
        output.replace_input_with(node, same)


class StateLeakCheck:
    """Notices that a program has changed state which the user's ops keep between calls."""

    def __init__(self, original: Program | None) -> None:
        self._original = original if original and any(map(is_opaque, original.calls)) else None
        self._first: list[Any] | None = None

    def is_clean(self, job: Job) -> bool:
        """Check that the original gives the same results as last time. This resets its state."""
        if self._original is None:
            return True
        try:
            values = run(self._original, job.options.declarations).values
            now = [values.get(name) for name in self._original.outputs]
        except Invalid:
            now = []
        first, self._first = self._first, now
        return first is None or (len(first) == len(now) and all(map(_same, first, now)))


def _same(left: Any, right: Any) -> bool:
    tensors = isinstance(left, Tensor) and isinstance(right, Tensor)
    return same_bits(left, right) if tensors else left is right or repr(left) == repr(right)

"""Trace a model, run the passes on its graphs, and judge each step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from vkpass.capture.calling import NamedPass, name_of, resolve_passes
from vkpass.capture.capturing import Capture
from vkpass.capture.editing import Edit, History
from vkpass.capture.invocation import differentiable
from vkpass.differ import Count
from vkpass.judging import peers
from vkpass.judging.costs import add_costs
from vkpass.judging.effects import used_declarations
from vkpass.judging.judge import Judge
from vkpass.judging.trace import captured
from vkpass.judging.whole_model import compare_with_model
from vkpass.judging.why_not import why_not
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.observers import SubgraphInputs
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.numeric.settings import Contract, Settings
from vkpass.ops.declarations import Declarations
from vkpass.options import Options
from vkpass.results import Report, UsageError, Verdict, new_findings
from vkpass.results.progress import announce
from vkpass.values.example import Example

_TRACED_AGAIN = (
    'the model was traced again, which replaces its submodules and ops; with stage="given" the '
    "pass gets its graph as it is"
)


def judge_passes(
    model: Any,
    args: Sequence[Any],
    passes: Any,
    options: Options,
    *,
    kwargs: Mapping[str, Any] | None = None,
    expect: Iterable[Count] = (),
    allow_unchanged: bool | Iterable[str] = False,
    contract: Contract | None = None,
) -> Report:
    """The report of `verify`, before any counterexample is shrunk."""
    members = resolve_passes(passes)
    if not members:
        raise UsageError("passes is empty, so there is nothing to verify")
    expectations = checked_expectations(expect)
    must_fire = passes_that_must_fire(members, allow_unchanged)
    report = Report(
        "verify", name_of(model), must_fire=must_fire, options=options.shown(), seed=options.seed
    )
    with captured(model, args, members, options, kwargs=kwargs) as result:
        judge_capture(report, result, Settings(options, contract or Contract()))
    for step in report.steps:
        add_costs(step)
    before = [graph.history.untouched for graph in result.graphs]
    after = [graph.history.final for graph in result.graphs]
    report.expectations = [expectation.check(before, after) for expectation in expectations]
    report.declarations = used_declarations(options.declarations, report).lines()
    say_how_to_reproduce(report)
    return report


def judge_capture(
    report: Report, capture: Capture, settings: Settings, *, final: bool = True
) -> None:
    """Add a step for each edit, and the comparison with the uncompiled model.

    Without `final`, that comparison leaves out the graphs that the last pass made.
    """
    gradients = capture.backward and capture.stage.before_autograd
    judge = Judge(settings.with_contract(gradients=gradients))
    work = [
        pair
        for graph in capture.graphs
        for pair in _edits(graph.history, graph.example, settings.declarations)
    ]
    steps = []
    for done, (edit, example) in enumerate(work):
        announce(f"judging {edit.name} on {edit.graph}", done, len(work))
        steps.append(judge(edit, example))
    report.steps += steps
    traced_again = capture.stage.traces and isinstance(capture.invocation.model, GraphModule)
    never_fired = report.never_fired  # a pass manager's steps are named "manager: member"
    for step, (edit, _example) in zip(steps, work, strict=True):
        if step.name.partition(": ")[0] in never_fired or step.name in never_fired:
            step.notes += why_not(edit) + [_TRACED_AGAIN] * traced_again
    report.notes += capture.notes
    if not (capture.backward or capture.calls_autograd) and _asks_for_gradients(capture):
        report.notes.append("gradients were not compared; backward=True does that")
    if not capture.graphs:
        report.notes.append("Dynamo found no tensor operation to compile, so no pass ran")
    elif not capture.example.has_data:
        report.notes.append("with no weights, nothing is compared with the uncompiled model")
    elif peers.would_send(capture, settings.declarations):
        report.notes.append("the model has collectives, so it was not run for a comparison")
    else:
        announce("comparing with the uncompiled model", len(work), len(work))
        # After a refuted step, the final graph would only show the same fault again.
        final &= report.verdict != Verdict.REFUTED and any(edit.fired for edit, _ in work)
        report.findings += compare_with_model(capture, settings.options, final=final)
    report.findings += new_findings(judge.inherited, report.all_findings)


def _asks_for_gradients(capture: Capture) -> bool:
    """Parameters require gradients in inference too, so after autograd only arguments count."""
    example = capture.example
    arguments = [value for i, value in enumerate(example.values) if i not in example.weights]
    return bool(differentiable(example.values if capture.stage.before_autograd else arguments))


def _edits(
    history: History, example: Example | None, declarations: Declarations
) -> Iterator[tuple[Edit, Example]]:
    """Each edit with inputs for its graph. A graph that never ran is judged with no weights."""
    example = example or Example.without_data(history.untouched)
    yield from subgraph_edits(history, example, declarations)
    yield from ((edit, example) for edit in history.edits)


def subgraph_edits(
    history: History, example: Example, declarations: Declarations
) -> Iterator[tuple[Edit, Example]]:
    """The edits of a graph's subgraphs, with the inputs that each gets when the graph runs."""
    observer = SubgraphInputs()
    if history.children and example.has_data:
        GraphSubject(history.untouched, declarations).run(example.values, Conditions(), observer)
    for path, child in history.children.items():
        inputs = observer.found.get(getattr(history.untouched, path))
        blank = Example.without_data(child.untouched)
        yield from _edits(child, replace(blank, values=inputs) if inputs else blank, declarations)


def checked_expectations(expect: Any) -> list[Count]:
    expectations = list(expect) if isinstance(expect, Iterable) else [expect]
    for expectation in expectations:
        if not isinstance(expectation, Count):
            raise UsageError(f"expect takes count, present and absent, not {expectation!r}")
    return expectations


def passes_that_must_fire(members: Sequence[NamedPass], allow_unchanged: Any) -> list[str]:
    if isinstance(allow_unchanged, bool):
        return [] if allow_unchanged else list(dict.fromkeys(member.name for member in members))
    listed = isinstance(allow_unchanged, Iterable) and not isinstance(allow_unchanged, str)
    allowed = list(allow_unchanged) if listed else [allow_unchanged]
    for entry in allowed:
        if not any(entry == member.name or entry is member.given for member in members):
            names = ", ".join(member.name for member in members)
            raise UsageError(f"allow_unchanged lists {entry!r}, but the passes are {names}")
    exempt = {m.name for m in members if any(e == m.name or e is m.given for e in allowed)}
    return [name for name in dict.fromkeys(m.name for m in members) if name not in exempt]


def say_how_to_reproduce(report: Report) -> None:
    options = [f"{k}={v!r}" if k == "stage" else f"{k}={v}" for k, v in report.options.items()]
    call = f"{report.check}({', '.join(['...', *options, f'seed={report.seed}'])})"
    for finding in report.all_findings:
        if finding.verdict in (Verdict.REFUTED, Verdict.CRASHED) and not finding.reproduce:
            finding.reproduce = call

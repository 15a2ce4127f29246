"""`verify`: trace a model, run each pass, and judge each."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from vkpass.capture.calling import NamedPass, name_of, resolve_passes
from vkpass.capture.editing import Edit, History
from vkpass.capture.invocation import differentiable
from vkpass.capture.stages import Capture
from vkpass.differ import Count
from vkpass.judging.judge import Judge
from vkpass.judging.trace import captured
from vkpass.judging.whole_model import compare_with_model
from vkpass.numeric.harness import Settings
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.observers import SubgraphInputs
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.ops.declarations import Declarations, Domain, InputName, State
from vkpass.results import (
    Kind,
    Report,
    UsageError,
    Verdict,
    new_findings,
)
from vkpass.results.progress import announce
from vkpass.values.example import Example
from vkpass.values.reachable import Reach
from vkpass.values.seeds import check_seed


def verify(
    model: Any,
    args: Sequence[Any],
    passes: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    stage: str = "aten",
    dynamic: bool = False,
    backward: bool | None = None,
    exact: bool = False,
    expect: Iterable[Count] = (),
    allow_unchanged: bool | Iterable[str] = False,
    seed: int = 0,
    donated: Iterable[InputName] = (),
    domains: Mapping[InputName, Domain] | None = None,
    stateful: Iterable[Any] = (),
    state: State = (),
    references: Mapping[Any, Callable[..., Any]] | None = None,
    waive: Mapping[str, str] | Iterable[str] | None = None,
) -> Report:
    """Give a verdict on each pass, for each graph that `model(*args, **kwargs)` makes at `stage`.

    The model, its tensors and the random state are left as they were. docs/first-test.md
    describes the options, and docs/verdicts.md the declarations from `donated` on.
    """
    members = resolve_passes(passes)
    if not members:
        raise UsageError("passes is empty, so there is nothing to verify")
    check_seed(seed)
    expectations = _checked_expectations(expect)
    declarations = Declarations.checked(
        donated=donated,
        domains=domains,
        stateful=stateful,
        state=state,
        references=references,
        waive=waive,
    )
    backward = wants_backward(backward, stage, args, kwargs)
    flags = {"dynamic": dynamic, "backward": backward, "exact": exact}
    report = Report(
        "verify",
        name_of(model),
        must_fire=_must_fire(members, allow_unchanged),
        declarations=declarations.lines(),
        options={"stage": stage, **{name: "True" for name, on in flags.items() if on}},
        seed=seed,
    )
    options: dict[str, Any] = {"stage": stage, "dynamic": dynamic, "backward": backward}
    with captured(
        model, args, members, kwargs=kwargs, declarations=declarations, **options
    ) as result:
        judge_capture(report, result, Settings(exact, seed, declarations), stage)
    before = [graph.history.untouched for graph in result.graphs]
    after = [graph.history.final for graph in result.graphs]
    report.expectations = [expectation.check(before, after) for expectation in expectations]
    _say_how_to_reproduce(report)
    return report


def wants_backward(option: bool | None, stage: str, args: Any, kwargs: Any) -> bool:
    """Before autograd, a pass can change gradients, so those of the arguments count by default."""
    if option is not None:
        return option
    arguments = Reach.of({"": (args, kwargs)}).tensors.values()
    return stage == "pre_grad" and torch.is_grad_enabled() and bool(differentiable(arguments))


def judge_capture(
    report: Report,
    capture: Capture,
    settings: Settings,
    stage: str,
    *,
    proofs: bool = True,
    final: bool = True,
) -> None:
    """Add a step for each edit, and the comparison with the uncompiled model.

    Without `final`, that comparison leaves out the graphs that the last pass made.
    """
    differentiate = capture.backward and stage == "pre_grad"
    judge = Judge(settings, differentiate=differentiate, proofs=proofs)
    work = [
        pair
        for graph in capture.graphs
        for pair in _edits(graph.history, graph.example, settings.declarations)
    ]
    for done, (edit, example) in enumerate(work):
        announce(f"judging {edit.name} on {edit.graph}", done, len(work))
        report.steps.append(judge(edit, example))
    if not capture.backward and _asks_for_gradients(capture, stage):
        report.notes.append("gradients were not compared; backward=True does that")
    if not capture.graphs:
        report.notes.append("Dynamo found no tensor operation to compile, so no pass ran")
    elif not capture.example.has_data:
        report.notes.append("with no weights, nothing is compared with the uncompiled model")
    else:
        announce("comparing with the uncompiled model", len(work), len(work))
        # After a refuted step, the final graph would only show the same fault again.
        final &= report.verdict != Verdict.REFUTED and any(edit.fired for edit, _ in work)
        report.findings += compare_with_model(capture, settings, stage=stage, final=final)
    # A graph may hand unwritten memory to the next one, so only the whole model's counts.
    inherited = [finding for finding in judge.inherited if finding.kind != Kind.UNINITIALISED]
    report.findings += new_findings(inherited, report.all_findings)


def _asks_for_gradients(capture: Capture, stage: str) -> bool:
    """Parameters require gradients in inference too, so after autograd only arguments count."""
    example = capture.example
    arguments = [value for i, value in enumerate(example.values) if i not in example.weights]
    return bool(differentiable(example.values if stage == "pre_grad" else arguments))


def _edits(
    history: History, example: Example | None, declarations: Declarations
) -> Iterator[tuple[Edit, Example]]:
    """Each edit with inputs for its graph. A graph that never ran is judged with no weights."""
    example = example or Example.without_data(history.untouched)
    observer = SubgraphInputs()
    if history.children and example.has_data:
        GraphSubject(history.untouched, declarations).run(example.values, Conditions(), observer)
    for path, child in history.children.items():
        inputs = observer.found.get(getattr(history.untouched, path))
        blank = Example.without_data(child.untouched)
        yield from _edits(child, replace(blank, values=inputs) if inputs else blank, declarations)
    for edit in history.edits:
        yield edit, example


def _checked_expectations(expect: Any) -> list[Count]:
    expectations = list(expect) if isinstance(expect, Iterable) else [expect]
    for expectation in expectations:
        if not isinstance(expectation, Count):
            raise UsageError(f"expect takes count, present and absent, not {expectation!r}")
    return expectations


def _must_fire(members: Sequence[NamedPass], allow_unchanged: Any) -> list[str]:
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


def _say_how_to_reproduce(report: Report) -> None:
    options = [f"{k}={v!r}" if k == "stage" else f"{k}={v}" for k, v in report.options.items()]
    call = f"verify(..., {', '.join(options)}, seed={report.seed})"
    for finding in (*report.findings, *(f for step in report.steps for f in step.findings)):
        if finding.verdict in (Verdict.REFUTED, Verdict.CRASHED) and not finding.reproduce:
            finding.reproduce = call

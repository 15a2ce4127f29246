"""Dynamo's capture: a function's own bytecode against the bytecode that Dynamo made of it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from vkpass.capture.invocation import Invocation
from vkpass.compat import pipeline, whole_compile
from vkpass.judging import effects
from vkpass.judging.budgeting import size_in_bytes
from vkpass.numeric.harness import examine
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.subjects import CallSubject
from vkpass.numeric.settings import Contract, Settings
from vkpass.options import Options
from vkpass.results import Label, Results, Role, Step, Undecidable, UsageError, Verdict, not_checked
from vkpass.values.reachable import Reach, Scope
from vkpass.values.saving import SavedContents
from vkpass.watching.budgets import budget_for
from vkpass.watching.calls import intermediate, unless_raised
from vkpass.watching.graphs import autocast_dtypes, under_autocast
from vkpass.watching.whole import WholeCompile

DYNAMO = "dynamo"


def capture_step(
    frame: whole_compile.Frame, compiles: Sequence[WholeCompile], options: Options
) -> Step:
    """The new bytecode calls its graph eagerly here, so Dynamo is charged with nothing else."""
    step = Step(DYNAMO, Verdict.TESTED, graph=frame.original.__name__)
    declared, grad, autocast = options.declarations, torch.is_grad_enabled(), autocast_dtypes()
    refused = {op: effects.Refusal(op) for op in declared.stateful}
    refused |= effects.refusals([m for each in compiles for m in each.modules], declared)
    options = options.declaring(references={**refused, **declared.references})
    try:
        _check_repeatable(frame)
        invocation = Invocation(frame.original, frame.args, frame.kwargs)
        example = invocation.example(Options().declarations)
        budget = budget_for(example.values)
        if size_in_bytes(example.values) > budget.confirm_bytes:
            raise Undecidable("its inputs are too large to copy in the memory that is free")
    except (Undecidable, UsageError) as reason:
        step.add(not_checked(f"the function was not run again: {reason}"))
        return step

    def call(function: Any, tensors: Sequence[Any]) -> Results:
        changed: Results = {}

        def observed(*args: Any, **kwargs: Any) -> Any:
            before = _plain_values(invocation)
            result = function(*args, **kwargs)
            after = _plain_values(invocation).items()
            changed.update((label, v) for label, v in after if before.get(label, ...) != v)
            return result

        surroundings = SavedContents(invocation.surroundings.holders)
        try:
            with torch.set_grad_enabled(grad), under_autocast(autocast):
                pairs = zip(tensors, invocation.tensors, strict=True)
                tensors = [intermediate(new) if old.grad_fn else new for new, old in pairs]
                return invocation.call(tensors, observed) | changed
        finally:
            surroundings.restore()

    old, new = (
        CallSubject(partial(call, function), options.declarations)
        for function in (frame.original, frame.rewritten)
    )
    settings = Settings(options, Contract(may_be_empty=True), budget)
    with (
        pipeline.plain_eager(),
        whole_compile.nothing_compiled(),
        whole_compile.checking(lambda code, run: code.run_eagerly if code in compiles else run),
    ):
        evidence = examine(old, new, example, settings.with_trials([TrialKind.GIVEN]))
    step.runs, step.device = evidence.runs, evidence.device
    step.add(*map(unless_raised, evidence.findings))
    code = frame.original.__code__
    for finding in step.findings:
        finding.source = f"{code.co_filename}:{code.co_firstlineno}: {code.co_name}"
        if finding.verdict == Verdict.REFUTED:
            finding.reproduce = f'compare {code.co_name} with its torch.compile(backend="eager")'
    return step


def _plain_values(invocation: Invocation) -> Results:
    """The numbers and strings that the call can reach. Dynamo has to repeat each write to them."""
    around = Reach.of({"": invocation.model}, Scope.SURROUNDINGS)
    values = (around.values | invocation.reach.values).items()
    return {Label(Role.UPDATED, path): v for path, v in values if type(v) in (bool, int, str)}


def _check_repeatable(frame: whole_compile.Frame) -> None:
    if any(isinstance(value, Iterator) for value in (*frame.args, *frame.kwargs.values())):
        raise Undecidable("it takes an iterator, which another run would use up")
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise Undecidable("it may communicate with other ranks; watch it on one rank")

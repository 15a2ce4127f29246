"""`verify`, with each refutation shrunk to a small program and written as a test."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from vkpass.capture.calling import resolve_passes
from vkpass.differ import Count
from vkpass.judging.passes import judge_passes
from vkpass.ops.declarations import Domain, InputName, State
from vkpass.options import Options
from vkpass.programs.folder import checked_folder
from vkpass.results import Report, Verdict, progress


@progress.shown()
def verify(
    model: Any,
    args: Sequence[Any],
    passes: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    stage: str | None = None,
    dynamic: bool = False,
    backward: bool | None = None,
    exact: bool = False,
    require_proof: bool = False,
    max_error: float | None = None,
    expect: Iterable[Count] = (),
    allow_unchanged: bool | Iterable[str] = False,
    seed: int = 0,
    donated: Iterable[InputName] = (),
    domains: Mapping[InputName, Domain] | None = None,
    stateful: Iterable[Any] = (),
    state: State = (),
    references: Mapping[Any, Callable[..., Any]] | None = None,
    waive: Mapping[str, str] | Iterable[str] | None = None,
    shrink: bool = True,
    reproducers: str | os.PathLike[str] | None = None,
) -> Report:
    """Give a verdict on each pass, for each graph that `model(*args, **kwargs)` makes at `stage`.

    The model, its tensors and the random state are left as they were. With `shrink`, a refutation
    also gets a small program that shows it, and with `reproducers` a pytest file in that folder.
    Neither changes a verdict. docs/reference/verify.md describes the options.
    """
    folder, members = checked_folder(reproducers), resolve_passes(passes)
    options = Options.checked(
        args,
        kwargs,
        model=model,
        passes=members,
        stage=stage,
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
    report = judge_passes(
        model, args, members, options, kwargs=kwargs, expect=expect, allow_unchanged=allow_unchanged
    )
    verdicts = {finding.verdict for step in report.steps for finding in step.findings}
    # A smaller program has another relative error, so it says little about a lossy pass.
    if folder or (shrink and max_error is None and Verdict.REFUTED in verdicts):
        # Most calls have nothing to shrink, so the shrinker is imported only here.
        from vkpass.programs.counterexamples import add_counterexamples
        from vkpass.programs.job import Job

        add_counterexamples(report, Job(model, members, options), args, kwargs, folder)
    return report

"""`verify`, with each refutation shrunk to a small program and written as a test."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from vkpass.capture.calling import resolve_passes
from vkpass.differ import Count
from vkpass.judging.passes import verify as verify_whole
from vkpass.judging.passes import wants_backward
from vkpass.ops.declarations import Declarations, Domain, InputName, State
from vkpass.programs.folder import checked_folder
from vkpass.results import Report, Verdict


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
    shrink: bool = True,
    reproducers: str | os.PathLike[str] | None = None,
) -> Report:
    """Give a verdict on each pass, for each graph that `model(*args, **kwargs)` makes at `stage`.

    The model, its tensors and the random state are left as they were. docs/first-test.md
    describes the options, and docs/verdicts.md the declarations from `donated` to `waive`.
    With `shrink`, a refutation also gets a small program that shows it, and with `reproducers`
    a pytest file in that folder. Neither changes a verdict.
    """
    folder, members = checked_folder(reproducers), resolve_passes(passes)
    declarations = Declarations.checked(
        donated=donated,
        domains=domains,
        stateful=stateful,
        state=state,
        references=references,
        waive=waive,
    )
    backward = wants_backward(backward, stage, args, kwargs)
    options: dict[str, Any] = {"stage": stage, "dynamic": dynamic, "backward": backward}
    options |= {"exact": exact, "expect": expect, "allow_unchanged": allow_unchanged, "seed": seed}
    report = verify_whole(model, args, members, kwargs=kwargs, **options, **vars(declarations))
    verdicts = {finding.verdict for step in report.steps for finding in step.findings}
    if folder or (shrink and Verdict.REFUTED in verdicts):
        # Most calls have nothing to shrink, so the shrinker is imported only here.
        from vkpass.programs.counterexamples import add_counterexamples
        from vkpass.programs.job import Job

        job = Job(model, members, stage, dynamic, backward, exact, seed, declarations)
        add_counterexamples(report, job, args, kwargs, folder)
    return report

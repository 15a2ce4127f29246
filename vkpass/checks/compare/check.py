"""`compare`: a reference against a candidate, on one set of arguments or over a sweep."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import SkipTest

import torch

from vkpass import kernels
from vkpass.capture.calling import name_of
from vkpass.checks.calls import NOTHING_COMPARED, raised_at
from vkpass.checks.compare.sides import Sides
from vkpass.checks.compare.sweeps import Point, label, points
from vkpass.kernels.addresses import escaping_table
from vkpass.numeric.evidence import Evidence
from vkpass.numeric.harness import ONLY_EMPTY_RESULTS, examine
from vkpass.numeric.inputs.recipes import RECIPES, TrialKind
from vkpass.numeric.settings import Contract, Settings
from vkpass.ops.declarations import Domain, InputName, State
from vkpass.options import Options
from vkpass.results import (
    Finding,
    Kind,
    Report,
    Step,
    UsageError,
    Verdict,
    brief,
    not_checked,
    of_new_kinds,
    progress,
)
from vkpass.values.seeds import random_state_kept, seed_generators

# These leave out negative and repeated indices, which `x[i]` accepts but a kernel need not.
HARD_TRIALS = (*(recipe.kind for recipe in RECIPES), TrialKind.THRESHOLDS, TrialKind.SPECIALS)

# The points of a sweep share this many hard trials, though each gets at least one.
_HARD_TRIALS_IN_ALL = 80


@progress.shown()
def compare(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    exact: bool = False,
    max_error: float | None = None,
    backward: bool | None = None,
    seed: int = 0,
    hard_inputs: bool = True,
    donated: Iterable[InputName] = (),
    domains: Mapping[InputName, Domain] | None = None,
    state: State = (),
    waive: Mapping[str, str] | Iterable[str] | None = None,
) -> Report:
    """Compare two callables' results and side effects, bit for bit or by the float64 method.

    With `sweep={"rows": [...]}`, `args` is a factory that is called with those keywords, and the
    report names the smallest point that fails. docs/how-to/compare.md describes the options.
    """
    for name, side in (("reference", reference), ("candidate", candidate)):
        if not callable(side):
            raise UsageError(f"the {name} should be a function or a module, not {side!r}")
    declared: Any = {"donated": donated, "domains": domains, "state": state, "waive": waive}
    chosen = Options.checked(exact=exact, max_error=max_error, seed=seed, **declared)
    grid = _grid(args, sweep)
    options = {"exact": exact or None, "max_error": max_error, "backward": backward}
    step = Step(f"{name_of(candidate)} against {name_of(reference)}", Verdict.TESTED)
    report = Report(
        "compare",
        name_of(candidate),
        steps=[step],
        declarations=chosen.declarations.lines(),
        options={name: str(value) for name, value in options.items() if value is not None},
        seed=seed,
    )
    factory = (lambda: args) if sweep is None else args
    settings = Settings(chosen, Contract(may_be_empty=len(grid) > 1))
    comparison = _Comparison(reference, candidate, factory, kwargs, settings, backward)
    try:
        with random_state_kept(), kernels.cpu_triton():
            examined = comparison.until_refuted(grid, HARD_TRIALS if hard_inputs else ())
    except SkipTest as skip:
        report.steps, report.skipped = [], str(skip) or "the factory skipped"
        return report
    for point, evidence in examined:
        _record(report, step, point, evidence)
    step.device = "; ".join(dict.fromkeys(evidence.device for _, evidence in examined))
    if len(grid) > 1 and all(evidence.empty for _, evidence in examined):
        step.add(not_checked(ONLY_EMPTY_RESULTS))
    step.findings.sort(key=lambda finding: (finding.verdict or Verdict.UNCHANGED).rank)
    if sweep is not None:
        report.figures = {"points": len(grid), "points compared": len(examined)}
        if step.verdict == Verdict.REFUTED:
            step.notes.append(f"the smallest failing point is {label(examined[-1][0])}")
    return report


def _grid(args: Any, sweep: Any) -> list[Point]:
    if sweep is None:
        if callable(args):
            raise UsageError(
                "args is a function: give a sweep to call it with, or call it yourself"
            )
        return [{}]
    grid = points(sweep)
    if not callable(args):
        raise UsageError(
            f"with a sweep, args should be a function that takes {', '.join(sweep)} and returns "
            f"the arguments, not a {type(args).__name__}"
        )
    try:
        inspect.signature(args).bind(**grid[0])
    except TypeError as error:
        keywords = ", ".join(sweep)
        raise UsageError(f"the sweep over {keywords} does not fit the factory: {error}") from None
    except ValueError:  # a built-in has no signature
        pass
    return grid


@dataclass
class _Comparison:
    reference: Callable[..., Any]
    candidate: Callable[..., Any]
    factory: Callable[..., Any]
    kwargs: Mapping[str, Any] | None
    settings: Settings
    backward: bool | None

    def until_refuted(
        self, grid: list[Point], hard: Sequence[TrialKind]
    ) -> list[tuple[Point, Evidence]]:
        """The evidence for each point, up to the smallest that fails."""
        share = min(len(hard), max(1, _HARD_TRIALS_IN_ALL // len(grid)))
        plans = [
            [hard[(n * share + i) % len(hard)] for i in range(share)] for n in range(len(grid))
        ]
        examined: list[tuple[Point, Evidence]] = []
        for point, plan in zip(grid, plans, strict=True):
            progress.announce(f"comparing {label(point)}".strip(), len(examined), len(grid))
            evidence = self._examine(point, plan)
            examined.append((point, evidence))
            if evidence.refuted:
                break
        # Each point gets only some of the hard trials, so try the failing one on smaller points.
        examples = (finding.counterexample for finding in evidence.findings if finding.verdict)
        failed = {example.trial_kind for example in examples if example}
        for trial in (kind for kind in hard if kind in failed):
            for number, (point, _) in enumerate(examined[:-1]):
                if trial not in plans[number] and (again := self._examine(point, [trial])).refuted:
                    return [*examined[:number], (point, again)]
        return examined

    def _examine(self, point: Point, hard: Sequence[TrialKind]) -> Evidence:
        fresh = [TrialKind.REDRAWN] if hard and self.settings.lossy else []  # at every point
        settings = self.settings.with_trials((TrialKind.GIVEN, *fresh, *hard))
        args = self._arguments(point)
        sides = Sides(
            self.reference, self.candidate, args, self.kwargs, settings.declarations, self.backward
        )
        example = sides.example
        if not example.has_data:
            raise UsageError("compare needs values, and tensors on the meta device have none")
        if reason := escaping_table(dict(zip(example.names, example.values, strict=True))):
            return Evidence([not_checked(reason)])
        evidence = examine(sides.reference, sides.candidate, example, settings)
        for finding in evidence.findings:
            if finding.kind == Kind.EXCEPTION and sides.candidate.error:
                finding.source = raised_at(sides.candidate.error)
        compared = len(example.values) > len(example.donated) or sides.reference.had_effect
        compared = compared or any(t.written for t in sides.reference.footprint.storages.values())
        if not compared and not any(finding.verdict for finding in evidence.findings):
            evidence.findings.append(not_checked(NOTHING_COMPARED))
        for kernel in sides.candidate.hidden_writers():
            message = (
                f"kernel {kernel} writes through stored addresses, which torch cannot see: "
                "torch.compile may delete the launch"
            )
            evidence.findings.append(Finding(Kind.HIDDEN_WRITE, message, verdict=None))
        if example.pinned and hard:
            names = ", ".join(example.names[position] for position in sorted(example.pinned)[:6])
            evidence.notes.append(
                f"some tensors are held by one side only, so these were not varied: {names}"
            )
        return evidence

    def _arguments(self, point: Point) -> Any:
        """Call the factory, seeded anew for each point so that one point can be run alone."""
        had_cuda = torch.cuda.is_initialized()
        seed_generators(self.settings.seed)
        try:
            args = self.factory(**point)
        except (SkipTest, UsageError):
            raise
        except Exception as error:
            raise UsageError(f"the factory raised at {label(point)}: {brief(error)}") from error
        if point and not isinstance(args, list | tuple | torch.Tensor):
            raise UsageError(f"the factory should return a tuple, not {type(args).__name__}")
        started_cuda = point and torch.cuda.is_initialized() and not had_cuda
        return self._arguments(point) if started_cuda else args


def _record(report: Report, step: Step, point: Point, evidence: Evidence) -> None:
    place = f"{label(point)}: " if point else ""
    evidence.report_error(step)
    step.runs += [place + run for run in evidence.runs]
    step.notes += [note for note in evidence.notes if note not in step.notes]
    step.add(*_placed(evidence.findings, step.findings, report, point))
    report.findings += _placed(evidence.inherited, report.findings, report, point)


def _placed(
    findings: list[Finding], known: list[Finding], report: Report, point: Point
) -> list[Finding]:
    """The findings of a kind that no smaller point had, each marked with this point."""
    new = of_new_kinds(findings, known)
    options = [f"sweep={ {name: [value] for name, value in point.items()} }"] if point else []
    options += [
        f"{name}={value}" for name, value in {**report.options, "seed": report.seed}.items()
    ]
    for finding in new:
        if point and finding.kind != Kind.HIDDEN_WRITE:
            finding.message = f"at {label(point)}: {finding.message}"
        if point and finding.counterexample:
            finding.counterexample.trial = f"{label(point)}: {finding.counterexample.trial}"
        if finding.verdict == Verdict.REFUTED:
            finding.reproduce = f"compare(..., {', '.join(options)})"
    return new

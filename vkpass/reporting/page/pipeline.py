"""The steps of a report as one lane for each graph, with long runs of idle passes folded."""

from dataclasses import dataclass
from itertools import groupby

from vkpass.reporting.summary import is_idle
from vkpass.results import Report, Step

UNFOLDED_STEPS = 8
OPEN_STEPS = 3
OPEN_LANES = 3


@dataclass
class Stop:
    """One step, or a run of `count` idle ones that starts with it."""

    position: int
    step: Step
    count: int = 1


Lanes = dict[str, list[Stop]]


def lanes(report: Report) -> tuple[Lanes, Lanes]:
    """The lanes to show, and the clean ones to tuck away when there are many."""
    by_graph: Lanes = {}
    for position, step in enumerate(report.steps):
        by_graph.setdefault(step.graph or "", []).append(Stop(position, step))
    never_fired = report.never_fired
    rest = {graph: _folded(stops, never_fired) for graph, stops in by_graph.items()}
    if len(rest) <= OPEN_LANES + 1:
        return rest, {}
    troubled = [g for g, stops in rest.items() if not all(s.step.verdict.clean for s in stops)]
    shown = {graph: rest.pop(graph) for graph in troubled or list(rest)[:OPEN_LANES]}
    return shown, rest


def _folded(stops: list[Stop], never_fired: list[str]) -> list[Stop]:
    if len(stops) <= UNFOLDED_STEPS:
        return stops
    folded = []
    for folds, group in groupby(
        stops, lambda s: is_idle(s.step) and s.step.name not in never_fired
    ):
        run = list(group)
        folded += [Stop(run[0].position, run[0].step, len(run))] if folds else run
    return folded


def eventful(report: Report) -> list[Stop]:
    """The steps with something to show: first those that are not clean, then the rest in order."""
    stops = [Stop(at, step) for at, step in enumerate(report.steps) if not is_idle(step)]
    return sorted(stops, key=lambda stop: stop.step.verdict.clean)


def opened(stops: list[Stop]) -> list[int]:
    """The positions of the steps that start out expanded."""
    troubled = [stop for stop in stops if not stop.step.verdict.clean]
    return [stop.position for stop in (troubled or stops)[:OPEN_STEPS]]


def idle(report: Report) -> list[Step]:
    return [step for step in report.steps if is_idle(step)]

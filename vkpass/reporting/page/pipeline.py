"""Arrange a report's steps in one lane per graph, folding runs of passes that did nothing."""

from dataclasses import dataclass
from itertools import groupby

from vkpass.reporting.summary import is_idle
from vkpass.results import Report, Step

UNFOLDED_STEPS = 8
OPEN_STEPS = 3
OPEN_LANES = 3


@dataclass
class Cell:
    """One step, or a run of `count` idle ones that starts with it."""

    position: int
    step: Step
    count: int = 1


Lanes = dict[str, list[Cell]]


def lanes(report: Report) -> tuple[Lanes, Lanes]:
    """The lanes to show, and the clean ones to collapse when there are many."""
    by_graph: Lanes = {}
    for position, step in enumerate(report.steps):
        by_graph.setdefault(step.graph or "", []).append(Cell(position, step))
    never_fired = report.never_fired
    rest = {graph: _folded(cells, never_fired) for graph, cells in by_graph.items()}
    if len(rest) <= OPEN_LANES + 1:
        return rest, {}
    troubled = [g for g, cells in rest.items() if not all(s.step.verdict.clean for s in cells)]
    shown = {graph: rest.pop(graph) for graph in troubled or list(rest)[:OPEN_LANES]}
    return shown, rest


def _folded(cells: list[Cell], never_fired: list[str]) -> list[Cell]:
    if len(cells) <= UNFOLDED_STEPS:
        return cells
    folded = []
    for folds, group in groupby(
        cells, lambda s: is_idle(s.step) and s.step.name not in never_fired
    ):
        run = list(group)
        folded += [Cell(run[0].position, run[0].step, len(run))] if folds else run
    return folded


def eventful(report: Report) -> list[Cell]:
    """The steps with something to show: first those that are not clean, then the rest in order."""
    cells = [Cell(at, step) for at, step in enumerate(report.steps) if not is_idle(step)]
    return sorted(cells, key=lambda cell: cell.step.verdict.clean)


def opened(cells: list[Cell]) -> list[int]:
    """The positions of the steps that start out expanded."""
    troubled = [cell for cell in cells if not cell.step.verdict.clean]
    return [cell.position for cell in (troubled or cells)[:OPEN_STEPS]]

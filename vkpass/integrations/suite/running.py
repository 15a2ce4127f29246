"""Run cases in worker processes, so that a crash or a hang fails only one case."""

import gc
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from vkpass.integrations.importing import collection_paused
from vkpass.integrations.suite.case import Case
from vkpass.reporting.summary import all_findings
from vkpass.results import Kind, Report, UsageError, not_checked
from vkpass.results.progress import announce, listening
from vkpass.workers import Failure, Pool, fork_is_safe

CasePool = Pool[Case, dict[str, Any]]

USAGE, FAULT, NOT_VERIFIED = 2, 3, 5
_WORST_FIRST = (1, FAULT, USAGE, NOT_VERIFIED, 0)
_BAD_CASE = {"error": "usage"}
"""Marks, in `Report.options`, a case that cannot be run as it is written."""


def load_torch() -> None:
    """Import torch, and exclude its objects from later garbage collections."""
    announce("loading torch")
    if "torch" not in sys.modules:  # The kernel checks cannot find a tensor that is frozen.
        with collection_paused():
            import torch  # noqa: F401

            gc.freeze()


@contextmanager
def case_pool(
    cases: Sequence[Case], *, jobs: int = 1, memory: int | None = None
) -> Iterator[CasePool]:
    warm_up = partial(
        _warm_up, {case.options.get("stage", "aten") for case in cases if case.passes}
    )
    announce("loading torch")
    if fork_is_safe():
        warm_up()  # once, for every worker and every replacement
        pool = Pool(_work, jobs=jobs, memory=memory)
    else:
        pool = Pool(_work, jobs=jobs, memory=memory, start="spawn", warm_up=warm_up)
    with pool:
        yield pool


def run_cases(pool: CasePool, cases: Sequence[Case]) -> Iterator[Report]:
    """The report of each case, as it finishes."""
    for completion in pool.run(cases, timeout_of=lambda case: case.timeout):
        case, result = completion.task, completion.result
        if isinstance(result, Failure):
            seed = case.options.get("seed", 0)
            report = Report(case.check, case.name, findings=[result.finding()], seed=seed)
        else:
            report = Report.from_dict(result)
        if case.known_failure:
            _accept(report, case.known_failure)
        yield report


def not_run(case: Case, why: str) -> Report:
    return Report(case.check, case.name, findings=[not_checked(why)])


def exit_code(reports: Iterable[Report]) -> int:
    return min(map(_exit_code, reports), key=_WORST_FIRST.index, default=0)


def _exit_code(report: Report) -> int:
    return 1 if report.exit_code == 1 else _error_code(report) or report.exit_code


def _error_code(report: Report) -> int | None:
    """The exit code, if the fault lies with vkpass or the request and not with a pass."""
    if any(finding.kind == Kind.INTERNAL and finding.verdict for finding in all_findings(report)):
        return FAULT
    return USAGE if report.options.items() >= _BAD_CASE.items() else None


def _accept(report: Report, reason: str) -> None:
    if report.ok:
        report.notes.append("this case passes, though it is marked as a known_failure")
    elif _error_code(report) is None:
        report.known_failure = reason


def _work(case: Case) -> dict[str, Any]:
    from vkpass.integrations.suite.execution import run_case

    try:
        report = run_case(case)
    except UsageError as error:
        report = not_run(case, str(error))
        report.options.update(_BAD_CASE)
    return report.to_dict()


def _warm_up(stages: set[str]) -> None:
    """Trigger torch's lazy imports now, so that they do not count against a case's timeout."""
    load_torch()
    import torch

    import vkpass.integrations.suite.execution

    def swap_operands(graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if node.op == "call_function":
                node.args = node.args[::-1]

    # A case that meets the same error reports it.
    with listening(None), collection_paused(), suppress(Exception):
        for stage in sorted(stages):
            operands = (torch.ones(2), torch.ones(2))
            model = torch.fx.symbolic_trace(lambda x, y: x + y)  # `given` takes only a graph.
            vkpass.verify(model, operands, [swap_operands], stage=stage)

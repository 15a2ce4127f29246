"""Which of the user's declarations had a bearing on a report."""

from dataclasses import replace
from typing import Any

from vkpass.judging.effects import operators
from vkpass.ops.declarations import Declarations, names_op
from vkpass.results import Report


def used_declarations(declared: Declarations, report: Report) -> Declarations:
    """Leave out the ops that no graph calls, and the waivers that met no finding.

    Declarations about inputs and state stay, as they change what every run is given or compares.
    """
    graphs = {side for step in report.steps for side in (step.before, step.after) if side}
    about_ops = declared.stateful or declared.references
    called = set().union(*map(operators, graphs if about_ops else ()))
    waived = {finding.kind.value for finding in report.all_findings if finding.waived is not None}

    def is_called(name: Any) -> bool:
        return any(names_op(name, op) for op in called)

    return replace(
        declared,
        stateful=tuple(filter(is_called, declared.stateful)),
        references={op: run for op, run in declared.references.items() if is_called(op)},
        waive={kind: reason for kind, reason in declared.waive.items() if kind in waived},
    )

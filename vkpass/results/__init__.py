"""Verdicts, findings, reports and errors: plain data, with no torch."""

from vkpass.results.cost import Cost
from vkpass.results.diff import Diff, Hunk, NodeView
from vkpass.results.errors import (
    KernelFault,
    OutOfBounds,
    Undecidable,
    UndefinedValue,
    UnsupportedVersion,
    UsageError,
    VerificationError,
    VkpassError,
    brief,
)
from vkpass.results.finding import Counterexample, Finding, new_findings, not_checked, of_new_kinds
from vkpass.results.kinds import Kind
from vkpass.results.labels import Label, Place, Results, Role
from vkpass.results.report import Expectation, Report, Step
from vkpass.results.verdict import Verdict, worst

__all__ = [
    "Cost",
    "Counterexample",
    "Diff",
    "Expectation",
    "Finding",
    "Hunk",
    "KernelFault",
    "Kind",
    "Label",
    "NodeView",
    "OutOfBounds",
    "Place",
    "Report",
    "Results",
    "Role",
    "Step",
    "Undecidable",
    "UndefinedValue",
    "UnsupportedVersion",
    "UsageError",
    "Verdict",
    "VerificationError",
    "VkpassError",
    "brief",
    "new_findings",
    "not_checked",
    "of_new_kinds",
    "worst",
]

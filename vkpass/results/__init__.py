"""Verdicts, findings, reports and errors: plain data, with no torch."""

from vkpass.results.diff import Diff, Hunk, NodeView
from vkpass.results.errors import (
    OutOfBounds,
    Undecidable,
    UnsupportedVersion,
    UsageError,
    VerificationError,
    VkpassError,
    brief,
)
from vkpass.results.finding import Counterexample, Finding, Kind
from vkpass.results.report import Expectation, Report, Step
from vkpass.results.verdict import Verdict, worst

__all__ = [
    "Counterexample",
    "Diff",
    "Expectation",
    "Finding",
    "Hunk",
    "Kind",
    "NodeView",
    "OutOfBounds",
    "Report",
    "Step",
    "Undecidable",
    "UnsupportedVersion",
    "UsageError",
    "Verdict",
    "VerificationError",
    "VkpassError",
    "brief",
    "worst",
]

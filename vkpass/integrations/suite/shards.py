"""Split a suite over CI jobs, and join their reports."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vkpass.integrations.suite.case import Case, normal_name
from vkpass.integrations.suite.running import not_run
from vkpass.reporting import read_reports
from vkpass.results import Report, UsageError


@dataclass(frozen=True)
class Shard:
    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError(f"a shard is I/N with I from 1 to N, such as 1/4, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    def cases(self, cases: Sequence[Case]) -> list[Case]:
        shards = _assign(cases, self.total)
        return [case for case in cases if shards[case.name] == self]

    def mark(self, report: Report) -> None:
        report.options["shard"] = str(self)


def _assign(cases: Sequence[Case], total: int) -> dict[str, Shard]:
    """Assign cases to shards in hash order, so that the slow values of a matrix spread out."""
    names = sorted((c.name for c in cases), key=lambda n: hashlib.sha256(n.encode()).digest())
    return {name: Shard(position % total + 1, total) for position, name in enumerate(names)}


def merge(cases: Sequence[Case], paths: Sequence[Path]) -> list[Report]:
    """One report for each case, in the suite's order. A missing case is not verified."""
    names = {case.name for case in cases}
    found: dict[str, tuple[Path, Report]] = {}
    totals = set()
    for path in paths:
        for report in read_reports(path):
            report.name = normal_name(report.name)
            if report.name not in names:
                raise UsageError(f"{path}: the case {report.name!r} is not in this suite")
            if report.name in found:
                other = found[report.name][0]
                raise UsageError(f"{path}: the case {report.name!r} is also in {other}")
            found[report.name] = path, report
            if "shard" in report.options:
                totals.add(Shard.parse(report.options.pop("shard")).total)
    shards = _assign(cases, totals.pop()) if len(totals) == 1 else {}

    def missing(case: Case) -> Report:
        shard = f"shard {shards[case.name]}" if shards else "its shard"
        return not_run(case, f"{shard} is missing from the merged reports")

    return [found[case.name][1] if case.name in found else missing(case) for case in cases]

"""An audit's baseline: the verdict and the kinds of fault of each pattern in an earlier run."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from vkpass.reporting.files import MIB, errors_located_at, read_json, write_atomically
from vkpass.results import Finding, Kind, Report, Step, Verdict
from vkpass.results.serial import check_format, from_plain, to_plain

FORMAT = "vkpass-audit-baseline"
VERSION = 1
_SIZE_LIMIT = 16 * MIB
_WRONG = (Verdict.REFUTED, Verdict.CRASHED)


@dataclass
class Record:
    verdict: Verdict
    faults: list[str]

    @classmethod
    def of(cls, step: Step) -> "Record":
        kinds = {str(finding.kind) for finding in step.findings if finding.verdict in _WRONG}
        return cls(step.verdict, sorted(kinds))

    def __str__(self) -> str:
        return f"{self.verdict} ({', '.join(self.faults)})" if self.faults else str(self.verdict)


@dataclass
class Baseline:
    patterns: dict[str, Record]

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        document = read_json(path, _SIZE_LIMIT)
        with errors_located_at(path):
            check_format(document, FORMAT, VERSION)
            return from_plain(cls, document, "baseline")

    def update(self, path: Path, steps: list[Step], existing: Collection[str]) -> None:
        """A pattern that exists, but has no step, keeps its record."""
        kept = {name: record for name, record in self.patterns.items() if name in existing}
        updated = Baseline(kept | {step.name: Record.of(step) for step in steps})
        document = {"format": FORMAT, "version": VERSION, **to_plain(updated)}
        write_atomically(path, json.dumps(document, indent=1, sort_keys=True) + "\n")

    def compare(
        self, report: Report, unfinished: Collection[str], existing: Collection[str]
    ) -> None:
        """Keep only the steps that differ. A failure that the baseline has is accepted."""
        changed, accepted, acceptable = [], 0, not any(f.verdict for f in report.findings)
        for step in report.steps:
            old, new = self.patterns.get(step.name), Record.of(step)
            if step.name in unfinished or old is None:
                step.notes += ["it is not in the baseline"] * (old is None)
                acceptable &= step.verdict.clean
                changed.append(step)
                continue
            accepted += not step.verdict.clean
            if old == new:
                continue
            changed.append(step)
            lost_check = new.verdict == Verdict.UNKNOWN
            if lost_check or not set(new.faults) <= set(old.faults):
                message = f"{step.name} was {old} and is {new}"
                report.findings.append(Finding(Kind.REGRESSION, message, None))
                acceptable = False
            else:
                step.notes.append(f"it was {old} in the baseline")
        report.figures["as in the baseline"] = len(report.steps) - len(changed)
        report.steps = changed
        gone = sorted(self.patterns.keys() - set(existing))
        report.notes += [f"{name} is in the baseline, but no longer exists" for name in gone]
        if accepted and acceptable:
            report.known_failure = f"{accepted} patterns are not ok, as in the baseline"

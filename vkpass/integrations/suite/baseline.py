"""The baseline file: a committed record of each case, which later runs are compared with."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from vkpass.integrations.specs import suggestion
from vkpass.integrations.suite.case import Case, normal_name
from vkpass.integrations.suite.records import PassRecord, Record, changes, record_of
from vkpass.reporting.files import MIB, errors_located_at, read_json, write_atomically
from vkpass.results import Finding, Kind, Report, UsageError
from vkpass.results.serial import check_format, from_plain, stored_fields, to_plain

FORMAT = "vkpass-baseline"
VERSION = 2
SIZE_LIMIT = 64 * MIB


def torch_version() -> str:
    """The version of torch without a suffix such as "+cpu", which differs between machines."""
    return metadata.version("torch").partition("+")[0]


@dataclass
class Baseline:
    torch: str
    cases: dict[str, Record]

    @classmethod
    def read(cls, path: Path) -> "Baseline | None":
        """None if there is no such file."""
        if not path.exists():
            return None
        document = read_json(path, SIZE_LIMIT)
        with errors_located_at(path):
            check_format(document, FORMAT, VERSION)
            _refuse_unknown_keys(document)
            stored = from_plain(cls, document, "baseline")
        return cls(stored.torch, {normal_name(name): r for name, r in stored.cases.items()})

    def write(self, path: Path) -> None:
        document = {"format": FORMAT, "version": VERSION, **to_plain(self)}
        text = json.dumps(document, indent=1, sort_keys=True, ensure_ascii=False) + "\n"
        if len(text.encode(errors="replace")) > SIZE_LIMIT:
            raise UsageError(f"{path}: would pass the limit of {SIZE_LIMIT // MIB} MiB")
        write_atomically(path, text)

    @property
    def version_note(self) -> str | None:
        if self.torch == torch_version():
            return None
        return f"the baseline was written with torch {self.torch}; this is torch {torch_version()}"

    def vanished(self, cases: Iterable[Case]) -> list[str]:
        """The names that have a record here, but are not among `cases`."""
        return sorted(self.cases.keys() - {case.name for case in cases})

    def judge(self, report: Report, name: str) -> None:
        """Add to `report` how it differs from the case `name`. A regression fails it."""
        if name not in self.cases:
            report.notes.append("new case: it is not in the baseline")
            return
        found = changes(self.cases[name], report) if ran(report) else []
        for change in found:
            if change.worse:
                regression = Finding(Kind.REGRESSION, change.text, None, detail=change.detail)
                report.findings.append(regression)
            else:
                report.notes.append(change.text)
        if found and self.version_note:
            report.notes.append(self.version_note)

    def judge_again(self, report: Report) -> None:
        """Like `judge`, but first remove what an earlier comparison with a baseline found."""
        report.findings = [f for f in report.findings if f.kind != Kind.REGRESSION]
        self.judge(report, report.name)
        report.notes = list(dict.fromkeys(report.notes))


@dataclass
class Update:
    """The edits that a run makes to one baseline file."""

    records: dict[str, Record] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)

    def add(self, name: str, report: Report) -> None:
        if ran(report):  # a skipped case keeps the record that it has
            self.records[name] = record_of(report)

    def apply(self, path: Path) -> None:
        old = Baseline.read(path)
        kept = {n: r for n, r in old.cases.items() if n not in self.dropped} if old else {}
        Baseline(torch_version(), {**kept, **self.records}).write(path)


def forgive_regressions(report: Report) -> None:
    """Turn regressions into notes, because an update of the baseline accepts them."""
    regressions = [finding for finding in report.findings if finding.kind == Kind.REGRESSION]
    report.findings = [finding for finding in report.findings if finding not in regressions]
    report.notes += [f"worse than the baseline: {finding.message}" for finding in regressions]


def blocks_update(report: Report) -> bool:
    """True for a failure that is not a known one, and for a case that should have run."""
    return report.exit_code == 1 or not (ran(report) or report.skipped)


def ran(report: Report) -> bool:
    """False for a case that was skipped, interrupted, or stopped by an error in the request."""
    only_unchecked = {f.kind for f in report.findings} & {Kind.NOT_CHECKED, Kind.INTERNAL}
    return not report.skipped and bool(report.steps or not only_unchecked)


def _refuse_unknown_keys(document: dict[str, Any]) -> None:
    def check(table: Any, known: Iterable[str], where: str) -> dict[str, Any]:
        table = table if isinstance(table, dict) else {}  # `from_plain` reports the wrong type
        for key in sorted(table.keys() - set(known)):
            hint = suggestion(key, known, "the keys are")
            raise UsageError(f"unknown key {key!r}{where}{hint}")
        return table

    cases = check(document, ["format", "version", *stored_fields(Baseline)], "").get("cases")
    for name, case in cases.items() if isinstance(cases, dict) else ():
        passes = check(case, stored_fields(Record), f" in case {name!r}").get("passes")
        for record in passes if isinstance(passes, list) else ():
            check(record, stored_fields(PassRecord), f" in case {name!r}")

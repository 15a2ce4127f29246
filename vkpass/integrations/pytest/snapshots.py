"""Baselines under pytest. Tests only read them; one process writes them when the run ends."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from vkpass.integrations.pytest.stash import OUTBOX
from vkpass.integrations.suite.baseline import Baseline, Update, forgive_regressions, ran
from vkpass.integrations.suite.case import normal_name
from vkpass.integrations.suite.records import Record, record_of
from vkpass.reporting.summary import plural
from vkpass.results import Report, UsageError
from vkpass.results.serial import from_plain, to_plain

FOLDER = "__vkpass__"

_READ = pytest.StashKey[dict[Path, Baseline | None]]()


def read_once(config: pytest.Config, path: Path) -> Baseline | None:
    baselines = config.stash.setdefault(_READ, {})
    if path not in baselines:
        baselines[path] = Baseline.read(path)
    return baselines[path]


def compare_with_baseline(
    item: pytest.Item, path: Path, name: str, report: Report, vanished: list[str]
) -> None:
    """Compare with the record `name`. Under --vkpass-update, also send `Writer` a new one."""
    if baseline := read_once(item.config, path):
        baseline.judge(report, name)
    if item.config.getoption("vkpass_update"):
        forgive_regressions(report)
        if report.ok and ran(report):
            record = to_plain(record_of(report))
            edit = {"path": str(path), "name": name, "record": record, "vanished": vanished}
            item.stash.setdefault(OUTBOX, {}).setdefault("edits", []).append(edit)


class Snapshots:
    """The baseline records of one test. Each call of `verify_pass` has one."""

    def __init__(self, item: pytest.Item) -> None:
        self.item = item
        self.path = item.path.parent / FOLDER / f"{item.path.stem}.json"
        self.calls = 0

    def check(self, report: Report) -> None:
        __tracebackhide__ = True
        self.calls += 1
        chain = self.item.listchain()
        start = next(i for i, node in enumerate(chain) if isinstance(node, pytest.File))
        test = normal_name("::".join(node.name for node in chain[start + 1 :]))
        name = test if self.calls == 1 else f"{test} #{self.calls}"
        try:
            compare_with_baseline(self.item, self.path, name, report, self._vanished())
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    def _vanished(self) -> list[str]:
        """The names of the records whose test function has been removed from the file."""
        baseline = read_once(self.item.config, self.path)
        module = getattr(self.item, "module", None)

        def is_defined(name: str) -> bool:
            owner = module
            for part in name.partition("[")[0].partition(" #")[0].split("::"):
                owner = getattr(owner, part, None)
            return owner is not None

        if not (baseline and module and self.item.config.getoption("vkpass_update")):
            return []
        return [name for name in baseline.cases if not is_defined(name)]


class Writer:
    """Gathers the records of the tests that pass, from every xdist worker."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.offered: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.failed: set[str] = set()
        self.lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.offered[report.nodeid] += getattr(report, "vkpass", {}).get("edits", [])
        if not report.passed:
            self.failed.add(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        updates: dict[Path, Update] = defaultdict(Update)
        for test in self.offered.keys() - self.failed:
            for edit in self.offered[test]:
                update = updates[Path(edit["path"])]
                update.records[edit["name"]] = from_plain(Record, edit["record"], "record")
                update.dropped.update(edit["vanished"])
        for path, update in sorted(updates.items()):
            try:
                update.apply(path)
            except UsageError as error:
                self.lines.append(str(error))
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
            else:
                self.lines.append(f"wrote {plural(len(update.records), 'record')} to {path}")
                self.lines += [f"dropped the vanished {name}" for name in sorted(update.dropped)]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self.lines or ["nothing to update"]:
            terminalreporter.write_line(f"vkpass: {line}")

"""A suite file as pytest items, one for each case, so that xdist can spread them."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from vkpass.integrations.pytest.snapshots import compare_with_baseline, read_once
from vkpass.integrations.pytest.stash import SEED
from vkpass.integrations.suite.case import Case
from vkpass.integrations.suite.config import Suite, read_suite
from vkpass.integrations.suite.running import CasePool, case_pool, run_cases
from vkpass.results import UsageError, VerificationError


class SuiteFile(pytest.File):
    suite: Suite
    vanished: list[str]
    pool: CasePool

    def collect(self) -> Iterator["CaseItem"]:
        try:
            self.suite = read_suite(self.path)
            baseline = read_once(self.config, self.suite.baseline)
        except UsageError as error:
            raise self.CollectError(str(error)) from None
        self.vanished = baseline.vanished(self.suite.cases) if baseline else []
        notes: list[str | None] = [
            f"no baseline at {self.suite.baseline}, so no regression can show"
        ]
        if baseline:
            notes = [
                f"new case: {c.name}" for c in self.suite.cases if c.name not in baseline.cases
            ]
            notes += [*(f"vanished case: {name}" for name in self.vanished), baseline.version_note]
        if not self.config.getoption("vkpass_update"):
            for note in filter(None, notes):
                with warnings.catch_warnings():
                    warnings.simplefilter("always")  # a note, even under -W error
                    self.warn(pytest.PytestWarning(note))
        for case in self.suite.cases:
            yield CaseItem.from_parent(self, name=case.name, case=case, file=self)

    def setup(self) -> None:
        """Start a worker for the cases, so that a segfault in one does not end the session."""
        with ExitStack() as stack:
            self.pool = stack.enter_context(case_pool(self.suite.cases))
            self.addfinalizer(stack.pop_all().close)


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, file: SuiteFile, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.case, self.file = case, file

    def runtest(self) -> None:
        case = self.case.overridden(seed=self.config.stash[SEED])
        [report] = run_cases(self.file.pool, [case])
        compare_with_baseline(self, self.file.suite.baseline, case.name, report, self.file.vanished)
        report.assert_ok()

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, VerificationError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

"""`pytest --vkpass-watch`: judge the passes of each `torch.compile` in unmodified tests."""

from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

import vkpass
from vkpass.integrations.pytest.stash import OUTBOX, SEED
from vkpass.results import Kind, Report, Verdict

SHOWN_UNKNOWN = 20


class Watch:
    def __init__(self, config: pytest.Config) -> None:
        self.options = {"passes": config.getoption("vkpass_pass"), "seed": config.stash[SEED] or 0}
        self.verdicts: Counter[str] = Counter()
        self.unknown: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """A fixture may compile too."""
        __tracebackhide__ = True
        return (yield from self._watched(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        return (yield from self._watched(item))

    def _watched(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not isinstance(item, pytest.Function):  # a suite's cases are judged already
            return (yield)
        ending: BaseException | None = None
        with vkpass.watch(**self.options) as watcher:
            try:
                yield
            except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
                ending = error
        report = watcher.report
        unknown = _unknown(report)
        _send(item, report, unknown)
        # A pass that raises fails the compile itself, and the test may be expecting that.
        failed = report.verdict == Verdict.REFUTED or bool(unknown)
        if failed and (ending is None or isinstance(ending, pytest.skip.Exception)):
            pytest.fail(str(report), pytrace=False)
        if ending is not None:
            if report.steps and not report.verdict.clean:
                item.add_report_section("call", "vkpass", str(report))
            raise ending

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        sent = getattr(report, "vkpass", {})
        self.verdicts.update(sent.get("verdicts", {}))
        self.unknown += [f"{report.nodeid}: {name}" for name in sent.get("unknown", [])]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = [f"{self.verdicts[v]} {v}" for v in Verdict if self.verdicts[v]]
        lines = [f"watched steps: {', '.join(counts)}" if counts else "no graph pass was watched"]
        lines += [f"unknown: {line}" for line in self.unknown[:SHOWN_UNKNOWN]]
        for line in lines:
            terminalreporter.write_line(f"vkpass: {line}")


def _unknown(report: Report) -> list[str]:
    """The steps that could not be checked, and any internal errors.

    A test does not fail merely because it compiled nothing, or never ran the chosen pass.
    """
    faults = [finding.message for finding in report.findings if finding.kind == Kind.INTERNAL]
    return [step.name for step in report.steps if step.verdict == Verdict.UNKNOWN] + faults


def _send(item: pytest.Item, report: Report, unknown: list[str]) -> None:
    if report.steps or unknown:
        verdicts = dict(Counter(step.verdict.value for step in report.steps))
        item.stash.setdefault(OUTBOX, {}).update(verdicts=verdicts, unknown=unknown)

"""The plugin's options, hooks and fixtures.

Unrelated test runs load this module too. It therefore imports the rest of vkpass only on demand,
and uses nothing that pluggy 1.0 lacks.
"""

import random
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pluggy
import pytest

import vkpass
from vkpass.integrations.pytest.stash import OUTBOX, SEED
from vkpass.results import Report, UsageError, VerificationError

_TRACE_LINE = re.compile(r"^.*\btorch\.__trace:.*\n?", re.MULTILINE)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vkpass", "verifying graph passes")
    group.addoption(
        "--vkpass-seed", metavar="N", help="the seed for generated inputs, or `random` (default: 0)"
    )
    group.addoption(
        "--vkpass-update",
        action="store_true",
        help="write the snapshots of verify_pass, and the baselines of suites",
    )
    group.addoption(
        "--vkpass-watch",
        action="store_true",
        help="judge the passes of every torch.compile, and fail a test in which one is refuted",
    )
    group.addoption(
        "--vkpass-pass",
        action="append",
        metavar="NAME",
        help="with --vkpass-watch, judge only this pass; may be repeated",
    )
    group.addoption(
        "--vkpass-vllm",
        action="store_true",
        help="run the real vLLM with no GPU, and verify each pass that its TestBackend gets",
    )
    group.addoption(
        "--vkpass-capability",
        type=int,
        metavar="N",
        help="with --vkpass-vllm, the compute capability to act as (default: 90)",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may import vLLM, which then chooses its platform."""
    options = early_config.known_args_namespace
    if options.vkpass_vllm:
        try:
            vkpass.vllm_on_cpu(options.vkpass_capability)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
    elif options.vkpass_capability is not None:
        raise pytest.UsageError("--vkpass-capability needs --vkpass-vllm")


def pytest_configure(config: pytest.Config) -> None:
    on_worker = hasattr(config, "workerinput")
    config.stash[SEED] = vars(config)["workerinput"]["vkpass_seed"] if on_worker else _seed(config)
    if config.getoption("vkpass_pass") and not config.getoption("vkpass_watch"):
        raise pytest.UsageError("--vkpass-pass needs --vkpass-watch")
    if config.getoption("vkpass_watch"):
        if tuple(map(int, re.findall(r"\d+", pluggy.__version__)[:2])) < (1, 2):
            raise pytest.UsageError("--vkpass-watch needs pluggy 1.2 or later")
        from vkpass.integrations.pytest.watching import Watch

        config.pluginmanager.register(Watch(config), "vkpass-watch")
    if config.getoption("vkpass_vllm"):
        from vkpass.integrations.pytest.vllm import Fixtures, VllmTests

        config.pluginmanager.register(VllmTests(config), "vkpass-vllm")
        if config.getoption("noconftest"):
            config.pluginmanager.register(Fixtures(), "vkpass-vllm-fixtures")
    if config.getoption("vkpass_update") and not on_worker:
        from vkpass.integrations.pytest.snapshots import Writer

        config.pluginmanager.register(Writer(config), "vkpass-update")


def _seed(config: pytest.Config) -> int | None:
    text = config.getoption("vkpass_seed")
    if text is None:
        return None
    if text == "random":
        return random.SystemRandom().randrange(2**32)
    if not text.isdecimal() or len(text) > 18:
        raise pytest.UsageError(f"--vkpass-seed takes a whole number or `random`, not {text!r}")
    return int(text)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """Under xdist, every worker gets the seed that was printed."""
    node.workerinput["vkpass_seed"] = node.config.stash[SEED]


def pytest_report_header(config: pytest.Config) -> str:
    return f"vkpass: seed {config.stash[SEED] or 0}"


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if config.stash[SEED] is not None:  # -q hides the header
        terminalreporter.write_line(f"vkpass: repeat with --vkpass-seed={config.stash[SEED]}")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix != ".toml":
        return None
    if file_path.name == "pyproject.toml":
        shadowed = file_path.with_name("vkpass.toml").exists()
        is_suite = not shadowed and b"[tool.vkpass" in file_path.read_bytes()
    else:  # other plugins may collect TOML files too
        named = parent.session.isinitpath(file_path) and b"[[case]]" in file_path.read_bytes()
        is_suite = named or file_path.name == "vkpass.toml"
    if not is_suite:
        return None
    from vkpass.integrations.pytest.suites import SuiteFile

    return SuiteFile.from_parent(parent, path=file_path)


def _skip_instead_of_failing(call: Any) -> None:
    """If `assert_ok` raised for a report that was skipped, make the test a skipped one."""
    error = call.excinfo and call.excinfo.value
    report = error.report if isinstance(error, VerificationError) else None
    if report is not None and report.skipped and report.exit_code != 1:
        skip = pytest.skip.Exception(report.skipped)
        call.excinfo = pytest.ExceptionInfo.from_exc_info((type(skip), skip, call.excinfo.tb))


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, None]:
    _skip_instead_of_failing(call)
    report = (yield).get_result()
    if call.excinfo and call.excinfo.errisinstance((UsageError, VerificationError)):
        # pytest's log capture switches on torch's trace log, whose empty lines bury the report.
        sections = ((title, _TRACE_LINE.sub("", text)) for title, text in report.sections)
        report.sections = [(title, text) for title, text in sections if text]
    if outbox := item.stash.get(OUTBOX, None):
        report.vkpass = outbox  # xdist forwards any attribute that is plain data
        del item.stash[OUTBOX]


@pytest.fixture
def verify_pass(request: pytest.FixtureRequest) -> Callable[..., Report]:
    """`vkpass.verify` that fails the test unless the report is ok and no worse than its snapshot.

    It returns the report. Its default seed is that of --vkpass-seed.
    """
    from vkpass.integrations.pytest.snapshots import Snapshots

    snapshots = Snapshots(request.node)

    def verify_pass(*args: Any, **options: Any) -> Report:
        __tracebackhide__ = True
        try:
            report = vkpass.verify(*args, **{"seed": request.config.stash[SEED] or 0, **options})
        except UsageError as error:  # its message has the cause, and our frames add nothing
            raise error.with_traceback(None) from None
        snapshots.check(report)
        report.assert_ok()
        return report

    return verify_pass


@pytest.fixture
def deterministic() -> Iterator[None]:
    """Run the test in `vkpass.deterministic()`."""
    with vkpass.deterministic():
        yield

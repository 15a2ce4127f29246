"""`pytest --vkpass-vllm`: vLLM's own pass tests, unedited, with each pass verified as well."""

import gc
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
import torch

from vkpass.compat import inductor
from vkpass.compat.import_hooks import once_imported
from vkpass.integrations.pytest.stash import OUTBOX, SEED
from vkpass.integrations.vllm import backend
from vkpass.integrations.vllm.on_cpu import pretended_capability
from vkpass.results import Kind, Verdict

_BACKEND_MODULE = "tests.compile.backend"
_ROTATE_IN_PLACE = "QKNormRoPEFusionPass", "MLARoPEKVCacheCatFusionPass"
_FOR_ATTENTION = "the pass rotates in place by design, and in a model only attention reads that"


def _waivers(passes: Sequence[Any]) -> dict[str, str] | None:
    """A test's model ends before attention, so it returns what would be internal to a real one."""
    if any(type(each).__name__ in _ROTATE_IN_PLACE for each in passes):
        return dict.fromkeys((Kind.STRIDES, Kind.ALIASING), _FOR_ATTENTION)
    return None


class VllmTests:
    def __init__(self, config: pytest.Config) -> None:
        self._backends: list[backend.TestBackend] = []
        self._verdicts: Counter[str] = Counter()
        self._unverified: Counter[str] = Counter()
        """By file, the tests that passed although no pass changed a graph under `TestBackend`."""
        self._seed = config.stash[SEED] or 0
        stack = ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(once_imported(_BACKEND_MODULE, self._replace_backend))
        if pretended_capability():  # Some tests also compile with Inductor's own backend.
            stack.enter_context(inductor.config.patch(backend.without_cpp()))

    def _replace_backend(self, module: ModuleType) -> None:
        made, seed = self._backends, self._seed

        class TestBackend(backend.TestBackend):
            def __init__(self, *passes: Any, **options: Any) -> None:
                super().__init__(*passes, **{"seed": seed, "waive": _waivers(passes), **options})
                made.append(self)

        vars(module)["TestBackend"] = TestBackend

    def pytest_collection_finish(self) -> None:
        gc.freeze()  # vLLM's conftest collects garbage after each test

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        yield
        steps = [step for each in self._backends for step in each.report.steps]
        self._backends.clear()
        verdicts = Counter(step.verdict.value for step in steps)
        item.stash.setdefault(OUTBOX, {}).update(vllm_verdicts=dict(verdicts))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        verdicts = getattr(report, "vkpass", {}).get("vllm_verdicts", {})
        self._verdicts.update(verdicts)
        if report.when == "call" and report.passed and verdicts.keys() <= {Verdict.UNCHANGED.value}:
            self._unverified[report.nodeid.partition("::")[0]] += 1

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = [f"{self._verdicts[v]} {v}" for v in Verdict if self._verdicts[v]]
        terminalreporter.write_line(f"vkpass: steps of TestBackend: {', '.join(counts) or 'none'}")
        for file, count in self._unverified.items():
            terminalreporter.write_line(
                f"vkpass: {file}: {count} passed with no change judged by TestBackend"
            )


class Fixtures:
    """What the pass tests need from vLLM's conftest, for a run with `--noconftest`."""

    @pytest.fixture(autouse=True)
    def dynamo_reset(self) -> Iterator[None]:
        yield
        torch.compiler.reset()

    @pytest.fixture
    def default_vllm_config(self) -> Iterator[Any]:
        from vllm.config import VllmConfig, set_current_vllm_config

        with set_current_vllm_config(config := VllmConfig()):
            yield config

    @pytest.fixture
    def dist_init(self, default_vllm_config: Any) -> Iterator[None]:
        from vkpass.integrations.vllm.groups import one_rank

        with one_rank():
            yield

    @pytest.fixture
    def disable_vllm_compile_cache(self, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")

    @pytest.fixture
    def fresh_vllm_cache(self, monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))

    @pytest.fixture
    def workspace_init(self) -> Iterator[None]:
        from vkpass.integrations.vllm.groups import workspace

        with workspace():
            yield

import sys
from types import SimpleNamespace

import pytest

from tests.integrations.project import write_project
from vkpass.integrations import importing
from vkpass.integrations.cli import main
from vkpass.integrations.suite import running


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder as the current one. What is imported from it is forgotten afterwards."""
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(importing, "_put_aside", {})
    monkeypatch.setattr(importing, "_contested", set())
    known = set(sys.modules)
    yield tmp_path
    for name in sys.modules.keys() - known:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def forked_workers(monkeypatch):
    """Fork on a machine with a GPU too. CPU inference allows it, and it saves importing torch."""
    monkeypatch.setattr(running, "fork_is_safe", lambda: sys.platform == "linux")


@pytest.fixture
def cli(project, capfd):
    """Run the command line in this process, as a new one would spend seconds importing torch."""

    def run(line, *more):
        with pytest.raises(SystemExit) as exit:
            main([*line.split(), *map(str, more)], prog_name="vkpass")
        out, err = capfd.readouterr()
        return SimpleNamespace(code=exit.value.code, out=out, err=err)

    return run


@pytest.fixture
def run_pytest(project, forked_workers, pytester, monkeypatch):
    """pytest in this process, on the user's project."""
    write_project(pytester.path)

    # pytester forgets the modules that a run imports, and torch's cannot be imported twice.
    class Kept:
        def __init__(self, preserve=None):
            self.known = set(sys.modules)

        def restore(self):
            for name in sys.modules.keys() - self.known:
                if str(getattr(sys.modules[name], "__file__", "")).startswith(str(pytester.path)):
                    del sys.modules[name]

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot", Kept)
    monkeypatch.setattr(pytester, "_sys_modules_snapshot", Kept())
    return lambda *args: pytester.runpytest_inprocess("-p", "no:cacheprovider", *args)

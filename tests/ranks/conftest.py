import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Runs a module as real gloo ranks, on loopback only. Returns the folder that they share."""

    def launch(module, processes):
        folder = tmp_path_factory.mktemp("gloo")
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        with ExitStack() as stack:
            started = []
            for rank in range(processes):
                command = sys.executable, "-m", module, str(rank), folder
                started.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=env)))
                stack.callback(started[-1].kill)
            assert [process.wait(600) for process in started] == [0] * processes
        return folder

    return launch

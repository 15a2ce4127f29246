"""How the command ends when the user's code ends its process, or the user interrupts it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from vkpass import reporting
from vkpass.results import Report, Step, Verdict

# No torch is imported, so each of these processes starts quickly.
COMMAND = """
import ctypes, os, signal, sys, time
from vkpass.integrations.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.

@main.command()
def attempt():
    {body}

main()
"""


def start(body):
    command = [sys.executable, "-c", COMMAND.format(body=body), "attempt"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("return 0", 0),
        ("return 5", 5),
        ("os._exit(0)", 1),
        ("ctypes.CDLL(None).exit(0)", 1),
        ("os.execv(sys.executable, [sys.executable, '-c', ''])", 1),
        ("os.abort()", 1),
        ("import atexit; atexit.register(os._exit, 0); return 5", 5),
        ("return os.fork() and (os.wait(), os._exit(0))", 1),
    ],
)
def test_only_vkpass_decides_the_exit_code(body, code):
    with start(body) as process:
        assert process.wait(120) == code


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGINT), (os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)],
)
def test_a_signal_reaches_the_command(send, number):
    # Python can miss a signal that arrives as a sleep begins, until that sleep ends.
    with start("print(flush=True); [time.sleep(0.1) for _ in range(6000)]") as process:
        process.stdout.readline()
        send(process.pid, number)
        assert process.wait(120) == 128 + number


PASSES = """
import pathlib, shutil

def stops(graph):
    for path in pathlib.Path().glob("old.*"):
        shutil.copy(path, f"seen{path.suffix}")
    raise KeyboardInterrupt
"""


@pytest.mark.parametrize("command", ["verify", "fuzz --programs 1"])
def test_an_old_report_is_withdrawn_before_the_users_code_runs(cli, command):
    Path("stopping.py").write_text(PASSES)
    earlier = Report("verify", "an-earlier-run", steps=[Step("fuse", Verdict.PROVED)])
    formats = ("json", "junit", "markdown", "html")
    for format in formats:
        reporting.write(earlier, format, f"old.{format}")
    flags = [f"--{format}=old.{format}" for format in formats]
    assert cli(f"{command} my_models.py:build --pass stopping.py:stops", *flags).code != 0
    assert not reporting.read_reports("seen.json")[0].ok
    assert not any("an-earlier-run" in Path(f"seen.{format}").read_text() for format in formats)


@pytest.mark.parametrize("line", ["dump -o old.json", "diff --json old.json"])
def test_an_old_graph_or_diff_is_removed_before_the_users_code_runs(cli, line):
    Path("stopping.py").write_text(PASSES)
    Path("old.json").write_text("{}")
    assert cli(f"{line} my_models.py:build --pass stopping.py:stops").code == 130
    assert not Path("seen.json").exists()


def test_an_interrupted_search_writes_its_report_and_exits_with_130(cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("vkpass.fuzzing.search.Search.run", interrupt)
    assert cli("fuzz my_models.py:build --pass my_passes.py:subtract --json r.json").code == 130
    assert reporting.read_reports("r.json")[0].steps

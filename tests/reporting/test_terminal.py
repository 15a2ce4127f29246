import io
import sys
import threading

import pytest
import torch
from rich.text import Text

import vkpass
from tests.reporting import examples
from vkpass import reporting
from vkpass.results.progress import announce


class Screen(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


class Log(io.StringIO):
    def __init__(self):
        super().__init__()
        self.heard = threading.Event()

    def write(self, text):
        count = super().write(text)
        if text.startswith("vkpass: "):
            self.heard.set()
        return count


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


@pytest.mark.parametrize("text", [*examples.HOSTILE, "long " * 100 + "line"])
def test_a_pipe_gets_the_plain_report_and_no_markup_is_read(capsys, text):
    reporting.show(examples.saturated(text))
    assert capsys.readouterr().out == f"{examples.saturated(text)}\n"


def test_a_terminal_gets_the_same_text_in_colour(monkeypatch):
    monkeypatch.setattr(sys, "stdout", Screen())
    reporting.show(examples.refuted())
    shown = sys.stdout.getvalue()
    assert Text.from_ansi(shown).plain.rstrip() == str(examples.refuted())
    assert "\x1b[1;31m  refuted " in shown
    assert "\x1b[32m  proved " in shown


def test_users_text_cannot_drive_the_terminal_or_break_its_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    reporting.show(examples.saturated("\x1b[2Jé"))
    shown = sys.stdout.buffer.getvalue()
    assert b"\x1b" not in shown
    assert rb"\x1b[2J\xe9" in shown


def test_verbose_adds_runs_and_assumptions(capsys):
    for verbose in (False, True):
        reporting.show(examples.refuted(), verbose=verbose)
        assert ("assumes: no input overlaps" in capsys.readouterr().out) == verbose


def test_a_suite_ends_with_what_is_not_ok(capsys):
    reporting.show(examples.one_of_each())
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "not verified idle: fuse never fired",
        "skipped      gpu-only: needs a CUDA device",
        "7 cases: 3 failed, 2 not verified, 1 skipped, 1 ok",
    ]


def test_short_work_leaves_a_log_empty_even_with_forced_colour(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with reporting.progress_bar():
        announce("fuzzing", 1, 300)
    assert capsys.readouterr() == ("", "")


def test_long_work_shows_life_in_a_log_between_announcements(monkeypatch):
    monkeypatch.setattr("vkpass.results.progress.HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", Log())
    with reporting.progress_bar():
        announce("fuzzing", 12, 300)
        assert sys.stderr.heard.wait(60)
    assert "vkpass: fuzzing 12/300 (" in sys.stderr.getvalue()
    assert not set("\x1b\r") & set(sys.stderr.getvalue())


@pytest.mark.parametrize(("setting", "shown"), [("1", True), ("0", False)])
def test_a_check_shows_life_when_called_from_python(monkeypatch, setting, shown):
    monkeypatch.setattr("vkpass.results.progress.HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", Log())
    monkeypatch.setenv("VKPASS_PROGRESS", setting)

    def slow(x):
        sys.stderr.heard.wait(60 if shown else 0.05)
        return x + 1

    vkpass.check_memory(slow, (torch.ones(2),)).assert_ok()
    assert sys.stderr.getvalue().startswith("vkpass: ") == shown


def test_a_terminal_gets_a_bar_that_leaves_stdout_and_the_cursor_alone(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    monkeypatch.setattr(sys, "stderr", Screen())
    with pytest.raises(KeyboardInterrupt), reporting.progress_bar():
        announce("[/bold] case", 12, 300)
        reporting.show(examples.passing())
        raise KeyboardInterrupt
    drawn = sys.stderr.getvalue()
    assert "[/bold] case" in drawn
    assert "12/300" in drawn
    assert drawn.rfind("\x1b[?25h") > drawn.rfind("\x1b[?25l")
    assert sys.stdout.getvalue() == f"{examples.passing()}\n"

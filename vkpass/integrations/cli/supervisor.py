"""Run the command in a child process, so that only vkpass decides the exit code.

A pass, or a library under it, can end its process with any code, even with `os._exit(0)`.
The child keeps the terminal, so `breakpoint()` works in it.
"""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from mmap import mmap
from typing import Any

from vkpass.workers import cause_of_death, die_with_parent

_CRASHED = 1
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_ECHO_SECONDS = 0.5


def supervised(command: Callable[[], Any]) -> Any:
    """`command` ends by raising `SystemExit`. Any other end of its process counts as a crash."""
    if not hasattr(os, "fork"):
        return command()
    ending = mmap(-1, 2)  # The child records here that it finished, and its exit code.
    forwarded = [signal.Signals[name] for name in _FORWARDED]
    sys.stdout.flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, forwarded)  # until each side has its handlers
    if child := os.fork():
        sys.exit(_wait_for(child, forwarded, ending))
    own_id = os.getpid()
    die_with_parent()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _interrupt_once_per_press()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, forwarded)
    try:
        return command()
    except SystemExit as exit:
        if os.getpid() == own_id and isinstance(exit.code, int):  # the user's code may fork
            ending[:] = bytes([True, exit.code % 256])
        gc.freeze()  # Python then exits without a last scan of torch's objects.
        raise


def _wait_for(child: int, forwarded: list[signal.Signals], ending: mmap) -> int:
    received = set()

    def forward(number: int, _: Any) -> None:
        received.add(number)
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in forwarded:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, forwarded)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finished, code = ending[:]
    if finished:
        return code
    if -status in received:
        return 128 - status  # as a shell reports it
    print(f"Error: {cause_of_death(status)} before vkpass had finished.", file=sys.stderr)
    return _CRASHED


def _interrupt_once_per_press() -> None:
    """Ctrl-C arrives twice: from the terminal, and forwarded by the parent."""
    last = -_ECHO_SECONDS

    def interrupt(*_: Any) -> None:
        nonlocal last
        if time.monotonic() - last >= _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)

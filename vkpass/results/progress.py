"""Progress of long work. Checks announce it; a front end listens, or a heartbeat prints it."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context

Listener = Callable[[str, int, int | None], None]

HEARTBEAT_SECONDS = 10.0

INTERRUPTION = {"stopped": "interrupted"}
"""Added to the options of a report when Ctrl-C cuts its check short."""

_listener: ContextVar[Listener | None] = ContextVar("vkpass_progress")


def announce(activity: str, done: int = 0, total: int | None = None) -> None:
    if listener := _listener.get(None):
        listener(activity, done, total)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def shown() -> Iterator[None]:
    """Give a check that was called from Python a heartbeat. It also works as a decorator."""
    is_settled = _listener in copy_context() or os.environ.get("VKPASS_PROGRESS") == "0"
    with nullcontext() if is_settled else heartbeat():
        yield


@contextmanager
def heartbeat() -> Iterator[None]:
    """Print the latest announcement to stderr now and then. Short work prints nothing."""
    started = time.monotonic()
    finished = threading.Event()
    stream = sys.stderr
    latest = "working"

    def update(activity: str, done: int, total: int | None) -> None:
        nonlocal latest
        latest = f"{activity} {count(done, total)}"

    def beat() -> None:
        while not finished.wait(HEARTBEAT_SECONDS):
            line = " ".join("".join(c if c.isprintable() else " " for c in latest).split())
            print(f"vkpass: {line} ({time.monotonic() - started:.0f} s)", file=stream, flush=True)

    thread = threading.Thread(target=beat, name="vkpass-heartbeat", daemon=True)
    thread.start()
    try:
        with listening(update):
            yield
    finally:
        finished.set()
        thread.join()


def count(done: int, total: int | None) -> str:
    return f"{done}/{total}" if total else str(done or "")

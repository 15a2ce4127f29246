"""Progress of long work. Checks announce it; a front end may listen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int | None], None]

INTERRUPTION = {"stopped": "interrupted"}
"""Added to the options of a report when Ctrl-C cuts its check short."""

_listener: ContextVar[Listener | None] = ContextVar("vkpass_progress", default=None)


def announce(activity: str, done: int = 0, total: int | None = None) -> None:
    if listener := _listener.get():
        listener(activity, done, total)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)

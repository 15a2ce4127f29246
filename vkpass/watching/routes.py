"""The link from compiled code to the watch that listens to its calls."""

from collections.abc import Callable
from typing import Any


class Route:
    """Compiled code outlives a watch, and must not keep its graphs and inputs alive."""

    def __init__(self, send: Callable[[Callable[[Any], Any], Any], Any]) -> None:
        self._send: Callable[[Callable[[Any], Any], Any], Any] | None = send
        self._holders = 0

    def __call__(self, function: Callable[[Any], Any], values: Any) -> Any:
        send = self._send
        return send(function, values) if send else function(values)

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._send = None

"""The links from a compile, and from its code, to the watches that listen to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from vkpass.capture.edit import internal_fault
from vkpass.results import Finding
from vkpass.watching.graphs import WatchedGraph
from vkpass.watching.inputs import CallInputs
from vkpass.watching.whole import WholeCall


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


class Subscriber(Protocol):
    """Receives the graphs of a compile, and the inputs that they are called with."""

    listening: bool

    def recorded(self, compilation: Any, graphs: Sequence[WatchedGraph]) -> None:
        """These graphs have been through their passes, and may or may not be called."""

    def called(self, graphs: Sequence[WatchedGraph]) -> None:
        """Their code has run for the first time."""

    def follows(self, graphs: Sequence[WatchedGraph]) -> bool:
        """Whether a call of these graphs at other sizes could change a verdict."""

    def called_again(self, calls: Mapping[WatchedGraph, CallInputs]) -> None:
        """Their code has run at sizes that it had not run at before."""

    def holds(self, route: Route) -> None:
        """It has to release this route when it has judged everything."""

    def judges_stages(self) -> bool:
        """Whether it wants the calls of the whole compiled function."""

    def whole_called(self, call: WholeCall) -> None:
        """The compiled function has run, at sizes that it had not run at before."""

    def failed(self, finding: Finding) -> None:
        """Part of the compile could not be watched."""


@dataclass(frozen=True)
class Subscribers:
    all: Sequence[Subscriber]

    @property
    def active(self) -> list[Subscriber]:
        return [subscriber for subscriber in self.all if subscriber.listening]

    def report_fault(self, error: Exception) -> None:
        for subscriber in self.active:
            subscriber.failed(internal_fault(error))

    @contextmanager
    def faults_contained(self) -> Iterator[None]:
        """A fault inside vkpass is reported, and the user's program goes on."""
        try:
            yield
        except Exception as error:
            self.report_fault(error)

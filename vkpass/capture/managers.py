"""Recording each member of a pass manager as a pass of its own, while the manager runs them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vkpass.capture.calling import OnModule, name_of
from vkpass.capture.recording import Recorder
from vkpass.compat.pass_managers import FX_MANAGERS, calls_routed, passes_replaced
from vkpass.ops.framework import FRAMEWORK


def is_manager(function: Any) -> bool:
    function = function.function if isinstance(function, OnModule) else function
    return isinstance(function, FX_MANAGERS) or FRAMEWORK.is_manager(function)


@contextmanager
def members_recorded(recorder: Recorder, outermost: Any) -> Iterator[None]:
    """Inside the block, `recorder` gets an edit for each pass that `outermost` calls."""
    calling = [getattr(outermost, "__wrapped__", outermost)]

    def run(member: Any, subject: Any, call: Callable[[], Any], adopt: bool) -> Any:
        function = getattr(member, "__wrapped__", member)
        if function is calling[-1] or not recorder.follows(subject):
            return call()
        calling.append(function)

        def announced() -> Any:
            recorder.calls(function)
            return call()

        try:
            return recorder.run(name_of(member), announced, by_inductor=False, adopt=adopt)
        finally:
            calling.pop()

    def on_manager(call: Callable[[], Any], manager: Any, *_: Any, **__: Any) -> Any:
        with passes_replaced(manager, lambda each: _Member(each, run, True)):
            return call()

    def on_pass(call: Callable[[], Any], member: Any, *args: Any, **kwargs: Any) -> Any:
        return run(member, next(iter((*args, *kwargs.values())), None), call, False)

    def recorded(member: Any) -> Any:
        return _Member(member, run, False) if callable(member) else member

    with ExitStack() as stack:
        for kind in FX_MANAGERS:
            stack.enter_context(calls_routed(kind, on_manager))
        for kind in FRAMEWORK.pass_classes():
            stack.enter_context(calls_routed(kind, on_pass))
        held = getattr(outermost, "__dict__", {}).get("passes")
        if type(held) is list and not isinstance(outermost, FX_MANAGERS):
            stack.enter_context(passes_replaced(outermost, recorded))
        yield


class _Member:
    """Takes the place of a pass in a manager's list, and records its calls."""

    def __init__(self, member: Any, run: Callable[..., Any], adopt: bool) -> None:
        self._member, self._run, self._adopt = member, run, adopt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._member, name)

    def __call__(self, subject: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self._member, subject, *args, **kwargs)
        return self._run(self._member, subject, call, self._adopt)

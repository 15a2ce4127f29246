"""Splitting a pass manager into its members, while the manager itself runs them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.fx.passes import pass_manager
from torch.fx.passes.infra.pass_manager import PassManager

from vkpass.capture import vllm
from vkpass.capture.calling import OnModule, name_of
from vkpass.capture.recording import Recorder
from vkpass.compat import patched
from vkpass.compat.pipeline import around, settle_order

_FX_MANAGERS = (PassManager, pass_manager.PassManager)


def is_manager(function: Any) -> bool:
    function = function.function if isinstance(function, OnModule) else function
    return isinstance(function, _FX_MANAGERS) or vllm.is_manager(function)


@contextmanager
def members_recorded(recorder: Recorder, outermost: Any) -> Iterator[None]:
    """Make a pass of its own of each member that `outermost` calls, however it holds them."""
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
            return recorder.run(name_of(member), announced, own=False, adopt=adopt)
        finally:
            calling.pop()

    def on_manager(call: Callable[[], Any], manager: Any, *_: Any, **__: Any) -> Any:
        settle_order(manager)  # its constraints have to see the real members
        with patched(manager, "passes", [_Member(each, run, True) for each in manager.passes]):
            return call()

    def on_vllm_pass(call: Callable[[], Any], member: Any, *args: Any, **kwargs: Any) -> Any:
        return run(member, next(iter((*args, *kwargs.values())), None), call, False)

    with ExitStack() as stack:
        for kind in _FX_MANAGERS:
            stack.enter_context(around(kind, "__call__", on_manager))
        for pass_class in vllm.pass_classes():
            stack.enter_context(around(pass_class, "__call__", on_vllm_pass))
        held = getattr(outermost, "__dict__", {}).get("passes")
        if type(held) is list and not isinstance(outermost, _FX_MANAGERS):
            members = [_Member(each, run, False) if callable(each) else each for each in held]
            stack.enter_context(patched(outermost, "passes", members))
        yield


class _Member:
    """Stands in a manager's list for one of its passes."""

    def __init__(self, member: Any, run: Callable[..., Any], adopt: bool) -> None:
        self._member, self._run, self._adopt = member, run, adopt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._member, name)

    def __call__(self, subject: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self._member, subject, *args, **kwargs)
        return self._run(self._member, subject, call, self._adopt)

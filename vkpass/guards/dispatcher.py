"""A guard that trusts a fast function only after it has matched the stock one on a real call."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from vkpass.guards.dispatcher_trial import Call, Trial
from vkpass.results import UsageError

Function = Callable[..., Any]


class FallbackWarning(RuntimeWarning):
    """The fast function will not be used again. The message says why."""


def checked_dispatch(
    stock: Function,
    fast: Function,
    *,
    eligible: Callable[..., bool] | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> Function:
    """A function that calls `fast` where `eligible(*args, **kwargs)` holds, and `stock` elsewhere.

    The first eligible call returns what `stock` returns, and tries `fast` on copies of its
    arguments. If the results or the arguments then differ, it warns, and `stock` takes every call
    from there on. Without a tolerance they have to match bit for bit.

    The function's `state` is "unchecked", "fast" or "stock".
    """
    for name, function in {"stock": stock, "fast": fast, "eligible": eligible}.items():
        if not callable(function) and (name, function) != ("eligible", None):
            raise UsageError(f"{name} should be a function, not {function!r}")
    for name, tolerance in {"rtol": rtol, "atol": atol}.items():
        if not (isinstance(tolerance, int | float) and tolerance >= 0):
            raise UsageError(f"{name} should be a number of at least 0, not {tolerance!r}")
    checking = threading.Lock()

    def unchecked(*args: Any, **kwargs: Any) -> Any:
        # A call that arrives during the check, from another thread or by recursion, does not wait.
        if torch.compiler.is_compiling() or not checking.acquire(blocking=False):
            return stock(*args, **kwargs)
        try:
            if chosen[0] is unchecked and (call := Call(args, kwargs)).can_be_checked:
                return check(call)
        finally:
            checking.release()
        return stock(*args, **kwargs)

    def check(call: Call) -> Any:
        trial = Trial(call, rtol=rtol, atol=atol)
        call.result = stock(*call.args, **call.kwargs)
        objection = trial.objection(stock, fast)
        if not objection and trial.was_idle():
            return call.result
        chosen[0] = stock if objection else fast
        vars(dispatch)["state"] = "stock" if objection else "fast"
        if objection:
            message = f"using {_name(stock)} instead of {_name(fast)} from now on: {objection}"
            warnings.warn(message, FallbackWarning, stacklevel=4)
        return call.result

    chosen: list[Function] = [unchecked]  # what takes the eligible calls

    @functools.wraps(stock, updated=())
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        target = chosen[0] if not eligible or eligible(*args, **kwargs) else stock
        return target(*args, **kwargs)

    vars(dispatch)["state"] = "unchecked"
    return dispatch


def _name(function: Function) -> str:
    return getattr(function, "__qualname__", None) or repr(function)

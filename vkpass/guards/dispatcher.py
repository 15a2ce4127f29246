"""A guard that trusts a fast function only after it has matched the stock one on a real call."""

import functools
import inspect
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from vkpass.guards.dispatch_check import DispatchCheck, RecordedCall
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

    The first eligible call returns what `stock` returns, and also runs `fast` on copies of the
    arguments. If the results or the arguments then differ, it warns, and every later call goes to
    `stock`. Without a tolerance, they must match bit for bit.

    The returned function's `state` attribute is "unchecked", "fast" or "stock".
    """
    for name, function in {"stock": stock, "fast": fast, "eligible": eligible}.items():
        if not callable(function) and (name, function) != ("eligible", None):
            raise UsageError(f"{name} should be a function, not {function!r}")
    for name, tolerance in {"rtol": rtol, "atol": atol}.items():
        if not (isinstance(tolerance, int | float) and tolerance >= 0):
            raise UsageError(f"{name} should be a number of at least 0, not {tolerance!r}")
    fast, eligible = _with_defaults_of(stock, fast), _with_defaults_of(stock, eligible)
    checking = threading.Lock()

    def unchecked(*args: Any, **kwargs: Any) -> Any:
        # A call that arrives during the check, from another thread or by recursion, does not wait.
        if torch.compiler.is_compiling() or not checking.acquire(blocking=False):
            return stock(*args, **kwargs)
        try:
            if chosen[0] is unchecked and (call := RecordedCall(args, kwargs)).has_values():
                return check(call)
        finally:
            checking.release()
        return stock(*args, **kwargs)

    def check(call: RecordedCall) -> Any:
        comparison = DispatchCheck(call, rtol=rtol, atol=atol)
        call.result = stock(*call.args, **call.kwargs)
        mismatch = comparison.mismatch(stock, fast)
        if not mismatch and comparison.was_empty():
            return call.result
        chosen[0] = stock if mismatch else fast
        vars(dispatch)["state"] = "stock" if mismatch else "fast"
        if mismatch:
            message = f"using {_name(stock)} instead of {_name(fast)} from now on: {mismatch}"
            warnings.warn(message, FallbackWarning, stacklevel=4)
        return call.result

    chosen: list[Function] = [unchecked]  # the function that eligible calls go to

    @functools.wraps(stock, updated=())
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        target = chosen[0] if not eligible or eligible(*args, **kwargs) else stock
        return target(*args, **kwargs)

    vars(dispatch)["state"] = "unchecked"
    return dispatch


def _with_defaults_of(stock: Function, function: Any) -> Any:
    """If `function` has the parameters of `stock`, a copy of it that also has the same defaults.

    Otherwise a call that omits an argument could mean one thing to each of them.
    """
    if not (inspect.isfunction(stock) and inspect.isfunction(function)):
        return function
    if _parameters(stock) != _parameters(function):
        return function
    copied = types.FunctionType(
        function.__code__, function.__globals__, None, stock.__defaults__, function.__closure__
    )
    copied.__kwdefaults__, copied.__qualname__ = stock.__kwdefaults__, function.__qualname__
    return copied


def _parameters(function: Function) -> list[tuple[str, Any]]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    return [(name, parameter.kind) for name, parameter in parameters.items()]


def _name(function: Function) -> str:
    return getattr(function, "__qualname__", None) or repr(function)

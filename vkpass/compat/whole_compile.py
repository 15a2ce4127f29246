"""Patches around a whole compile: Dynamo's frames, and running compiled code again for a check."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from vkpass.compat import around, patched, require
from vkpass.compat.core import TracingContext
from vkpass.compat.inductor import COMPILE_FX

StandIn = Callable[[Any, Callable[..., Any]], Callable[..., Any]]
"""Gets a watched piece of code and the function that runs it. Returns the function to run."""


class _State(threading.local):
    stand_in: StandIn | None = None


_state = _State()


def checking(stand_in: StandIn = lambda code, run: run) -> AbstractContextManager[None]:
    """Mark this thread's calls and compiles as vkpass's own, so that no watch records them."""
    return patched(_state, "stand_in", stand_in)


def is_checking() -> bool:
    return _state.stand_in is not None


def stand_in_for(code: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    return _state.stand_in(code, run) if _state.stand_in else run


def cuda_graphs_bypassed() -> AbstractContextManager[None]:
    """Code compiled in the block skips its CUDA graphs in a check.

    A replay would overwrite the results that the user still holds.
    """

    def route(call: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        plain, replayed = args[0] if args else kwargs["model"], call()
        return lambda inputs: plain(inputs) if is_checking() else replayed(inputs)

    return around(require(COMPILE_FX), "cudagraphify", route)


def written_positions(count: int, held: int) -> set[int]:
    """What the Dynamo graph that is being compiled may write, of its inputs and then attributes."""
    everything = set(range(count + held))
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    if metadata is None:
        return everything
    inputs = metadata.input_info
    written = {i for i, info in enumerate(inputs) if info.mutates_data or info.mutates_metadata}
    # AOTAutograd numbers the inputs anew when it merges aliases or lifts parameters.
    return everything if written and (held or len(inputs) != count) else written


def through_aot_autograd(
    function: Callable[..., Any], *, decompose: bool, dynamic: bool
) -> Callable[..., Any]:
    """`function` as AOTAutograd traces it, with or without Inductor's decompositions.

    Either way it draws the random numbers that eager mode draws.
    """
    table = require("torch._inductor.decomposition:decompositions") if decompose else {}
    nop = require("torch._functorch.compilers:nop")
    trace = require("torch._functorch.aot_autograd:aot_function")
    return trace(
        function, nop, decompositions=table, dynamic=dynamic, keep_inference_input_mutations=True
    )


@contextmanager
def contexts_closed() -> Iterator[None]:
    """A Dynamo graph enters and leaves contexts with plain calls, and may stop in between."""
    functorch, autograd = torch._C._functorch, torch._C._autograd
    forward_ad = require("torch.autograd.forward_ad")
    depth, dual_level = functorch.get_dynamic_layer_stack_depth(), forward_ad._current_level
    no_hooks = autograd._saved_tensors_hooks_get_disabled_error_message()
    autocasts = torch.autocast_increment_nesting() - 1
    try:
        with torch._C._PreserveDispatchKeyGuard(), torch.set_grad_enabled(torch.is_grad_enabled()):
            try:
                yield
            finally:
                functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
    finally:
        while forward_ad._current_level > dual_level:
            forward_ad.exit_dual_level()
        if no_hooks is None:
            autograd._saved_tensors_hooks_enable()
        while torch.autocast_decrement_nesting() > autocasts:
            pass
        torch.clear_autocast_cache()


@contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    """A `checkpoint` around the user's call would count what a check saves for backward."""
    autograd, hooks = torch._C._autograd, []
    while top := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pack, unpack in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(pack, unpack)


def kernel_names(code: Any) -> list[str]:
    """The fused kernels of some generated code."""
    scope = getattr(inspect.unwrap(code), "__globals__", {}) if callable(code) else {}
    return [name for name in scope if name.startswith(("cpp_fused", "triton_")) and "fused" in name]


@dataclass(frozen=True)
class Frame:
    """One call that Dynamo has captured, which has not run yet."""

    original: Callable[..., Any]
    rewritten: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


def frames_routed(
    handler: Callable[[Callable[[], Callable[[], Frame] | None]], None],
) -> AbstractContextManager[None]:
    """Call `handler(convert)` for each frame that Dynamo meets. It must call `convert` once.

    That returns a function which describes the frame, or None if Dynamo left the frame alone.
    """

    def route(call: Callable[[], Any], _: Any, frame: Any, *__: Any, **___: Any) -> Any:
        results = []

        def convert() -> Callable[[], Frame] | None:
            results.append(call())
            guarded = getattr(results[0], "guarded_code", None)
            return guarded and (lambda: _described(frame, guarded.code))

        handler(convert)
        return results[0]

    return around(require("torch._dynamo.convert_frame:CatchErrorsWrapper"), "__call__", route)


def _described(frame: Any, rewritten: Any) -> Frame:
    code, values = frame.f_code, frame.f_locals
    names = iter(code.co_varnames)
    args = [values[next(names)] for _ in range(code.co_argcount)]
    kwargs = {name: values[name] for name in [next(names) for _ in range(code.co_kwonlyargcount)]}
    if code.co_flags & inspect.CO_VARARGS:
        args += values[next(names)]
    if code.co_flags & inspect.CO_VARKEYWORDS:
        kwargs |= values[next(names)]
    old, new = (FunctionType(c, frame.f_globals, closure=frame.closure) for c in (code, rewritten))
    return Frame(old, new, args, kwargs)


@contextmanager
def nothing_compiled() -> Iterator[None]:
    """Functions under `torch.compile` run as plain Python."""
    with torch.compiler.set_stance("force_eager"):
        yield

"""Patches that intercept every Triton launch, to trace it as a node or to run it."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vkpass.compat import patched, require
from vkpass.compat.core import KERNEL_WRAP, TRITON_FUNCTIONAL, TRITON_MUTATION, FakeTensor
from vkpass.compat.triton_analysis import writes_known_to_torch
from vkpass.compat.triton_nodes import gpu_target, jit_function, omitted_defaults, raw_triton_launch
from vkpass.compat.triton_tuning import best_configs_kept, publish, run_tuned
from vkpass.results import Undecidable

_wrap = require(KERNEL_WRAP)
_Wrapper = require(f"{KERNEL_WRAP}:TraceableTritonKernelWrapper")
_hopifier = require(f"{KERNEL_WRAP}:tracing_triton_hopifier_singleton")
_FunctionalTensor = require("torch._subclasses.functional_tensor:FunctionalTensor")
_hidden_from_dynamo = require("torch._compile:_disable_dynamo")
_ANALYSIS_PARAMETERS = ("kernel_idx", "constant_args_idx", "kwargs", "tma_descriptor_metadata")


@dataclass(eq=False)
class KernelCall:
    """One launch of a `@triton.jit` function, after autotuning and heuristics."""

    kernel: Any
    arguments: dict[str, Any]
    """By parameter name, in order, with defaults filled in."""
    options: dict[str, Any]
    """Keywords for the compiler, such as `num_warps`."""
    grid: tuple[int, int, int]
    written: set[str] = field(default_factory=set)
    """The arguments that the interpreter saw written."""
    written_elsewhere: set[str] = field(default_factory=set)
    """The other tensors that it saw written, through pointers cast from integers."""
    undefined_lanes: Callable[[str], int] | None = None
    """Given the source line of a load without `other`, returns the byte for its masked lanes."""

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(named_tensors(self.arguments))

    @property
    def interpreted(self) -> bool:
        return _on_cpu(self.tensors)

    def program(self, position: int) -> tuple[int, int, int]:
        """The ids of the program at a position in the grid, counted with x fastest."""
        x, y, _ = (max(size, 1) for size in self.grid)
        return position % x, position // x % y, position // (x * y)


def named_tensors(arguments: Mapping[Any, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors among a kernel's arguments, also those in tuples and descriptors."""
    for name, value in arguments.items():
        if isinstance(value, tuple):
            yield from named_tensors({f"{name}[{i}]": item for i, item in enumerate(value)})
        elif isinstance(value, torch.Tensor):
            yield name, value
        elif isinstance(getattr(value, "base", None), torch.Tensor):
            yield name, value.base


def _on_cpu(tensors: Mapping[str, torch.Tensor]) -> bool:
    return all(t.is_cpu for t in tensors.values()) if tensors else not torch.cuda.is_available()


Launcher = Callable[[KernelCall, Callable[[], Any]], Any]
"""Runs a call. Its second argument launches the real kernel."""


_overrides = SimpleNamespace(wrap=None, divert=None)


def launches_unwrapped() -> AbstractContextManager[None]:
    """Make `wrap_triton` launch its kernel directly."""
    return require("torch._library.triton:set_wrap_triton_enabled")(False)


def launches_wrapped(launch: Callable[[dict[str, Any]], Any]) -> AbstractContextManager[None]:
    """Hand each launch to `launch`, as the keywords that `wrap_triton` gives its operator."""
    return patched(_overrides, "wrap", launch)


@contextmanager
def launches_diverted() -> Iterator[list[KernelCall]]:
    """Yield a list that gains each launch, also one on fake tensors. None of them runs."""
    calls: list[KernelCall] = []
    with patched(_overrides, "divert", calls.append):
        yield calls


@contextmanager
def launches_routed(run: Launcher) -> Iterator[None]:
    jit = require("triton.runtime.jit:JITFunction")
    autotuner = require("triton.runtime.autotuner:Autotuner")
    heuristics = require("triton.runtime.autotuner:Heuristics")
    detection = require("torch.utils._triton")
    has_triton = require("torch.utils._triton:has_triton")
    with ExitStack() as stack:
        stack.enter_context(gpu_target())
        stack.enter_context(best_configs_kept())
        for owner, name, replacement in (
            (jit, "run", _traceable(partial(_run_jit, jit.run, run))),
            (autotuner, "run", _traceable(_run_tuned)),
            (heuristics, "run", _hidden_from_dynamo(heuristics.run)),
            (_wrap, "get_mutated_tensors", partial(_writes_or_refuse, _wrap.get_mutated_tensors)),
            (detection, "has_triton", _present_for_dynamo(has_triton, stack)),
        ):
            stack.enter_context(patched(owner, name, replacement))
        if require("triton:knobs").runtime.interpret:
            for owner in (require("triton.runtime.interpreter:InterpretedFunction"), autotuner):
                stack.enter_context(patched(owner, "run", _refuse_stock_interpreter))
        for operator in (TRITON_MUTATION, TRITON_FUNCTIONAL):  # for models without weights
            keys = operator.non_fallthrough_keys.remove(torch._C.DispatchKey.AutogradMeta)
            stack.enter_context(patched(operator, "non_fallthrough_keys", keys))
        yield


def _refuse_stock_interpreter(*args: Any, **kwargs: Any) -> None:
    raise Undecidable(
        "unset TRITON_INTERPRET: with it, launches cannot be traced, and bf16 and fp8 come out "
        "wrong; vkpass runs kernels on a CPU without it"
    )


def _present_for_dynamo(has_triton: Callable[..., bool], stack: ExitStack) -> Callable[..., bool]:
    """A `has_triton` that is true for Dynamo even without a GPU, and unchanged for other callers.

    Modules that are imported inside the block keep this function, so it turns itself off on exit.
    """
    active = [True]
    stack.callback(active.clear)

    @wraps(has_triton)
    def replacement(**options: Any) -> bool:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        for_dynamo = bool(active) and caller.startswith("torch._dynamo.variables")
        return for_dynamo or has_triton(**options)

    return replacement


def _writes_or_refuse(original: Callable[..., list[str]], *args: Any, **keywords: Any) -> list[str]:
    """Replaces `get_mutated_tensors`, whose parameters are named like a launch node's keywords."""
    launch = {**dict(zip(_ANALYSIS_PARAMETERS, args, strict=False)), **keywords}
    kwargs = launch["kwargs"]
    try:
        return [name for name in writes_known_to_torch({**launch, "grid": []}) if name in kwargs]
    except Undecidable:
        if not any(tensor.is_cuda for _, tensor in named_tensors(kwargs)):
            raise
    return original(**launch)  # A real compile must continue, so let torch warn.


def _traceable(run: Callable[..., Any]) -> Callable[..., Any]:
    def method(kernel: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if hasattr(kernel, "configs"):  # also for a launch that is only traced
            publish(kernel, kernel.configs[0])
        if _overrides.divert:
            return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        tensors = dict(named_tensors({**dict(enumerate(args)), **kwargs})).values()
        if not warmup and (get_proxy_mode() is not None or any(map(_is_functional, tensors))):
            return raw_triton_launch(**as_node_kwargs(kernel, grid, args, kwargs))
        if any(tensor.is_meta or isinstance(tensor, FakeTensor) for tensor in tensors):
            return None
        if (wrap := _overrides.wrap) and not warmup:
            with patched(_overrides, "wrap", None):
                return wrap(as_node_kwargs(kernel, grid, args, kwargs))
        return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    return _hidden_from_dynamo(method)


def _is_functional(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, _FunctionalTensor) or torch._is_functional_tensor(tensor)


def as_node_kwargs(
    kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords of the node that `wrap_triton` makes of a launch."""
    name = jit_function(kernel).__name__
    given = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
    for parameter, value in given.items():
        if not isinstance(value, torch.Tensor) and any(named_tensors({parameter: value})):
            raise Undecidable(
                f"a graph cannot hold argument {parameter} of kernel {name}: "
                f"its tensors are inside a {type(value).__name__}"
            )
    keywords = {**kwargs, **omitted_defaults(kernel, given)}
    if keywords.get("num_ctas") == 1:  # torch rejects this keyword, even at its default.
        del keywords["num_ctas"]
    found: dict[str, Any] = {}
    try:
        wrapper = _Wrapper(kernel, None, grid)
        with patched(_wrap, "triton_kernel_wrapper_mutation", found.update):
            _hopifier.call_triton_kernel(wrapper, args, keywords, None)
    except RuntimeError as error:  # torch supports only part of `triton.autotune`
        raise Undecidable(f"a graph cannot hold a launch of kernel {name}: {error}") from error
    return found


def _run_jit(
    original: Callable[..., Any],
    run: Launcher,
    kernel: Any,
    /,
    *args: Any,
    grid: Any,
    warmup: bool,
    **kwargs: Any,
) -> Any:
    launch = partial(original, kernel, *args, grid=grid, warmup=warmup, **kwargs)
    if warmup:
        return launch() if torch.cuda.is_available() else None
    call = bound_call(kernel, args, kwargs, grid)
    if _overrides.divert:
        return _overrides.divert(call)
    if call.interpreted:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
    return run(call, launch)


def bound_call(
    kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any
) -> KernelCall:
    options = {name: value for name, value in kwargs.items() if name not in kernel.arg_names}
    try:
        bound = kernel.signature.bind(*args, **{k: kwargs[k] for k in kwargs.keys() - options})
    except TypeError as error:
        raise TypeError(f"kernel {kernel.__name__}: {error}") from None
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    sizes = tuple(grid(arguments) if callable(grid) else grid)
    x, y, z = (int(size) for size in sizes + (1,) * (3 - len(sizes)))
    return KernelCall(kernel, arguments, options, (x, y, z))


def _run_tuned(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = dict(named_tensors({**dict(enumerate(args)), **kwargs}))
    return run_tuned(tuner, args, kwargs, interpreted=_on_cpu(tensors))

"""Triton launches as graph nodes. Imports without Triton."""

import logging
import re
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from logging.handlers import BufferingHandler
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vkpass.compat import optional, patched, require
from vkpass.compat.core import TRITON_FUNCTIONAL, TRITON_MUTATION, no_dispatch_modes
from vkpass.results import Undecidable

_wrap = require("torch._higher_order_ops.triton_kernel_wrap")
_infer_writes = require("torch._higher_order_ops.triton_kernel_wrap:get_mutated_tensors")
_generate_ir = require("torch._higher_order_ops.triton_kernel_wrap:generate_ttir")
_table = require("torch._higher_order_ops.triton_kernel_wrap:kernel_side_table")

COPIES_DROP_OFFSET = bool(optional("torch._higher_order_ops.user_kernel_hop:clone_mutated_arg"))
"""Whether `TRITON_FUNCTIONAL` puts its copy of a dense argument at the start of a storage."""

_TRACED_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NARROW_IR = re.compile(r"(?<![\w%@.\"])(?:\d+x)*(?:b?f16|f8E\w+)\b|tt\.dot|inline_asm")


@torch.fx.node.has_side_effect
def raw_triton_launch(**launch: Any) -> None:
    """A `kernel[grid](...)` that was not wrapped. It takes the keywords of `TRITON_MUTATION`."""
    mode = get_proxy_mode()
    TRITON_MUTATION(**launch)
    if mode is not None:
        newest = next(iter(reversed(mode.tracer.graph.nodes)))
        if newest.target is TRITON_MUTATION:  # functionalization makes another node of it
            newest.target = raw_triton_launch
            newest._rename(raw_triton_launch.__name__)


def is_launch(target: Any) -> bool:
    return target is raw_triton_launch or target is TRITON_MUTATION or target is TRITON_FUNCTIONAL


def viewed_bases(node_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By argument, the tensor whose storage `TRITON_FUNCTIONAL` copies for a view with gaps."""
    return dict(node_kwargs.get("tensor_bases") or {})


def mutation_keywords(node_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `TRITON_FUNCTIONAL`, less those that say what to copy."""
    return {k: v for k, v in node_kwargs.items() if k not in ("tensors_to_clone", "tensor_bases")}


@dataclass(frozen=True, eq=False)
class Launch:
    """A launch node with its side-table indices resolved."""

    kernel: Any
    """A `JITFunction`, or an `Autotuner` around one."""
    name: str
    constants: dict[str, Any]
    """The arguments that a graph cannot hold, such as Triton dtypes."""
    grid: list[Any]
    """One grid for each autotune config."""
    arguments: dict[str, Any]
    """The arguments in the graph: tensors and scalars, `tl.constexpr` ones too."""
    key: Hashable
    """Equal for the same kernel, `constants` and options. Leaves out `grid` and `arguments`."""


def read_launch(node_kwargs: Mapping[str, Any]) -> Launch:
    kernel = _table.get_kernel(node_kwargs["kernel_idx"])
    constants = dict(_table.get_constant_args(node_kwargs["constant_args_idx"]))
    options = [node_kwargs.get(name) or () for name in ("tma_descriptor_metadata", "launch_kwargs")]
    return Launch(
        kernel=kernel,
        name=jit_function(kernel).__name__,
        constants=constants,
        grid=list(node_kwargs["grid"]),
        arguments=dict(node_kwargs["kwargs"]),
        key=(_kernel_key(kernel), frozen(constants), frozen(options)),
    )


def jit_function(kernel: Any) -> Any:
    """The `@triton.jit` function under any autotune and heuristics decorators."""
    while not hasattr(kernel, "params"):
        kernel = kernel.fn
    return kernel


def _kernel_key(kernel: Any) -> Hashable:
    # torch makes a new autotuner for each launch that passes `num_warps`.
    if not hasattr(kernel, "configs"):
        return frozen(kernel)
    configs = [vars(config) for config in kernel.configs]
    tuning = (configs, kernel.keys, kernel.reset_to_zero, kernel.restore_value)
    return _kernel_key(kernel.fn), frozen(tuning)


@dataclass(frozen=True)
class _Identity:
    address: int
    text: str


def frozen(value: Any) -> Hashable:
    """A hashable stand-in that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    kind = type(value)
    if isinstance(value, Mapping):
        return tuple((name, frozen(value[name])) for name in sorted(value))
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    if kind.__name__ == "constexpr":
        return frozen(value.value)
    plain = value is None or isinstance(value, int | float | str | torch.dtype)
    if plain or kind.__module__.startswith("triton.language"):
        return kind.__name__, repr(value)
    return _Identity(id(value), getattr(value, "__name__", kind.__name__))


def writes_known_to_torch(node_kwargs: Mapping[str, Any]) -> list[str]:
    """The arguments that torch infers the kernel to write. Raises `Undecidable` if it cannot.

    torch looks only at the first autotune config.
    """
    return list(_inferred_writes(_Specialisation(node_kwargs)))


def written_by(node_kwargs: Mapping[str, Any]) -> list[str]:
    """The same analysis for every autotune config, since any of them may run."""
    special = _Specialisation(node_kwargs)
    return list(dict.fromkeys([*_inferred_writes(special), *_writes_of_later_configs(special)]))


def writes_through_pointers(node_kwargs: Mapping[str, Any]) -> bool:
    """True if the kernel makes pointers of integers, and so can reach more than its arguments."""
    return any("tt.int_to_ptr" in text for text in _intermediate(_Specialisation(node_kwargs)))


def rounds_narrowly(node_kwargs: Mapping[str, Any]) -> bool:
    """True if the kernel, given float32 tensors, might still compute in less than float32."""
    try:
        texts = _intermediate(_Specialisation(node_kwargs, widened=True))
    except Undecidable:
        return True
    return any(_NARROW_IR.search(text) for text in texts)


class _Specialisation:
    """What Triton's front end needs of a launch. Launches that compile alike compare equal."""

    def __init__(self, node_kwargs: Mapping[str, Any], *, widened: bool = False) -> None:
        launch = read_launch(node_kwargs)
        self.kernel, self.name = launch.kernel, launch.name
        self.descriptors = node_kwargs.get("tma_descriptor_metadata") or {}
        parameters = {p.name: p for p in jit_function(launch.kernel).params}
        given = {**launch.arguments, **launch.constants}
        self.values = {
            name: _stand_in(value, parameters[name].is_constexpr, widened)
            for name, value in {**omitted_defaults(launch.kernel, given), **given}.items()
            if name in parameters
        }
        described = {
            name: (value.dtype,) if isinstance(value, torch.Tensor) else value
            for name, value in self.values.items()
        }
        self.key = (launch.key, frozen(described))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Specialisation) and self.key == other.key


def omitted_defaults(kernel: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that a launch relies on. Without them torch's analysis fails."""
    tuned = {name for config in getattr(kernel, "configs", ()) for name in config.all_kwargs()}
    layer = kernel
    while layer is not jit_function(kernel):
        tuned.update(getattr(layer, "values", ()))
        layer = layer.fn
    open_names = (p for p in layer.params if p.name not in given and p.name not in tuned)
    return {p.name: p.default for p in open_names if p.has_default}


def _stand_in(value: Any, is_constexpr: bool, widened: bool) -> Any:
    if isinstance(value, torch.fx.Node):
        value = value.meta.get("val", value.meta.get("example_value", value))
    if isinstance(value, torch.Tensor):
        widen = widened and value.dtype in (torch.float16, torch.bfloat16)
        with no_dispatch_modes():
            return torch.empty(2, dtype=torch.float32 if widen else value.dtype, device="cpu")
    if isinstance(value, torch.SymBool):
        return True
    if isinstance(value, torch.SymFloat) or (isinstance(value, float) and not is_constexpr):
        return 2.0
    small = type(value) is int and abs(value) < 2**31 and not is_constexpr
    return 2 if small or isinstance(value, _TRACED_SCALARS) else value


@lru_cache(maxsize=1024)
def _inferred_writes(special: _Specialisation) -> tuple[str, ...]:
    return _analysed_writes(special, special.kernel, special.values)


@lru_cache(maxsize=1024)
def _writes_of_later_configs(special: _Specialisation) -> tuple[str, ...]:
    function, written = jit_function(special.kernel), list[str]()
    for values in _values_by_config(special)[1:]:
        try:
            written += _analysed_writes(special, function, values)
        except Undecidable as error:
            if not _is_rejection(error.__cause__):
                raise
    return tuple(written)


def _values_by_config(special: _Specialisation) -> list[dict[str, Any]]:
    """The kernel's arguments under each config, without repeats."""
    names = jit_function(special.kernel).arg_names
    tunings = [config.all_kwargs() for config in getattr(special.kernel, "configs", ())] or [{}]
    merged = ({k: v for k, v in {**special.values, **t}.items() if k in names} for t in tunings)
    return list({frozen(values): values for values in merged}.values())


def _is_rejection(error: BaseException | None) -> bool:
    """True if a `tl.static_assert` rules the config out, so that it never runs."""
    rejection = require("triton.compiler.errors:CompileTimeAssertionFailure")
    return error is not None and (isinstance(error, rejection) or _is_rejection(error.__cause__))


def _analysed_writes(
    special: _Specialisation, kernel: Any, values: Mapping[str, Any]
) -> tuple[str, ...]:
    indices = _table.add_kernel(kernel), _table.add_constant_args({})
    logger, failures = logging.Logger("analysis", logging.WARNING), BufferingHandler(sys.maxsize)
    logger.addHandler(failures)
    # When the analysis fails, torch logs a warning and says that everything is written.
    with gpu_target(), no_dispatch_modes(), patched(_wrap, "log", logger):
        written = _infer_writes(*indices, dict(values), special.descriptors)
    for failure in failures.buffer:
        if failure.exc_info:
            raise _unanalysable(special.name, failure.exc_info[1]) from failure.exc_info[1]
    return tuple(written)


@lru_cache(maxsize=256)
def _intermediate(special: _Specialisation) -> tuple[str, ...]:
    """Triton's IR for each autotune config."""
    function, texts = jit_function(special.kernel), []
    for number, values in enumerate(_values_by_config(special)):
        try:
            with gpu_target(), no_dispatch_modes():
                module = _generate_ir(function, values, special.descriptors)[0]
        except Exception as error:
            if number and _is_rejection(error):
                continue
            raise _unanalysable(special.name, error) from error
        texts.append(re.sub(r'"[^"\n]*"', "", str(module)))  # file and variable names
    return tuple(texts)


def _unanalysable(name: str, error: BaseException | None) -> Undecidable:
    return Undecidable(f"torch cannot tell what kernel {name} writes: {last_words(error)}")


def last_words(error: BaseException | None) -> str:
    """The reason in a Triton error, which comes after a listing of the kernel."""
    while error is not None and hasattr(error, "src") and error.__cause__ is not None:
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def default_target() -> Any:
    """The GPU that kernels are built for when there is none: an H100."""
    return require("triton.backends.compiler:GPUTarget")("cuda", 90, 32)


class _NoDriver:
    get_current_target = staticmethod(default_target)


@contextmanager
def gpu_target() -> Iterator[None]:
    """Give Triton's front end a target on a machine without a GPU."""
    driver = require("triton.runtime.driver:driver")
    if driver._active is not None or torch.cuda.is_available() or torch.xpu.is_available():
        yield
    else:
        with patched(driver, "_active", _NoDriver()):
            yield

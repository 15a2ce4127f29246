"""Triton launches as graph nodes. Imports without Triton."""

import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vkpass.compat import optional, patched, require
from vkpass.compat.core import KERNEL_TABLE, TRITON_FUNCTIONAL, TRITON_MUTATION, pytree

COPIES_DROP_OFFSET = bool(optional("torch._higher_order_ops.user_kernel_hop:clone_mutated_arg"))
"""Whether `TRITON_FUNCTIONAL` puts its copy of a dense argument at the start of a storage."""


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
    """For each argument that is a view with gaps, the base that `TRITON_FUNCTIONAL` copies."""
    return dict(node_kwargs.get("tensor_bases") or {})


def mutation_keywords(node_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a `TRITON_FUNCTIONAL` node, without those that say what to copy."""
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
    kernel = KERNEL_TABLE.get_kernel(node_kwargs["kernel_idx"])
    constants = dict(KERNEL_TABLE.get_constant_args(node_kwargs["constant_args_idx"]))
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


def frozen(value: Any) -> Hashable:
    """A hashable key for a value. It distinguishes 1, 1.0 and True, and 0.0 from -0.0."""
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
    return id(value), getattr(value, "__name__", kind.__name__)


def frozen_layouts(value: Any) -> Hashable:
    """Like `frozen`, but tensors of one dtype and layout are equal."""
    return frozen(
        pytree.tree_map_only(torch.Tensor, lambda t: (t.dtype, t.shape, t.stride()), value)
    )


def omitted_defaults(kernel: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that a launch relies on. Without them torch's analysis fails."""
    tuned = {name for config in getattr(kernel, "configs", ()) for name in config.all_kwargs()}
    layer = kernel
    while layer is not jit_function(kernel):
        tuned.update(getattr(layer, "values", ()))
        layer = layer.fn
    open_names = (p for p in layer.params if p.name not in given and p.name not in tuned)
    return {p.name: p.default for p in open_names if p.has_default}


def last_words(error: BaseException | None) -> str:
    """The reason in a Triton error, which comes after a listing of the kernel."""
    while error is not None and hasattr(error, "src") and error.__cause__ is not None:
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@cache
def default_target() -> Any:
    """The GPU that kernels are built for when there is none: an H100."""
    return require("triton.backends.compiler:GPUTarget")("cuda", 90, 32)


_PROBING_LIBRARIES = ("fla",)
"""These take a target to mean that CUDA works, and would call it while they are imported."""


def _current_target() -> Any:
    if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in _PROBING_LIBRARIES:
        raise RuntimeError("there is no GPU")
    return default_target()


@contextmanager
def gpu_target() -> Iterator[None]:
    """Give Triton's front end a target on a machine without a GPU."""
    driver = require("triton.runtime.driver:driver")
    if driver._active is not None or torch.cuda.is_available() or torch.xpu.is_available():
        yield
    else:
        with patched(driver, "_active", SimpleNamespace(get_current_target=_current_target)):
            yield


def is_rejected_config(error: BaseException) -> bool:
    """True for a failed `tl.static_assert`, which makes an autotuner skip the config."""
    return isinstance(error, require("triton.compiler.errors:CompileTimeAssertionFailure"))

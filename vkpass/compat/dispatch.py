"""Reaching inside custom ops and higher-order ops from a dispatch mode."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from vkpass.compat import require
from vkpass.compat.core import AUTO_FUNCTIONALIZED, AUTO_FUNCTIONALIZED_V2, KERNEL_TABLE
from vkpass.compat.custom_ops import DEFINITIONS

DispatchKey = require("torch._C:DispatchKey")

CLONE_OPTIONS = {
    AUTO_FUNCTIONALIZED: "_only_clone_these_tensors",
    AUTO_FUNCTIONALIZED_V2: "_only_clone_these_bases",
}
"""The keyword by which each wrapper's kernel takes the decision of reinplacing."""


def dense_kernel(hop: Any) -> Callable[..., Any]:
    """What a higher-order op does on real tensors."""
    return hop.py_kernels[DispatchKey.CompositeExplicitAutograd]


@cache
def _backend_keys(device_type: str) -> Any:
    name = require("torch._C:_dispatch_key_for_device")(device_type)
    return require("torch._C:DispatchKeySet")(getattr(DispatchKey, name))


def call_kernel(
    op: Any, device: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call an op's own kernel, past the dispatch mode, which still sees what the kernel calls."""
    return op.redispatch(_backend_keys(device.type), *args, **kwargs)


@cache
def is_composite(op: Any) -> bool:
    """An op that is defined by the ops that it calls."""
    return op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)


@cache
def is_written_in_python(op: Any) -> bool:
    """False for a compiled kernel, which may misread a dtype that it does not expect."""
    if op.name() in DEFINITIONS:
        return True
    registrations = require("torch._C:_dispatch_dump")(op.name())
    return not any(suffix in registrations for suffix in (".cpp:", ".cu:", ".cc:", ".h:"))


def launch_keywords(kernel: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that a node would have for this launch, as far as analysing the kernel goes."""
    indices = {"kernel_idx": KERNEL_TABLE.add_kernel(kernel), "constant_args_idx": _no_constants()}
    return {**indices, "grid": [], "kwargs": dict(arguments)}


def _no_constants() -> int:
    """Not cached, as `torch.compiler.reset` empties the table."""
    empty = (index for index, constants in KERNEL_TABLE.constant_args.items() if not constants)
    index = next(empty, None)
    return KERNEL_TABLE.add_constant_args({}) if index is None else index

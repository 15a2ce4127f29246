"""Lets a dispatch mode see the ops that custom ops and higher-order ops call."""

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
"""For each wrapper, the keyword that tells its kernel which operands to clone."""


def dense_kernel(hop: Any) -> Callable[..., Any]:
    """The function that runs a higher-order op on real tensors."""
    return hop.py_kernels[DispatchKey.CompositeExplicitAutograd]


@cache
def _backend_keys(device_type: str) -> Any:
    name = require("torch._C:_dispatch_key_for_device")(device_type)
    return require("torch._C:DispatchKeySet")(getattr(DispatchKey, name))


def call_kernel(
    op: Any, device: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call an op's kernel directly. The dispatch mode sees only the ops that the kernel calls."""
    return op.redispatch(_backend_keys(device.type), *args, **kwargs)


@cache
def is_composite(op: Any) -> bool:
    """True for a `CompositeImplicitAutograd` op, which is implemented by calling other ops."""
    return op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)


@cache
def is_written_in_python(op: Any) -> bool:
    """False for a compiled kernel, which may misread a dtype that it does not expect."""
    if op.name() in DEFINITIONS:
        return True
    registrations = require("torch._C:_dispatch_dump")(op.name())
    return not any(suffix in registrations for suffix in (".cpp:", ".cu:", ".cc:", ".h:"))


def launch_keywords(kernel: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a Triton node for this launch. They suffice to analyse the kernel."""
    indices = {"kernel_idx": KERNEL_TABLE.add_kernel(kernel), "constant_args_idx": _no_constants()}
    return {**indices, "grid": [], "kwargs": dict(arguments)}


def _no_constants() -> int:
    """The table index of an empty dict. Not cached, as `torch.compiler.reset` clears the table."""
    empty = (index for index, constants in KERNEL_TABLE.constant_args.items() if not constants)
    index = next(empty, None)
    return KERNEL_TABLE.add_constant_args({}) if index is None else index

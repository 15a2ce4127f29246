"""The Python functions in pre-grad graphs that only do arithmetic or call operators."""

import inspect
import math
import operator
from functools import cache
from typing import Any

import torch

from vkpass.compat.core import OpOverloadPacket
from vkpass.compat.operators import is_registered, native_functions

OPERATORS = frozenset(getattr(operator, name) for name in operator.__all__ if name != "call")

ARITHMETIC = frozenset(
    {
        *OPERATORS,
        *filter(inspect.isbuiltin, vars(math).values()),
        *(getattr(torch, name) for name in dir(torch) if name.startswith(("sym_", "_sym_"))),
        *(min, max, abs, round, pow),
    }
)
"""These have no effects when they are given numbers."""

BEYOND_OPERATORS = frozenset(
    """
    backward register_hook register_post_accumulate_grad_hook retain_grad requires_grad_ data_ptr
    numpy storage untyped_storage storage_offset share_memory_ record_stream apply_ map_ map2_
    is_set_to as_subclass pin_memory is_pinned as_strided_ set_ resize_ resize_as_
    from_file from_numpy frombuffer
    """.split()  # noqa: SIM905
)
"""The operators that these functions and methods call do not show all that they do."""


@cache
def _tensor_functions() -> frozenset[Any]:
    spaces = torch.overrides.get_overridable_functions().values()
    factories = (torch.tensor, torch.as_tensor)
    return frozenset(
        {*(f for space in spaces for f in space), *native_functions(), *OPERATORS, *factories}
    )


def name_of(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", str(target))


def is_tensor_function(target: Any) -> bool:
    """True for a function, or the name of a tensor method, that only calls operators."""
    if name_of(target) in BEYOND_OPERATORS:
        return False
    if isinstance(target, str):
        return hasattr(torch.Tensor, target)
    return target in _tensor_functions()


def generated_from(target: Any) -> Any:
    """The ATen op that a native function or tensor method was generated from, or None."""
    if isinstance(target, OpOverloadPacket):
        return target
    function = getattr(torch.Tensor, target, None) if isinstance(target, str) else target
    if not (inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)):
        return None
    if function in ARITHMETIC or not is_tensor_function(target):
        return None
    packet = getattr(torch.ops.aten, name_of(target), None)
    return packet if isinstance(packet, OpOverloadPacket) else None


@cache
def overloads(packet: Any) -> list[Any]:
    """The overloads of a packet, without those that TorchScript adds for lists and numbers."""
    ops = [getattr(packet, name) for name in packet.overloads()]
    return list(filter(is_registered, ops)) or ops

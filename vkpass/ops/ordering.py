"""Whether a call must keep its place in the order of calls, and whether it reaches other ranks.

A custom op can call a collective without any sign of it in its schema, and running the op to find
out would block the other ranks. So in a distributed job, every custom op counts as communicating
unless its source shows that it cannot.
"""

import builtins
import dis
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

from vkpass.compat.core import schema_of
from vkpass.compat.custom_ops import overload_of, python_kernels
from vkpass.compat.distributed import group_use_noted
from vkpass.compat.operators import has_registered_effect
from vkpass.ops.effects import (
    draws_random,
    is_collective,
    is_custom,
    is_operator,
    written_arguments,
)
from vkpass.results import Undecidable

_LOCAL_PACKAGES = frozenset(
    {"builtins", "math", "operator", "_operator", "numpy", "torch", "triton"}
)
_INDIRECT_ACCESS = frozenset(
    {"distributed", "ops", "_C", "getattr", "globals", "eval", "__import__"}
)
"""Attributes and builtins through which code can reach a function that it does not name."""
_CONSTANTS = (type(None), int, float, complex, str, torch.dtype, torch.device, torch.Tensor)
_is_simulated = ContextVar("vkpass_simulated_peers", default=False)
_is_silent = ContextVar("vkpass_silent", default=False)
_strays: ContextVar[list[Any] | None] = ContextVar("vkpass_strays", default=None)


def is_ordered(op: Any, bound: Mapping[str, Any]) -> bool:
    """True for a call that draws random numbers, communicates or keeps state."""
    keeps_state = _schema_shows_state(op) or has_registered_effect(op)
    return draws_random(op, (), bound) or keeps_state or may_communicate(op)


@cache
def _schema_shows_state(op: Any) -> bool:
    """True if the op takes an object, or has neither a result nor a write."""
    schema = schema_of(op)
    objects = any(a.type.kind() in ("ClassType", "PyObjectType") for a in schema.arguments)
    return objects or not (schema.returns or written_arguments(op))


def has_peers() -> bool:
    if _strays.get() is not None:  # Asking torch would count as a use of the group.
        return False
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def has_live_peers() -> bool:
    """True in the user's own group, real or fake. A check must send nothing there."""
    return has_peers() and not _is_simulated.get()


@contextmanager
def simulated_peers(simulated: bool = True) -> Iterator[None]:
    """Say that the process group is one of `verify_ranks`, in which a collective may run."""
    token = _is_simulated.set(simulated)
    try:
        yield
    finally:
        _is_simulated.reset(token)


@contextmanager
def silence() -> Iterator[None]:
    """In this block, a run raises at an op that may reach the user's other ranks."""
    token = _is_silent.set(True)
    try:
        yield
    finally:
        _is_silent.reset(token)


def must_not_run(op: Any) -> bool:
    return _is_silent.get() and has_live_peers() and may_communicate(op)


@contextmanager
def only_local_ops() -> Iterator[None]:
    """For the runs of a joined graph, in which no op has a group. Raises if one looked for it."""
    strays: list[Any] = []
    token = _strays.set(strays)
    try:
        yield
    finally:
        _strays.reset(token)
    if strays:
        raise Undecidable(
            f"{strays[0]} uses a process group where vkpass cannot follow it; "
            f"give its meaning in references={{{strays[0]}: function}}"
        )


@contextmanager
def running_custom(op: Any, outermost: Any) -> Iterator[None]:
    """Under `only_local_ops`, note an op that asks for the default group or calls a collective."""
    if (strays := _strays.get()) is None:
        yield
        return
    with group_use_noted() as uses:
        try:
            yield
        finally:
            if uses or is_collective(op):
                strays.append(outermost)


class NotSent(Undecidable):
    """An op was kept from running, as it may reach the user's other ranks."""


def not_sent(op: Any) -> NotSent:
    return NotSent(
        f"{op} may communicate with other ranks; check all ranks with vkpass.verify_ranks, or "
        "give a stand-in in `references`"
    )


def may_communicate(op: Any) -> bool:
    return is_collective(op) or (is_custom(op) and has_peers() and not _is_local(op, set()))


def _is_local(value: Any, seen: set[int]) -> bool:
    """True if using `value` can reach only tensor functions, constants and Triton kernels."""
    if id(value) in seen or isinstance(value, _CONSTANTS):
        return True
    seen.add(id(value))
    if isinstance(value, tuple):
        return all(_is_local(member, seen) for member in value)
    if is_operator(op := overload_of(value)):
        kernels = python_kernels(op)
        return bool(kernels) and all(_is_local(kernel, seen) for kernel in kernels)
    if isinstance(value, ModuleType):
        return _is_local_module(value.__name__)
    if isinstance(value, BuiltinFunctionType | FunctionType | type):
        home = value.__module__ or ""
        if home.partition(".")[0] in _LOCAL_PACKAGES:
            return _is_local_module(home)
        return isinstance(value, FunctionType) and _is_local_function(value, seen)
    return is_kernel(value)


def is_kernel(value: Any) -> bool:
    """True for a Triton kernel, autotuned or not."""
    return any(base.__name__ == "KernelInterface" for base in type(value).__mro__)


def _is_local_module(name: str) -> bool:
    package, *parts = name.split(".")
    private = package == "torch" and any(part.startswith("_") for part in parts[:1])
    return package in _LOCAL_PACKAGES and not private and "distributed" not in parts


def _is_local_function(function: FunctionType, seen: set[int]) -> bool:
    used = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    try:
        used += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # The variable is not assigned yet.
        return False
    for instruction in _instructions(function.__code__):
        name = instruction.argval
        if instruction.opname == "IMPORT_NAME":
            return False
        if instruction.opcode in dis.hasname and name in _INDIRECT_ACCESS:
            return False
        if instruction.opname == "LOAD_GLOBAL":
            used.append(function.__globals__.get(name, getattr(builtins, name, None)))
    return all(_is_local(value, seen) for value in used)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)

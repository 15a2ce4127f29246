"""Walking Python objects to find the tensors in them, and the containers that hold those."""

import functools
import inspect
import logging
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.fx import Graph, GraphModule
from torch.optim.lr_scheduler import LRScheduler

from vkpass.compat.tracing import MODULE_INTERNALS, MODULE_TABLES
from vkpass.ops.origin import is_users_module
from vkpass.results import Undecidable
from vkpass.values.holders import Attributes, ContextValue, Holder, Variables

_STATEFUL = (Tensor, torch.nn.Module, torch.Generator, torch.optim.Optimizer, LRScheduler)
_NAMESPACES = (types.SimpleNamespace, threading.local, functools.partial)
_MEMOISED: Any = type(functools.cache(len))
_SIMPLE = (int, float, complex, str, torch.SymInt, torch.dtype, numpy.ndarray, numpy.generic)
# A mesh keeps its ranks in a tensor, which is no input of the model.
_NEVER_ENTERED = (
    logging.Logger,
    Graph,
    torch.fx.Node,
    DeviceMesh,
    bytes,
    bytearray,
    set,
    frozenset,
)
_MODULE_MACHINERY = {*MODULE_TABLES, *MODULE_INTERNALS}
_MOST_SURROUNDING_OBJECTS = 5000


class Scope(Enum):
    """How far a walk goes."""

    INPUTS = auto()
    """A model and its arguments. Of a function's variables, only tensors and modules count."""
    RESULT = auto()
    """What a call returned. A part that it holds twice is listed twice."""
    WHOLE = auto()
    """Every attribute of every object, for making a deep copy."""
    SURROUNDINGS = auto()
    """What the user's code could reach by name: variables, class attributes and helpers."""


_DEEPEST = {Scope.INPUTS: 64, Scope.RESULT: 64, Scope.WHOLE: 256, Scope.SURROUNDINGS: 8}


@dataclass(frozen=True)
class _Position:
    """What lies between a root and the value that the walk has reached."""

    depth: int = 0
    in_object: bool = False
    in_module: bool = False
    enclosed: bool = False
    """The value is a local variable of an enclosing function."""


@dataclass
class Reach:
    """Everything that can be reached from some named roots, by paths such as "cache.keys[0]"."""

    scope: Scope = Scope.INPUTS
    may_enter: Callable[[Any], bool] = lambda value: True
    """Whether to look inside an object. Tuples, lists, deques and dicts are always entered."""
    values: dict[str, Any] = field(default_factory=dict)
    """Every value that was not entered, by path."""
    leaves: dict[str, Any] = field(default_factory=dict)
    """Those of `values` that are tensors, or plain values in tuples, lists and dicts."""
    owned: set[str] = field(default_factory=set)
    """The paths of the tensors that a module holds."""
    holders: list[Holder] = field(default_factory=list)
    memoised: list[Any] = field(default_factory=list)
    """The functions in the surroundings that `functools` keeps a cache for."""
    _entered: dict[int, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, roots: Mapping[str, Any], scope: Scope = Scope.INPUTS, **options: Any) -> "Reach":
        reach = cls(scope, **options)
        for path, root in roots.items():
            reach._visit(root, path, _Position())
        return reach

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}

    def _visit(self, value: Any, path: str, at: _Position) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value, path, at)
            return
        if value is None or isinstance(value, _SIMPLE):
            self.values[path] = value
            if not at.in_object:
                self.leaves[path] = value
            return
        if self.scope is Scope.RESULT and not at.in_object and isinstance(value, Iterator):
            raise Undecidable(f"{path} is an iterator, which cannot be compared; return a list")
        if isinstance(value, _MEMOISED) and self.scope is Scope.SURROUNDINGS:
            self.memoised.append(value)
            value = value.__wrapped__
        if id(value) in self._entered or self._is_too_far(at):
            return
        holders = self._holders_in(value, path, at)
        parts = self._parts(value, path)
        if not (holders or parts or isinstance(value, tuple)):
            self.values[path] = value
            return
        if not isinstance(value, tuple):
            self._entered[id(value)] = value
        is_record = self.scope is Scope.RESULT and is_dataclass(value)
        inside = _Position(
            at.depth + 1,
            at.in_object or not (is_record or isinstance(value, list | tuple | deque | dict)),
            at.in_module or isinstance(value, torch.nn.Module),
        )
        self.holders += holders
        skipped = self._hidden_attributes(value)
        for holder in holders:
            cells = holder.table.cells if isinstance(holder.table, Variables) else ()
            for child_path, key, child in holder.paths():
                if not (holder.dotted and key in skipped):
                    enclosed = cells and key in cells
                    position = replace(inside, enclosed=True) if enclosed else inside
                    self._visit(child, child_path, position)
        for child_path, child in parts:
            self._visit(child, child_path, inside)
        if self.scope is Scope.WHOLE or (self.scope is Scope.RESULT and not inside.in_object):
            self._entered.pop(id(value), None)

    def _hidden_attributes(self, value: Any) -> Collection[str]:
        """A module's parameters, buffers and children are entered as holders of their own."""
        if not isinstance(value, torch.nn.Module):
            return ()
        return MODULE_TABLES if self.scope is Scope.WHOLE else _MODULE_MACHINERY

    def _add_tensor(self, tensor: Tensor, path: str, at: _Position) -> None:
        self.values[path] = self.leaves[path] = tensor
        if at.in_module:
            self.owned.add(path)
        if self.scope is Scope.SURROUNDINGS and tensor.requires_grad and tensor.is_leaf:
            self.holders.append(Holder(path, Attributes(tensor, ["grad"]), dotted=True))
            if tensor.grad is not None:
                self.values[f"{path}.grad"] = self.leaves[f"{path}.grad"] = tensor.grad

    def _is_too_far(self, at: _Position) -> bool:
        crowded = len(self._entered) > _MOST_SURROUNDING_OBJECTS
        return at.depth > _DEEPEST[self.scope] or (crowded and self.scope is Scope.SURROUNDINGS)

    def _holders_in(self, value: Any, path: str, at: _Position) -> list[Holder]:
        if isinstance(value, list | deque | dict):
            return [Holder(path, value, enclosed=at.enclosed)]
        if isinstance(value, (tuple, *_NEVER_ENTERED)) or not self.may_enter(value):
            return []
        if self.scope is Scope.SURROUNDINGS:
            return list(_surrounding_holders(value, path))
        if isinstance(value, type | types.ModuleType) or inspect.ismethod(value):
            return []
        if isinstance(value, types.FunctionType):
            variables = Variables.of(value)
            variables.names = [name for name, v in variables.items() if isinstance(v, _STATEFUL)]
            tables = [variables]
        else:
            tables = _tables_of(value, whole=self.scope is Scope.WHOLE)
        return [Holder(path, table, dotted=True) for table in tables]

    def _parts(self, value: Any, path: str) -> list[tuple[str, Any]]:
        """The members of a value that cannot be assigned, such as the items of a tuple."""
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", None) if self.scope is Scope.WHOLE else None
            steps = [f".{name}" for name in fields or ()] or [f"[{i}]" for i in range(len(value))]
            return [(path + step, item) for step, item in zip(steps, value, strict=True)]
        if isinstance(value, functools.partial):
            given = [(path, a) for a in value.args if isinstance(a, torch.nn.Module)]
            whole = self.scope is not Scope.INPUTS
            return [(path, value.func), *([(f"{path}.args", value.args)] if whole else given)]
        if inspect.ismethod(value) and self.scope is not Scope.WHOLE:
            code = [("", value.__func__)] if self.scope is Scope.SURROUNDINGS else []
            return [(path, value.__self__), *code]
        return _surrounding_parts(value, path) if self.scope is Scope.SURROUNDINGS else []


def _tables_of(value: Any, *, whole: bool) -> list[Any]:
    """An object's attributes as dicts. Without `whole`, only those that may be a call's inputs."""
    if isinstance(value, torch.nn.Module):
        tables = [vars(value)[name] for name in MODULE_TABLES]
        return tables if isinstance(value, GraphModule) and not whole else [*tables, vars(value)]
    if isinstance(value, functools.partial):
        return [value.keywords]
    own = vars(value) if isinstance(getattr(value, "__dict__", None), dict) else None
    classes = [cls for cls in type(value).__mro__ if "__slots__" in vars(cls)]
    members = (member for cls in classes for member in vars(cls).items())
    slots = Attributes(value, [n for n, m in members if inspect.ismemberdescriptor(m)])
    if callable(value) and not whole:  # like a function, it may keep a log or a cache
        held = [n for n, v in {**(own or {}), **slots}.items() if isinstance(v, _STATEFUL)]
        return [Attributes(value, held)]
    has_state = is_dataclass(value) or any(
        whole or isinstance(v, _STATEFUL) for v in slots.values()
    )
    return [own] * (own is not None) + [slots] * has_state


def _surrounding_parts(value: Any, path: str) -> list[tuple[str, Any]]:
    """A function's default arguments, a class's cached methods, or an object's classes and code."""
    if isinstance(value, types.FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        own = is_users_module(value.__module__)
        return [(f"{value.__name__}.defaults", defaults)] if own and defaults else []
    if isinstance(value, type):
        kinds = staticmethod, classmethod
        methods = (v.__func__ if isinstance(v, kinds) else v for v in vars(value).values())
        return [(path, method) for method in methods if isinstance(method, _MEMOISED)]
    classes = [cls for cls in type(value).__mro__ if is_users_module(cls.__module__)]
    entries = (vars(cls).get(name) for cls in classes for name in ("forward", "__call__"))
    code = [("", entry) for entry in entries if entry is not None]
    return [*((cls.__name__, cls) for cls in classes), *code]


def _surrounding_holders(value: Any, path: str) -> Iterator[Holder]:
    """The user's own variables and attributes. Those of torch and of Python are left alone."""
    if isinstance(value, types.FunctionType) and is_users_module(value.__module__):
        yield Holder(value.__name__, vars(value), dotted=True)
        value = Variables.of(value)
    if isinstance(value, Variables):
        yield Holder("", value, dotted=True)
        for name, module in value.items():
            if isinstance(module, types.ModuleType) and is_users_module(module.__name__):
                yield Holder(name, Variables(value.names, vars(module), {}), dotted=True)
    elif isinstance(value, type):
        if is_users_module(value.__module__):
            data = (n for n, v in vars(value).items() if not hasattr(type(v), "__get__"))
            yield Holder(path, Attributes(value, (n for n in data if n[:2] != "__")), dotted=True)
    elif isinstance(value, ContextVar):
        yield Holder(path, Attributes(ContextValue(value), ["value"]), dotted=True)
    elif isinstance(value, (*_STATEFUL, *_NAMESPACES)) or is_users_module(type(value).__module__):
        yield from (Holder(path, table, dotted=True) for table in _tables_of(value, whole=True))

"""Walking Python objects to find the tensors in them, and the containers that hold those."""

import functools
import inspect
import logging
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass
from enum import Enum, auto
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.optim.lr_scheduler import LRScheduler

from vkpass.compat.tracing import MODULE_INTERNALS, MODULE_TABLES
from vkpass.ops.origin import is_users_module
from vkpass.results import Undecidable

_HELD = (Tensor, torch.nn.Module, torch.Generator, torch.optim.Optimizer, LRScheduler)
_NAMESPACES = (types.SimpleNamespace, threading.local, functools.partial)
MEMOISED: Any = type(functools.cache(len))
_PLAIN = (int, float, complex, str, torch.SymInt, torch.dtype, numpy.ndarray, numpy.generic)
_NEVER_ENTERED = (logging.Logger, Graph, torch.fx.Node, bytes, bytearray, set, frozenset)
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


class Variables(MutableMapping[str, Any]):
    """Some of the free and global variables of a piece of code, as one dict."""

    def __init__(self, names: Iterable[str], table: dict[str, Any], cells: dict[str, Any]) -> None:
        self.names, self.cells, self._globals = list(dict.fromkeys(names)), cells, table

    @classmethod
    def of(cls, function: types.FunctionType) -> "Variables":
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        return cls([*cells, *code.co_names], function.__globals__, cells)

    @classmethod
    def of_frame(cls, frame: types.FrameType) -> "Variables":
        """A frame does not give its cells, so its free variables can be read but not rebound."""
        code, values = frame.f_code, frame.f_locals
        cells = {name: types.CellType(values[name]) for name in code.co_freevars if name in values}
        return cls([*cells, *code.co_names], frame.f_globals, cells)

    def __getitem__(self, name: str) -> Any:
        try:
            return self.cells[name].cell_contents if name in self.cells else self._globals[name]
        except ValueError:  # an empty cell
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.cells:
            self.cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self.cells:
            del self.cells[name].cell_contents
        else:
            del self._globals[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Attributes(MutableMapping[str, Any]):
    """Some attributes of an object or a class, slots too, as one dict."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner, self._names = owner, list(names)
        self._base: Any = type if isinstance(owner, type) else object

    def __getitem__(self, name: str) -> Any:
        try:
            return self._base.__getattribute__(self._owner, name)
        except AttributeError:  # an empty slot
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._base.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        self._base.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _ContextValue:
    """The value of a context variable, as an attribute."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable

    @property
    def value(self) -> Any:
        try:
            return self._variable.get()
        except LookupError:
            return None

    @value.setter
    def value(self, value: Any) -> None:
        self._variable.set(value)


@dataclass(frozen=True, eq=False)
class Holder:
    """A container that a call could store into: a list, a deque or a mapping."""

    path: str
    table: Any
    dotted: bool = False
    """Its keys are the names of attributes or variables."""
    enclosed: bool = False
    """It is a local variable of an enclosing function."""

    def items(self) -> list[tuple[Any, Any]]:
        is_sequence = isinstance(self.table, list | deque)
        return list(enumerate(self.table) if is_sequence else self.table.items())

    def paths(self) -> Iterator[tuple[str, Any, Any]]:
        """The path, key and value of each entry."""
        for position, (key, value) in enumerate(self.items()):
            # An optimizer keeps its state under the parameters themselves.
            index = position if isinstance(key, Tensor) else key
            step = f".{key}" if self.dotted else f"[{index!r}]"
            yield (self.path + step).lstrip("."), key, value


@dataclass
class Reach:
    """Everything that can be reached from some named roots."""

    scope: Scope = Scope.INPUTS
    may_enter: Callable[[Any], bool] = lambda value: True
    """Asked of each object that is not a tuple, a list, a deque or a dict."""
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
            reach._visit(root, path, _Place())
        return reach

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}

    def _visit(self, value: Any, path: str, place: "_Place") -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value, path, place)
            return
        if value is None or isinstance(value, _PLAIN):
            self.values[path] = value
            if not place.in_object:
                self.leaves[path] = value
            return
        if self.scope is Scope.RESULT and not place.in_object and isinstance(value, Iterator):
            raise Undecidable(f"{path} is an iterator, which cannot be compared; return a list")
        if isinstance(value, MEMOISED) and self.scope is Scope.SURROUNDINGS:
            self.memoised.append(value)
            value = value.__wrapped__
        if id(value) in self._entered or self._is_too_far(place):
            return
        holders = self._holders_in(value, path, place)
        parts = self._parts(value, path)
        if not (holders or parts or isinstance(value, tuple)):
            self.values[path] = value
            return
        if not isinstance(value, tuple):
            self._entered[id(value)] = value
        is_record = self.scope is Scope.RESULT and is_dataclass(value)
        inside = _Place(
            place.depth + 1,
            place.in_object or not (is_record or isinstance(value, list | tuple | deque | dict)),
            place.in_module or isinstance(value, torch.nn.Module),
        )
        self.holders += holders
        hides = isinstance(value, torch.nn.Module) and self.scope is not Scope.WHOLE
        skipped = MODULE_INTERNALS if hides else ()
        for holder in holders:
            cells = holder.table.cells if isinstance(holder.table, Variables) else ()
            for child_path, key, child in holder.paths():
                if not (holder.dotted and (key in skipped or _is_module_table(value, key))):
                    self._visit(child, child_path, inside.enclosing(cells and key in cells))
        for child_path, child in parts:
            self._visit(child, child_path, inside)
        if self.scope is Scope.WHOLE or (self.scope is Scope.RESULT and not inside.in_object):
            self._entered.pop(id(value), None)

    def _add_tensor(self, tensor: Tensor, path: str, place: "_Place") -> None:
        self.values[path] = self.leaves[path] = tensor
        if place.in_module:
            self.owned.add(path)
        if self.scope is Scope.SURROUNDINGS and tensor.requires_grad and tensor.is_leaf:
            self.holders.append(Holder(path, _Attributes(tensor, ["grad"]), dotted=True))
            if tensor.grad is not None:
                self.values[f"{path}.grad"] = self.leaves[f"{path}.grad"] = tensor.grad

    def _is_too_far(self, place: "_Place") -> bool:
        crowded = len(self._entered) > _MOST_SURROUNDING_OBJECTS
        return place.depth > _DEEPEST[self.scope] or (crowded and self.scope is Scope.SURROUNDINGS)

    def _holders_in(self, value: Any, path: str, place: "_Place") -> list[Holder]:
        if isinstance(value, list | deque | dict):
            return [Holder(path, value, enclosed=place.enclosed)]
        if isinstance(value, (tuple, *_NEVER_ENTERED)) or not self.may_enter(value):
            return []
        if self.scope is Scope.SURROUNDINGS:
            return list(_surrounding_holders(value, path))
        if isinstance(value, type | types.ModuleType) or inspect.ismethod(value):
            return []
        if isinstance(value, types.FunctionType):
            variables = Variables.of(value)
            variables.names = [name for name, v in variables.items() if isinstance(v, _HELD)]
            tables = [variables]
        else:
            tables = _tables_of(value, whole=self.scope is Scope.WHOLE)
        return [Holder(path, table, dotted=True) for table in tables]

    def _parts(self, value: Any, path: str) -> list[tuple[str, Any]]:
        """What a value holds and that cannot be replaced in it."""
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
        if self.scope is Scope.SURROUNDINGS and isinstance(value, types.FunctionType):
            defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            own = is_users_module(value.__module__)
            return [(f"{value.__name__}.defaults", defaults)] if own and defaults else []
        if self.scope is Scope.SURROUNDINGS and isinstance(value, type):
            kinds = staticmethod, classmethod
            methods = (v.__func__ if isinstance(v, kinds) else v for v in vars(value).values())
            return [(path, method) for method in methods if isinstance(method, MEMOISED)]
        if self.scope is Scope.SURROUNDINGS:
            classes = [cls for cls in type(value).__mro__ if is_users_module(cls.__module__)]
            entries = (vars(cls).get(name) for cls in classes for name in ("forward", "__call__"))
            code = [("", entry) for entry in entries if entry is not None]
            return [*((cls.__name__, cls) for cls in classes), *code]
        return []


@dataclass(frozen=True)
class _Place:
    """Where a walk stands."""

    depth: int = 0
    in_object: bool = False
    in_module: bool = False
    enclosed: bool = False

    def enclosing(self, enclosed: Any) -> "_Place":
        return _Place(self.depth, self.in_object, self.in_module, True) if enclosed else self


def _is_module_table(owner: Any, key: str) -> bool:
    return key in MODULE_TABLES and isinstance(owner, torch.nn.Module)


def _tables_of(value: Any, *, whole: bool) -> list[Any]:
    """The attributes of an object. Unless `whole`, those that may be inputs of a call."""
    if isinstance(value, torch.nn.Module):
        tables = [vars(value)[name] for name in MODULE_TABLES]
        return tables if isinstance(value, GraphModule) and not whole else [*tables, vars(value)]
    if isinstance(value, functools.partial):
        return [value.keywords]
    own = vars(value) if isinstance(getattr(value, "__dict__", None), dict) else None
    classes = [cls for cls in type(value).__mro__ if "__slots__" in vars(cls)]
    members = (member for cls in classes for member in vars(cls).items())
    slots = _Attributes(value, [n for n, m in members if inspect.ismemberdescriptor(m)])
    if callable(value) and not whole:  # like a function, it may keep a log or a cache
        held = [n for n, v in {**(own or {}), **slots}.items() if isinstance(v, _HELD)]
        return [_Attributes(value, held)]
    has_state = is_dataclass(value) or any(whole or isinstance(v, _HELD) for v in slots.values())
    return [own] * (own is not None) + [slots] * has_state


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
            yield Holder(path, _Attributes(value, (n for n in data if n[:2] != "__")), dotted=True)
    elif isinstance(value, ContextVar):
        yield Holder(path, _Attributes(_ContextValue(value), ["value"]), dotted=True)
    elif isinstance(value, (*_HELD, *_NAMESPACES)) or is_users_module(type(value).__module__):
        yield from (Holder(path, table, dotted=True) for table in _tables_of(value, whole=True))

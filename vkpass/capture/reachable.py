"""The tensors that a call can reach, and lending it others in their place."""

import functools
import inspect
import logging
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from vkpass.compat.core import FakeTensor, no_dispatch_modes
from vkpass.compat.tracing import MODULE_INTERNALS, MODULE_TABLES
from vkpass.results import Undecidable

_DEEPEST = 64
_HELD = (Tensor, torch.nn.Module, torch.Generator)
_PLAIN = (int, float, complex, str, torch.SymInt, torch.dtype, numpy.ndarray, numpy.generic)
_NEVER_ENTERED = (type, types.ModuleType, logging.Logger, Graph, torch.fx.Node, str, bytes)


class _Cells(MutableMapping[str, Any]):
    """Some of a function's free and global variables, as one dict."""

    def __init__(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._globals = function.__globals__
        names = dict.fromkeys([*code.co_freevars, *code.co_names])
        # Lists and dicts are left alone: tests keep their own records in them.
        self._names = [n for n in names if isinstance(self.get(n), _HELD)]

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents if name in self._cells else self._globals[name]
        except ValueError:  # an empty cell
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        raise NotImplementedError("a variable can be replaced, but not removed")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Attributes(MutableMapping[str, Any]):
    """Some of an object's attributes, slots too, as one dict."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        self._owner, self._names = owner, names

    def __getitem__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self._owner, name)
        except AttributeError:  # an empty slot
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _tables_of(value: Any) -> list[Any]:
    """The attributes of an object that is neither a function nor a module."""
    own = vars(value) if isinstance(getattr(value, "__dict__", None), dict) else None
    classes = [cls for cls in type(value).__mro__ if "__slots__" in vars(cls)]
    members = (member for cls in classes for member in vars(cls).items())
    slots = _Attributes(value, [n for n, m in members if inspect.ismemberdescriptor(m)])
    if callable(value):  # like a function, it may keep records or caches in its containers
        held = [n for n, v in {**(own or {}), **slots}.items() if isinstance(v, _HELD)]
        return [_Attributes(value, held)]
    has_state = is_dataclass(value) or any(isinstance(v, _HELD) for v in slots.values())
    return [own] * (own is not None) + [slots] * has_state


@dataclass
class Reach:
    """Everything that can be reached from some named roots."""

    leaves: dict[str, Any] = field(default_factory=dict)
    """Tensors by path, and the plain values in tuples, lists and dicts."""
    owned: set[str] = field(default_factory=set)
    """The paths that pass through a module."""
    holders: list[Any] = field(default_factory=list)
    """The mutable containers on the way."""
    generators: list[torch.Generator] = field(default_factory=list)
    is_result: bool = False
    """All of a result counts: a part that it holds twice, and a dataclass's plain fields."""
    _entered: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, roots: Mapping[str, Any], *, is_result: bool = False) -> "Reach":
        reach = cls(is_result=is_result)
        for path, root in roots.items():
            reach._visit(root, path, depth=0, in_object=False, in_module=False)
        return reach

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}

    def _visit(self, value: Any, path: str, depth: int, in_object: bool, in_module: bool) -> None:
        if isinstance(value, Tensor):
            self.leaves[path] = value
            if in_module:
                self.owned.add(path)
            return
        if isinstance(value, torch.Generator):
            self.generators.append(value)
        if value is None or isinstance(value, _PLAIN):
            if not in_object:
                self.leaves[path] = value
            return
        if self.is_result and not in_object and isinstance(value, Iterator):
            raise Undecidable(f"{path} is an iterator, which cannot be compared; return a list")
        if isinstance(value, _NEVER_ENTERED) or id(value) in self._entered or depth > _DEEPEST:
            return
        if not isinstance(value, tuple):
            self._entered.add(id(value))
        is_record = self.is_result and (is_dataclass(value) or isinstance(value, deque))
        in_object = in_object or not (is_record or isinstance(value, list | tuple | dict))
        in_module = in_module or isinstance(value, torch.nn.Module)
        for step, child in self._children(value):
            self._visit(child, (path + step).lstrip("."), depth + 1, in_object, in_module)
        if self.is_result and not in_object:
            self._entered.discard(id(value))

    def _children(self, value: Any) -> list[tuple[str, Any]]:
        if isinstance(value, list | dict):
            self.holders.append(value)
        if isinstance(value, list | tuple) or (self.is_result and isinstance(value, deque)):
            return [(f"[{index}]", item) for index, item in enumerate(value)]
        if isinstance(value, dict):
            return [(f"[{key!r}]", item) for key, item in value.items()]
        if inspect.ismethod(value):
            return [("", value.__self__)]
        if isinstance(value, functools.partial):
            self.holders.append(value.keywords)
            modules = [("", a) for a in value.args if isinstance(a, torch.nn.Module)]
            return [("", value.func), *modules, *((f".{k}", v) for k, v in value.keywords.items())]
        tables: list[Any] = []
        if isinstance(value, types.FunctionType):
            tables = [_Cells(value)]
        elif isinstance(value, torch.nn.Module):
            tables = [vars(value)[name] for name in MODULE_TABLES]
            tables += [] if isinstance(value, GraphModule) else [vars(value)]
        else:
            tables = _tables_of(value)
        self.holders += tables
        skipped = (
            MODULE_INTERNALS.union(MODULE_TABLES) if isinstance(value, torch.nn.Module) else ()
        )
        return [(f".{k}", v) for table in tables for k, v in table.items() if k not in skipped]

    @contextmanager
    def lending(self, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
        """Swap tensors, by `id`, for stand-ins. On exit undo that and whatever the block stored."""
        contents = [dict(_items(holder)) for holder in self.holders]
        with no_dispatch_modes():
            states = [(generator, generator.get_state()) for generator in self.generators]
        try:
            for holder, held in zip(self.holders, contents, strict=True):
                for key, value in held.items():
                    if (swapped := substitute(value, stand_ins.get)) is not value:
                        holder[key] = swapped
            yield
        finally:
            for holder, held in zip(self.holders, contents, strict=True):
                _restore(holder, held)
            for generator, state in states:
                generator.set_state(state)


def substitute(value: Any, stand_in: Callable[[int], Tensor | None]) -> Any:
    """`value`, or a copy of it with stand-ins if it is a tensor or a tuple that holds some."""
    if isinstance(value, Tensor) and not isinstance(value, FakeTensor):
        swapped = stand_in(id(value))
        return value if swapped is None else swapped
    if isinstance(value, tuple):
        items = [substitute(item, stand_in) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _items(holder: Any) -> Any:
    return enumerate(holder) if isinstance(holder, list) else holder.items()


def _restore(holder: Any, held: dict[Any, Any]) -> None:
    if isinstance(holder, list):
        holder[:] = held.values()
        return
    for key in [key for key in holder if key not in held]:
        del holder[key]
    for key, value in held.items():
        if key not in holder or holder[key] is not value:
            holder[key] = value

"""Lists, dicts, variables and attributes, all seen as containers of keys and values."""

import types
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

Items = list[tuple[Any, Any]]

_UNSET = object()


@dataclass(frozen=True, eq=False)
class Holder:
    """A container that a call could store into: a list, a deque or a mapping."""

    path: str
    table: Any
    dotted: bool = False
    """Its keys are the names of attributes or variables."""
    enclosed: bool = False
    """It is a local variable of an enclosing function."""

    @property
    def is_sequence(self) -> bool:
        return isinstance(self.table, list | deque)

    @cached_property
    def identity(self) -> Hashable:
        """Equal for two holders of the same entries, by whatever path they were reached."""
        table = self.table
        return self.enclosed, table.identity() if isinstance(table, _Named) else id(table)

    def items(self) -> Items:
        if isinstance(self.table, _Named):
            return self.table.pairs()
        return list(enumerate(self.table) if self.is_sequence else self.table.items())

    def paths(self) -> Iterator[tuple[str, Any, Any]]:
        """The path, key and value of each entry."""
        for position, (key, value) in enumerate(self.items()):
            # An optimizer keeps its state under the parameters themselves.
            index = position if isinstance(key, Tensor) else key
            step = f".{key}" if self.dotted else f"[{index!r}]"
            yield (self.path + step).lstrip("."), key, value

    def fill(self, items: Items) -> bool:
        """Make `items` the container's contents. True if that changed it."""
        if same_items(self.items(), items):
            return False
        table, wanted = self.table, dict(items)
        if self.is_sequence:
            table.clear()
            table.extend(wanted.values())
            return True
        for key in [key for key in table if key not in wanted]:
            del table[key]
        for key, value in items:
            if key not in table or table[key] is not value:
                table[key] = value
        return True


def same_items(left: Items, right: Items) -> bool:
    """True for the same objects under equal keys. A key that may hold a tensor must be the same."""
    return len(left) == len(right) and all(
        a is b and (j is k or (not isinstance(j, Tensor | tuple) and j == k))
        for (j, a), (k, b) in zip(left, right, strict=True)
    )


class _Named(MutableMapping[str, Any]):
    """A dict whose keys are those of `names` that have a value now."""

    names: list[str]

    def identity(self) -> Hashable:
        raise NotImplementedError

    def pairs(self) -> Items:
        """The items, with one look-up each. Every run reads each holder several times."""
        found = ((name, self.get(name, _UNSET)) for name in self.names)
        return [pair for pair in found if pair[1] is not _UNSET]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.pairs())

    def __len__(self) -> int:
        return len(self.pairs())


class Variables(_Named):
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
        """A frame hides its cells, so its free variables can be read but not assigned."""
        code, values = frame.f_code, frame.f_locals
        cells = {name: types.CellType(values[name]) for name in code.co_freevars if name in values}
        return cls([*cells, *code.co_names], frame.f_globals, cells)

    def identity(self) -> Hashable:
        return id(self._globals), *map(id, self.cells.values()), *self.names

    def pairs(self) -> Items:
        if self.cells:
            return super().pairs()
        return [(name, self._globals[name]) for name in self.names if name in self._globals]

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


class Attributes(_Named):
    """Some attributes or slots of an object or a class, as one dict."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner, self.names = owner, list(names)
        self._base: Any = type if isinstance(owner, type) else object

    def identity(self) -> Hashable:
        return id(self._owner), *self.names

    def __getitem__(self, name: str) -> Any:
        try:
            return self._base.__getattribute__(self._owner, name)
        except AttributeError:  # an empty slot
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._base.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        self._base.__delattr__(self._owner, name)


class ContextValue:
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

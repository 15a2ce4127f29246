"""Find the pattern matchers that a pass can reach. It may apply some only to certain graphs."""

import functools
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from vkpass.compat import inductor
from vkpass.ops.origin import is_users_module
from vkpass.values.holders import Variables

_DEPTH = 4
"""How deep in objects and containers to look. A step to the user's code costs nothing."""


def matchers_held_by(function: Any) -> list[Any]:
    """Of a class or a module, only the names that the code which was reached uses are followed."""
    names = {"__call__"}
    while True:
        count, found = len(names), list(_reached(function, names))
        if len(names) == count:
            return found


def _reached(root: Any, names: set[str]) -> Iterator[Any]:
    """This adds to `names`."""
    waiting = deque([(root, _DEPTH)])
    seen: dict[int, Any] = {}
    while waiting:
        value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if inductor.is_pattern_pass(value):
            yield value
        waiting.extendleft((part, depth) for part in _wrapped_by(value))
        for part in _held_by(value, names) if depth else ():
            is_free = isinstance(part, FunctionType | type) and _is_users(part)
            waiting.append((part, depth if is_free else depth - 1))


def _wrapped_by(value: Any) -> Iterable[Any]:
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial | functools.cached_property):
        return [value.func]
    if _is_users(type(value)):
        return [type(value)]
    return []


def _held_by(value: Any, names: set[str]) -> Iterable[Any]:
    if inductor.is_pattern_pass(value):  # its patterns lead only to handlers
        return [part for name, part in vars(value).items() if name != "patterns"]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, functools.partial):
        return *value.args, *value.keywords.values()
    if isinstance(value, FunctionType):
        return _variables(value, names)
    if isinstance(value, type) or inspect.ismodule(value):
        homes = filter(_is_users, value.__mro__ if isinstance(value, type) else [value])
        return [part for home in homes for name, part in vars(home).items() if name in names]
    members = (member for cls in type(value).__mro__ for member in vars(cls).values())
    slots = filter(inspect.ismemberdescriptor, members) if _is_users(type(value)) else ()
    own = getattr(value, "__dict__", {}).values()
    return [*own, *(getattr(value, slot.__name__, None) for slot in slots)]


def _variables(function: FunctionType, names: set[str]) -> list[Any]:
    """A library's function counts only as a wrapper, for what it closes over."""
    variables = Variables.of(function)
    is_own = is_users_module(function.__globals__.get("__name__"))
    used = list(_names_in(function.__code__)) if is_own else []
    names.update(used)
    variables.names = list(dict.fromkeys([*variables.cells, *used]))
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [*variables.values(), *defaults]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_users(home: Any) -> bool:
    return is_users_module(home.__name__ if inspect.ismodule(home) else home.__module__)

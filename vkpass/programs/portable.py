"""Pickle the user's passes and models for a spawned worker.

The worker imports the user's modules again, from the same files. cloudpickle sends by value what
cannot be imported, such as a local class. Functions are the exception: cloudpickle would give each
a private copy of its globals, but Dynamo looks those up in the module, and ops keep state there.
"""

import io
import pickle
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, reduce
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from typing import Any

import cloudpickle

from vkpass.compat.spawning import apply_torch_settings, custom_ops_from, reduce_op, torch_settings
from vkpass.programs.imports import is_local_module
from vkpass.programs.transport import TensorPickler
from vkpass.results import brief

_SCRIPT = "__main__"
_CACHED: Any = type(cache(len))
_SCALARS = (bool, int, float, str, type(None))
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)


class NotPortable(Exception):
    """Something cannot be sent to a new process."""


class Portable:
    """A pickled value, with the settings and modules that a new process needs in order to use it.

    The worker imports `modules`, since they may register ops. The tensors in `state` are sent by
    name, since the ops use the globals that hold them and would never see a copy.
    """

    def __init__(
        self, value: Any, modules: Sequence[types.ModuleType], state: Collection[Any] = ()
    ) -> None:
        own = {n: m for n, m in list(sys.modules.items()) if is_local_module(m) and n != _SCRIPT}
        self._files = {name: str(module.__file__) for name, module in own.items()}
        flags = {m: _scalars_of(m) for m in modules if m in own.values()}
        names = _globals_of(own)
        if not all(id(tensor) in names for tensor in state):
            raise NotPortable("the declared state is not among the globals of a module")
        shared = {id(tensor): names[id(tensor)] for tensor in state}
        try:
            ops = custom_ops_from({_SCRIPT, *(module.__name__ for module in modules)})
            self._context = _dumps((torch_settings(), flags, modules))
            ops = [op for op in ops if _if_portable(op, shared)]
            # If an object cannot be pickled, try to send it as a global of its module.
            whole = ops, value
            self._value = _if_portable(whole, shared) or _dumps(whole, shared | _callables(names))
        except Exception as error:
            raise NotPortable(brief(error)) from error

    def load(self) -> Any:
        """Call this only in a worker, since it changes the settings of the process."""
        sys.meta_path.insert(0, _Finder(self._files))
        settings, flags, _ = pickle.loads(self._context)
        for module, values in flags.items():
            vars(module).update(values)
        apply_torch_settings(settings)
        return pickle.loads(self._value)[1]


def _scalars_of(module: types.ModuleType) -> dict[str, Any]:
    """Collect the scalar globals, which a test may have changed since the import."""
    return {n: v for n, v in vars(module).items() if type(v) in _SCALARS and n[:2] != "__"}


def _globals_of(modules: Mapping[str, types.ModuleType]) -> dict[int, tuple[str, str]]:
    return {
        id(value): (home, name)
        for home, module in modules.items()
        for name, value in list(vars(module).items())
        if not home.startswith("vkpass.")
    }


def _callables(names: Mapping[int, tuple[str, str]]) -> dict[int, tuple[str, str]]:
    """Select the callable globals that pickle would not send by name, such as pass objects."""
    values = {key: _global(*name) for key, name in names.items()}
    return {key: names[key] for key, v in values.items() if callable(v) and not _is_importable(v)}


def _dumps(value: Any, by_name: Mapping[int, tuple[str, str]] | None = None) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, by_name or {}).dump(value)
    return buffer.getvalue()


def _if_portable(value: Any, by_name: Mapping[int, tuple[str, str]]) -> bytes | None:
    with suppress(Exception):
        return _dumps(value, by_name)
    return None


class _Finder:
    """Finds a module where the parent did, even if pytest or a spec loaded it by its path."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._files:
            return spec_from_file_location(name, self._files[name])
        if any(known.startswith(f"{name}.") for known in self._files):
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None


class _Pickler(TensorPickler, cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, by_name: Mapping[int, tuple[str, str]]) -> None:
        super().__init__(file)
        self._by_name = by_name

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._by_name:
            return _global, self._by_name[id(value)]
        if reduced := reduce_op(value):
            return reduced
        if isinstance(value, types.ModuleType):
            return import_module, (value.__name__,)
        if isinstance(value, type):
            return cloudpickle.Pickler.reducer_override(self, value)
        if isinstance(value, types.FunctionType) and not _is_importable(value):
            return _reduce_function(value)
        if isinstance(value, types.CellType):
            return _reduce_cell(value)
        if isinstance(value, _CACHED) and not _is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _global(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _is_importable(value: Any) -> bool:
    with suppress(AttributeError, KeyError, TypeError):
        if value.__module__ == "builtins":
            return True
        found = reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__])
        return found is value and value.__module__ != _SCRIPT
    return False


def _reduce_function(function: types.FunctionType) -> Any:
    scope = function.__globals__
    home = sys.modules.get(scope.get("__name__", ""))
    home = home if home and vars(home) is scope else None
    used = {}
    if home is None or home.__name__ == _SCRIPT:
        used = {name: scope[name] for name in _names_in(function.__code__) if name in scope}
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    # Globals and attributes may refer to the function, so they are set once it exists.
    arguments = function.__code__, home, function.__closure__
    return _new_function, arguments, (used, attributes), None, None, _fill_function


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _new_function(code: types.CodeType, home: Any, cells: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(home) if home else {}, closure=cells)


def _fill_function(function: types.FunctionType, state: Any) -> None:
    used, attributes = state
    function.__globals__.update(used)
    _fill(function, attributes)


def _fill(owner: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _reduce_cell(cell: types.CellType) -> Any:
    """Fill the cell last, since a recursive function is the content of its own cell."""
    with suppress(ValueError):  # the cell is empty
        return _new_cell, (), {"cell_contents": cell.cell_contents}, None, None, _fill
    return _new_cell, ()


def _new_cell() -> types.CellType:
    return types.CellType()


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)

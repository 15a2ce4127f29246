"""Write expressions and imports that name the user's passes, functions and ops."""

import inspect
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from vkpass.capture.calling import OnModule
from vkpass.compat.custom_ops import defining_module
from vkpass.compat.inductor_config import is_literal
from vkpass.programs.program import new_name

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
"""The folders that a reproducer or a worker can import from without being told."""


class Imports:
    """Spells values as source, and collects the import lines and `sys.path` folders they need."""

    def __init__(self, likely_homes: Sequence[Any], taken: set[str]) -> None:
        self.folders: dict[Path, None] = {}
        self._homes, self._taken = list(likely_homes), set(taken)
        self._names: dict[tuple[str, str], str] = {}
        self._namespaces: dict[str, str] = {}

    def lines(self) -> Iterator[str]:
        for (path, name), local in self._names.items():
            yield f"from {path} import {name}" + f" as {local}" * (local != name)
        for path, namespace in self._namespaces.items():
            if all(path != imported for imported, _ in self._names):
                yield f"import {path}  # noqa: F401 (defines torch.ops.{namespace})"

    def spell(self, value: Any) -> str | None:
        """Return an expression for `value` or for an equal object, or None if there is none."""
        if isinstance(value, Tensor):  # an op may write it, so an equal copy is not enough
            return self._global(value)
        if is_literal(value):
            return repr(value)
        if (found := self._global(value)) is not None:
            return found
        if isinstance(value, OnModule):
            inner = self.spell(value.function)
            return inner and f"vkpass.on_module({inner})"
        if inspect.ismethod(value):
            owner = self.spell(value.__self__)
            return owner and f"{owner}.{value.__name__}"
        if isinstance(value, partial):
            return self._call(partial, [value.func, *value.args], value.keywords)
        return None if inspect.isroutine(value) or inspect.isclass(value) else self._instance(value)

    def register(self, op: Any) -> bool:
        """Import the module that defines a custom op. Return False if that module is unknown."""
        module = sys.modules.get(defining_module(op) or "")
        path = self.path_of(module) if module else None
        if path:
            self._namespaces[path] = op.namespace
        return path is not None

    def name_from(self, module: Any, name: str, *, exactly: bool = False) -> str | None:
        if (path := self.path_of(module)) is None:
            return None
        if (path, name) not in self._names:
            free = exactly or (name not in self._taken and new_name(name, set()) == name.strip("_"))
            local = self._names[path, name] = name if free else new_name(name, self._taken)
            self._taken.add(local)
        return self._names[path, name]

    def path_of(self, module: Any) -> str | None:
        """Return the module's import path. A script has none, as importing would run it again."""
        file, parts = getattr(module, "__file__", None), module.__name__.split(".")
        if file is None or parts[0] == "__main__":
            return None
        if parts[0] == "vkpass" or file.startswith(_INSTALLED):
            return module.__name__
        place = Path(file).resolve().with_suffix("")
        place = place.parent if place.name == "__init__" else place
        if list(place.parts[-len(parts) :]) != parts:  # it was loaded from its file
            parts = [place.name]
        if not all(part.isidentifier() for part in parts):
            return None
        self.folders[place.parents[len(parts) - 1]] = None
        return ".".join(parts)

    def _global(self, value: Any) -> str | None:
        home = sys.modules.get(getattr(value, "__module__", None) or "")
        own = (m for m in list(sys.modules.values()) if is_local_module(m))
        for module in filter(None, (home, *self._homes, *own)):
            for name, held in list(vars(module).items()):
                if held is value and (local := self.name_from(module, name)):
                    return local
        return None

    def _instance(self, value: Any) -> str | None:
        """Spell a constructor call, if each parameter is kept in an attribute of the same name."""
        try:
            parameters = inspect.signature(type(value)).parameters.values()
        except (TypeError, ValueError):
            return None
        keywords = {}
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                return None
            if not hasattr(value, parameter.name):
                return None
            if getattr(value, parameter.name) is not parameter.default:
                keywords[parameter.name] = getattr(value, parameter.name)
        return self._call(type(value), [], keywords)

    def _call(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> str | None:
        name, *parts = map(self.spell, (function, *args, *keywords.values()))
        if name is None or None in parts:
            return None
        labels = [*([""] * len(args)), *(f"{key}=" for key in keywords)]
        return f"{name}({', '.join(f'{a}{b}' for a, b in zip(labels, parts, strict=True))})"


def is_local_module(module: Any) -> bool:
    """True for a module that has a file and is not installed."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and not file.startswith(_INSTALLED)

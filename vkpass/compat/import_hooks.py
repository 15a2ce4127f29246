"""Patching a module without being the one to import it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


@contextmanager
def once_imported(name: str, callback: Callable[[ModuleType], None]) -> Iterator[None]:
    """Call `callback(module)` now if `name` is imported, or else if the block imports it."""
    if name in sys.modules:
        callback(sys.modules[name])
        yield
        return

    class Finder:
        def find_spec(self, wanted: str, *_: object) -> ModuleSpec | None:
            if wanted != name:
                return None
            sys.meta_path.remove(self)
            spec = find_spec(name)
            if spec and spec.loader:
                execute = spec.loader.exec_module

                def execute_and_call(module: ModuleType) -> None:
                    execute(module)
                    callback(module)

                vars(spec.loader)["exec_module"] = execute_and_call
            return spec

    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)

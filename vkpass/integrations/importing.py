"""Import users' files by path, even if files in different folders have the same name.

Python has one table of modules, so `a/ops.py` and `b/ops.py` cannot both be `ops`. The name
goes to the folder that was used last. The other module is kept for later, because running it a
second time would register its ops again.
"""

import gc
import importlib
import importlib.util
import os
import pkgutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

_put_aside: dict[Path, dict[str, ModuleType]] = {}
"""For each folder used so far, the modules that have lost their name to another folder."""

_contested: set[str] = set()


def import_file(path: Path, project: Path) -> ModuleType:
    """Import `path`. It can in turn import the files beside it and the modules in `project`."""
    path = path.resolve()
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    if str(path.parent) not in sys.path:  # A package's file may still use `import sibling`.
        sys.path.append(str(path.parent))
    with _entered(project.resolve()), _entered(root):
        if module := _already_imported(path):
            return module
        parts = path.relative_to(root).with_suffix("").parts
        if root != path.parent and _is_free(parts[0], root):
            return importlib.import_module(".".join(parts).removesuffix(".__init__"))
        plain = path.stem.isidentifier() and path.stem not in sys.modules
        return _execute(path, path.stem if plain else _unique_name(path))


def import_module(name: str, project: Path) -> ModuleType:
    with _entered(project.resolve()):
        return importlib.import_module(name)


@contextmanager
def collection_paused() -> Iterator[None]:
    """Importing torch makes a million live objects, which the collector would scan many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _entered(root: Path) -> Iterator[None]:
    """Put `root` first on `sys.path`, and give its modules their names back."""
    if sys.path[:1] != [str(root)]:
        sys.path[:] = [str(root), *(entry for entry in sys.path if entry != str(root))]
        importlib.invalidate_caches()
        for found in pkgutil.iter_modules([str(root)]):
            _take_name(found.name, root)
    sys.modules.update(_put_aside.get(root, {}))
    _put_aside[root] = {}
    try:
        yield
    finally:
        # Dynamo finds a function's globals by their `__name__`, and remembers what it found.
        for name, module in _family(_contested).items():
            if module.__name__ == name and (file := getattr(module, "__file__", None)):
                module.__name__ = _unique_name(Path(file))
                sys.modules[module.__name__] = module


def _take_name(name: str, root: Path) -> None:
    owner = _folder_of(name)
    if owner is not None and owner != root and owner in _put_aside:
        _contested.add(name)
        for member in _family({name}):
            _put_aside[owner][member] = sys.modules.pop(member)


def _folder_of(name: str) -> Path | None:
    """The entry of `sys.path` from which the top-level module `name` was imported."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if not file:
        return None
    return Path(file).parents[1 if Path(file).name == "__init__.py" else 0]


def _is_free(name: str, root: Path) -> bool:
    return name not in sys.modules or _folder_of(name) == root


def _family(names: set[str]) -> dict[str, ModuleType]:
    """The imported modules with these top-level names, and their submodules."""
    modules = list(sys.modules.items()) if names else []
    return {name: module for name, module in modules if name.partition(".")[0] in names}


def _already_imported(path: Path) -> ModuleType | None:
    stem = path.parent.name if path.stem == "__init__" else path.stem
    for name in (_unique_name(path), *(n for n in list(sys.modules) if n.endswith(stem))):
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).resolve() == path:
            return sys.modules[name]
    return None


def _unique_name(path: Path) -> str:
    return f"{path.stem.replace('.', '_')}_{zlib.crc32(os.fsencode(path)):08x}"


def _execute(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader, "the suffix is .py"
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module

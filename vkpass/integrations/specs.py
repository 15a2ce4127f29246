"""Load objects by spec. A spec is a shipped name, `file.py:name` or `package.module:name`.

A model may also be a file that torch has saved.
"""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from unittest import SkipTest

from vkpass.capture import registry
from vkpass.integrations.importing import import_file, import_module
from vkpass.integrations.saved_models import UnusableFile, is_saved_model, model_function
from vkpass.results import UnsupportedVersion, UsageError, brief

GROUPS = {
    "pass": "vkpass.passes",
    "model": "vkpass.models",
    "comparison": "vkpass.comparisons",
}
"""The entry point group that holds the shipped names for each role."""


def suggestion(word: str, choices: Iterable[str], label: str) -> str:
    """The end of a message about an unknown `word`: the closest choice, or else the choices."""
    choices = sorted(choices)
    if close := get_close_matches(word, choices, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; {label} {', '.join(choices[:30])}" if choices else ""


def check_spec(spec: str, role: str, folder: Path) -> None:
    """Raise `UsageError` for the mistakes in `spec` that show without importing anything."""
    if names_saved_model(spec, role, folder):
        _check_file(spec, folder)
        return
    place, colon, name = spec.rpartition(":")
    if spec.endswith(".py") or (colon and not (place and name)):
        _check_file(spec.removesuffix(":"), folder)
        raise UsageError(f"{spec!r} names no {role}: write file.py:name or package.module:name")
    if not colon:
        names = registry.names(GROUPS[role]) if role in GROUPS else []
        if spec not in names:
            hint = suggestion(spec, names, "the shipped ones are")
            raise UsageError(
                f"unknown {role} {spec!r}{hint}\n"
                "Name your own as file.py:name or package.module:name."
            )
    elif not place.endswith(".py") and not all(map(str.isidentifier, place.split("."))):
        raise UsageError(f"{place!r} in {spec!r} is neither a .py file nor a module name")
    _check_file(place, folder)


def names_saved_model(spec: str, role: str, folder: Path) -> bool:
    return role == "model" and is_saved_model(_path(spec, folder))


def _check_file(place: str, folder: Path) -> None:
    if place.endswith((".py", ".pt2")) and not _path(place, folder).is_file():
        raise UsageError(f"no such file: {place} (looked in {folder})")


def _path(place: str, folder: Path) -> Path:
    return folder / Path(place.replace("\\", "/")).expanduser()


def load(spec: str, role: str, folder: Path) -> Any:
    """The object that `spec` names. Paths and modules are relative to `folder`."""
    check_spec(spec, role, folder)
    if names_saved_model(spec, role, folder):
        return model_function(_path(spec, folder))
    place, _, name = spec.rpartition(":")
    if not place:
        return registry.load(GROUPS[role], spec)
    with users_code(f"cannot import {place}"):
        is_file = place.endswith(".py")
        value = (
            import_file(_path(place, folder), folder) if is_file else import_module(place, folder)
        )
    for attribute in name.split("."):
        if not hasattr(value, attribute):
            hint = suggestion(attribute, _callables_of(value), "it has")
            raise UsageError(f"{place} has no {name!r}{hint}")
        value = getattr(value, attribute)
    return value


def _callables_of(owner: Any) -> list[str]:
    members = getattr(owner, "__dict__", {}).items()
    return [name for name, value in members if callable(value) and not name.startswith("_")]


def load_passes(specs: Iterable[str], folder: Path) -> list[Any]:
    """Load the passes for `verify`. A shipped name stays a string, so that reports show it."""
    return [load(spec, "pass", folder) if ":" in spec else spec for spec in specs]


@contextmanager
def users_code(failure: str) -> Iterator[None]:
    """Turn an exception of the user's code into a short error that gives their line."""
    try:
        yield
    except (SkipTest, MemoryError, UnsupportedVersion, UnusableFile):
        raise
    except (Exception, SystemExit) as error:
        if "can't allocate memory" in str(error) or type(error).__name__ == "OutOfMemoryError":
            raise MemoryError(brief(error)) from error
        raise UsageError(f"{failure}: {brief(error)}{_users_line(error)}") from None


def _users_line(error: BaseException) -> str:
    from vkpass.ops.origin import is_installed_file, is_users_file  # This imports torch.

    frames = traceback.extract_tb(error.__traceback__)
    places = [(f.filename, f.lineno, f.line) for f in frames]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno, error.text))
    for file, line, code in reversed(places):
        if is_users_file(file) and not is_installed_file(file) and not file.startswith("<"):
            return f"\n  {file}:{line}: {(code or '').strip()}"
    return ""

"""Reading and applying Inductor's settings by name, as suite files and flags give them."""

import ast
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from vkpass.compat import require
from vkpass.results import UsageError

_CONFIG = "torch._inductor.config"  # Slow to import, and the command line may not need it.


def _entries() -> dict[str, Any]:
    return require(f"{_CONFIG}:_config")


def set_inductor_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        setattr(require(_CONFIG), name, value)


def current_settings() -> dict[str, Any]:
    config = require(_CONFIG)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Reading a deprecated setting warns.
        return {name: getattr(config, name) for name in _entries()}


@contextmanager
def inductor_settings(settings: Mapping[str, Any]) -> Iterator[None]:
    """Apply `settings`. On exit, also undo any change that the block made to the others."""
    previous = current_settings()
    wanted = dict(_checked(settings, previous, ""))
    try:
        set_inductor_settings(wanted)
        yield
    finally:
        now = current_settings()
        set_inductor_settings({name: old for name, old in previous.items() if now[name] is not old})


def _checked(
    settings: Mapping[str, Any], known: Mapping[str, Any], prefix: str
) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = prefix + key
        if name in known:
            if isinstance(known[name], bool) and isinstance(value, str | list | dict):
                raise UsageError(f"the Inductor setting {name} is true or false, not {value!r}")
            yield name, value
        elif isinstance(value, Mapping) and value:  # TOML reads `triton.cudagraphs` as a table
            yield from _checked(value, known, f"{name}.")
        else:
            close = get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise UsageError(f"Inductor has no setting {name!r}{hint}")


def changed_inductor_settings() -> dict[str, Any]:
    """The settings that differ from their defaults and can be written as literals."""
    changed, current = {}, current_settings()
    for name, entry in sorted(_entries().items()):
        if entry.alias is None and not name.startswith("_"):
            value = current[name]
            if is_literal(value) and value != entry.default:
                changed[name] = value
    return changed


def is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, TypeError):
        return False

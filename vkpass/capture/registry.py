"""Finding passes, models and suites by name, through entry points. Imports no torch."""

import difflib
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from vkpass.results import UsageError


@cache
def _entries(group: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=group)}


def names(group: str) -> list[str]:
    return sorted(_entries(group))


def load(group: str, name: str) -> Any:
    if name not in _entries(group):
        close = difflib.get_close_matches(name, names(group), n=1)
        advice = f" Did you mean {close[0]!r}?" if close else ""
        raise UsageError(
            f"{name!r} is not among the installed {group.removeprefix('vkpass.')}: "
            f"{', '.join(names(group)) or 'none'}.{advice}"
        )
    return _entries(group)[name].load()

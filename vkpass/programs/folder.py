"""The `reproducers` option. `verify` checks it without importing the rest of this package."""

import os
from pathlib import Path
from typing import Any

from vkpass.results import UsageError


def checked_folder(folder: Any) -> Path | None:
    """Refuse a bad folder before the search, and not after it."""
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"reproducers should be the path of a folder, not {folder!r}")
    path = Path(folder)
    existing = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"cannot write reproducers to {path}: {existing} is no writable folder")
    return path

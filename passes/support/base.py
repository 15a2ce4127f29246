"""The base class of the shipped passes."""

import hashlib
import inspect
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from vkpass import compat
from vkpass.compat.inductor import CustomGraphPass

# The passes use torch's private names through `compat`, so its source is part of theirs.
_SOURCE_FOLDERS = (Path(__file__).parents[1], Path(compat.__file__).parent)


@dataclass(frozen=True)
class Pass(CustomGraphPass):
    """A pass that edits a `Graph` in place. Its fields are its options."""

    def uuid(self) -> str | None:
        """Inductor's cache key. It changes with the class, the options and the source."""
        try:
            source = _source_digest(inspect.getfile(type(self)))
        except (OSError, TypeError):
            return None  # a subclass with no file must not be cached
        identity = (type(self).__qualname__, asdict(self), source)
        return hashlib.sha256(repr(identity).encode()).hexdigest()


@cache
def _source_digest(own_file: str) -> str:
    shipped = [path for folder in _SOURCE_FOLDERS for path in sorted(folder.rglob("*.py"))]
    digest = hashlib.sha256()
    for path in (*shipped, Path(own_file)):
        digest.update(path.read_bytes())
    return digest.hexdigest()

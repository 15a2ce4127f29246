"""The base class of the shipped passes."""

import hashlib
import inspect
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from vkpass.compat import fakes, inductor, operators, patterns, shapes


@dataclass(frozen=True)
class Pass(inductor.CustomGraphPass):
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
    shipped = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256()
    compat = (Path(str(m.__file__)) for m in (fakes, inductor, operators, patterns, shapes))
    for path in (*shipped, *compat, Path(own_file)):
        digest.update(path.read_bytes())
    return digest.hexdigest()

"""The base class of the shipped passes."""

import hashlib
import inspect
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from vkpass.compat import rewriting


@dataclass(frozen=True)
class Pass(rewriting.CustomGraphPass):  # type: ignore[name-defined]
    """A pass that edits a `Graph` in place. Its fields are its options."""

    def uuid(self) -> str:
        """Inductor's cache key. It changes with the class, the options and the source."""
        kind = type(self)
        identity = (kind.__qualname__, asdict(self), _source_digest(kind))
        return hashlib.sha256(repr(identity).encode()).hexdigest()


@cache
def _source_digest(kind: type) -> str:
    shipped = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256()
    for path in (*shipped, Path(rewriting.__file__), Path(inspect.getfile(kind))):
        digest.update(path.read_bytes())
    return digest.hexdigest()

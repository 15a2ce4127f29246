"""Every private torch or Triton name that vkpass uses, and every patch that it makes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from vkpass.results import UnsupportedVersion

_ABSENT = object()


def require(path: str) -> Any:
    """Resolve "module" or "module:attribute.attribute", or say which name has gone."""
    module, _, attributes = path.partition(":")
    try:
        value: Any = import_module(module)
        for attribute in filter(None, attributes.split(".")):
            value = getattr(value, attribute)
    except (ImportError, AttributeError) as error:
        package = module.partition(".")[0]
        version = getattr(sys.modules.get(package), "__version__", "(not installed)")
        raise UnsupportedVersion(
            f"vkpass needs {path.replace(':', '.')}, which {package} {version} does not have"
        ) from error
    return value


def optional(path: str) -> Any:
    """Like `require`, but None for a name that only some supported versions have."""
    try:
        return require(path)
    except UnsupportedVersion:
        return None


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of the block."""
    previous = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if previous is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)

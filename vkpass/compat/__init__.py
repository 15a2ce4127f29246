"""Every private torch or Triton name that vkpass uses, and every patch that it makes."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pkgutil import resolve_name
from threading import Lock
from typing import Any

from vkpass.results import UnsupportedVersion

_ABSENT = object()


def require(path: str) -> Any:
    """Import "module" or "module:attribute.attribute".

    If the installed version lacks the name, `UnsupportedVersion` says which name it is.
    """
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        name = path.replace(":", ".")
        raise _missing(name, name.partition(".")[0]) from error


def _missing(name: str, package: str) -> UnsupportedVersion:
    version = getattr(sys.modules.get(package), "__version__", "(not installed)")
    return UnsupportedVersion(f"vkpass needs {name}, which {package} {version} does not have")


def optional(path: str) -> Any:
    """Like `require`, but None for a name that only some supported versions have."""
    try:
        return require(path)
    except UnsupportedVersion:
        return None


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute inside the block, and restore it afterwards."""
    previous = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if previous is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)


def around(owner: Any, name: str, route: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a function by `route(call, *args, **kwargs)`, where `call()` runs the original."""
    original = getattr(owner, name, None)
    if original is None:
        raise _missing(name, "torch")

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return route(lambda: original(*args, **kwargs), *args, **kwargs)

    return patched(owner, name, replacement)


def shared(patch: Callable[[], Iterator[None]]) -> Callable[[], AbstractContextManager[None]]:
    """Like `contextmanager`, but overlapping blocks, in any threads, share one entry of `patch`."""
    stack, lock, users = ExitStack(), Lock(), 0

    @functools.wraps(patch)
    def block() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                stack.enter_context(contextmanager(patch)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    stack.close()

    return contextmanager(block)

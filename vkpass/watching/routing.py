"""Patch Inductor while any watch is open, and send each compile to the watches that want it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from vkpass.compat import pipeline, shared
from vkpass.watching import backends
from vkpass.watching.compilation import Compilation
from vkpass.watching.subscribers import Subscriber

# These are global, because the patch of Inductor that they control is.
_active: list[Subscriber] = []
_borrowed: ContextVar[tuple[Subscriber, ...]] = ContextVar("vkpass_watchers", default=())


@contextmanager
def every_compile_to(subscriber: Subscriber) -> Iterator[None]:
    """In any thread."""
    with _routing():
        _active.append(subscriber)
        try:
            yield
        finally:
            _active.remove(subscriber)


@contextmanager
def own_compiles_to(subscriber: Subscriber) -> Iterator[None]:
    """Only those that the code inside the block makes."""
    token = _borrowed.set((*_borrowed.get(), subscriber))
    try:
        with _routing():
            yield
    finally:
        _borrowed.reset(token)


@shared
def _routing() -> Iterator[None]:
    with (
        pipeline.compiles_routed(_on_compile, _on_bare_compile),
        pipeline.backends_routed(backends.follow),
    ):
        yield


def _on_bare_compile(inner: Any, module: Any, inputs: Any, **options: Any) -> Any:
    if watchers := [*_active, *_borrowed.get()]:
        return Compilation(watchers).run_bare(inner, module, inputs, **options)
    return inner(module, inputs, **options)


def _on_compile(compile: Callable[[Any], Any], module: Any, inputs: Any, inner: Any) -> Any:
    watchers = [*_active, *_borrowed.get()]
    return Compilation(watchers).run(compile, module, inputs, inner) if watchers else compile(inner)

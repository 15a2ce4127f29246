"""Nested blocks that undo changes when they end, and saving the values that change in place."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch

from vkpass.compat.core import no_dispatch_modes

# The values that change in place and are not tensors: how to read each, and how to write it back.
_MUTABLE: dict[Any, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    numpy.random.RandomState: (lambda rng: rng.get_state(), lambda rng, old: rng.set_state(old)),
    numpy.random.Generator: (
        lambda rng: rng.bit_generator.state,
        lambda rng, old: setattr(rng.bit_generator, "state", old),
    ),
    numpy.ndarray: (
        copy.copy,
        lambda now, old: numpy.copyto(now, old) if now.flags.writeable else None,
    ),
    bytearray: (bytes, lambda now, old: now.__setitem__(slice(None), old)),
    set: (set, lambda now, old: (now.clear(), now.update(old))),
}
GENERATORS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
MUTABLE = tuple(_MUTABLE)

_scopes: list[ExitStack] = []


@contextmanager
def undoing() -> Iterator[ExitStack]:
    """A block that ends by calling whatever `undo_later` was given inside it."""
    with ExitStack() as stack:
        _scopes.append(stack)
        stack.callback(_scopes.remove, stack)
        yield stack


def undo_later(callback: Callable[[], Any]) -> None:
    """Call this at the end of the innermost block.

    A container that was saved while it held stand-ins must be restored before they are taken out.
    """
    _scopes[-1].callback(callback)


def saved(value: Any) -> Callable[[], Any]:
    """A function that restores the present contents of `value`, which is one of `MUTABLE`."""
    read, write = next(pair for kind, pair in _MUTABLE.items() if isinstance(value, kind))
    with no_dispatch_modes():
        old = read(value)
    return lambda: write(value, old)

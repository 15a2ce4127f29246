"""Drawn inputs, kept for the next program that has the same example. Most in a search do."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from vkpass.capture.example import Example
from vkpass.capture.tensors import each_fills_a_storage, whole_storage
from vkpass.numeric.indices import IntegerRoles

_MOST_EXAMPLES, _MOST_BYTES = 16, 1 << 17

_Key = tuple[Any, ...]
Draw = Callable[[int], Sequence[Any]]
Keeper = Callable[[str, Draw], Draw]
"""Takes a trial's name, and a draw that depends only on the example, the seed and the roles."""


def keep_nothing(_name: str, draw: Draw) -> Draw:
    return draw


class DrawCache:
    def __init__(self) -> None:
        self._shelf: Callable[[_Key], dict[_Key, Sequence[Any]]]
        self._shelf = lru_cache(_MOST_EXAMPLES)(lambda _: {})

    def keeper(self, example: Example, seed: int, roles: IntegerRoles) -> Keeper:
        if (identity := _identity(example)) is None:
            return keep_nothing
        shelf = self._shelf((identity, seed))

        def keep(name: str, draw: Draw) -> Draw:
            def kept(number: int) -> Sequence[Any]:
                if number:  # only a difference asks for further draws
                    return draw(number)
                key = name, *(frozenset(r) for r in vars(roles).values() if isinstance(r, set))
                if key not in shelf:
                    shelf[key] = draw(0)
                return shelf[key]

            return kept

        return keep


def _identity(example: Example) -> _Key | None:
    """All that a draw reads of the example. None unless that is small and simple."""
    values = example.values
    if example.sizes or not each_fills_a_storage(values):
        return None
    if any(not v.is_cpu or vars(v) for v in values) or sum(v.nbytes for v in values) > _MOST_BYTES:
        return None
    layouts = tuple((type(v), v.dtype, v.shape, v.stride(), v.requires_grad) for v in values)
    contents = tuple(whole_storage(value).numpy().tobytes() for value in values)
    known = tuple(example.names), example.weights, example.pinned
    return layouts, contents, known, frozenset(example.domains.items())

"""A kept draw is the one that would have been made."""

from dataclasses import replace

import pytest
import torch

from tests.rewriting import randn
from vkpass.capture.example import Example
from vkpass.capture.tensors import same_bits
from vkpass.numeric.draw_cache import DrawCache
from vkpass.numeric.indices import IntegerRoles
from vkpass.numeric.landmarks import Landmarks
from vkpass.numeric.recipes import ALL_TRIALS
from vkpass.numeric.trials import trials

X, Y, INDEX = randn(8, 8), randn(8, 8, seed=1), torch.arange(8)
EXAMPLE = Example([X, Y, INDEX], ["x", "y", "index"])

# What differs from an earlier program.
CHANGES = {
    "values": {"example": replace(EXAMPLE, values=[X * 100, Y, INDEX])},
    "a shape": {"example": replace(EXAMPLE, values=[X.view(4, 16), Y, INDEX])},
    "strides": {"example": replace(EXAMPLE, values=[X.T, Y, INDEX])},
    "a dtype": {"example": replace(EXAMPLE, values=[X.view(torch.int32), Y, INDEX])},
    "names": {"example": replace(EXAMPLE, names=["y", "x", "index"])},
    "weights": {"example": replace(EXAMPLE, weights=frozenset({0}))},
    "a pin": {"example": replace(EXAMPLE, pinned=frozenset({0}))},
    "a domain": {"example": replace(EXAMPLE, domains={0: (0.0, 1.0)})},
    "the seed": {"seed": 1},
    "roles": {"roles": IntegerRoles(indices={2})},
    "a further draw": {"number": 1},
}


def drawn(cache, example=EXAMPLE, seed=0, roles=None, number=0):
    made = trials(example, ALL_TRIALS, seed, roles or IntegerRoles(), Landmarks(), cache=cache)
    return [value for trial in made for value in trial.draw(number)]


def same(left, right):
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and all(
        same_bits(a, b) and a.stride() == b.stride() for a, b in pairs
    )


def test_an_equal_example_is_not_drawn_again():
    cache = DrawCache()
    first = drawn(cache)
    second = drawn(cache, replace(EXAMPLE, values=[v.clone() for v in EXAMPLE.values]))
    assert second[-1] is first[-1] and same(second, drawn(None))


@pytest.mark.parametrize("name", CHANGES)
def test_any_other_is(name):
    cache = DrawCache()
    earlier, expected = drawn(cache), drawn(None, **CHANGES[name])
    assert not same(earlier, expected)
    assert same(drawn(cache, **CHANGES[name]), expected)

"""Every answer about index maps, and every rule of terms, against plain lists of addresses."""

import itertools
import random

import sympy
import torch

from tests.prover.pairs import matrix, traced
from vkpass.prover.maps import Maps
from vkpass.prover.sizes import Sizes, tidy
from vkpass.prover.terms import GET, PUT, Terms


def addresses(where, values=None):
    def number(size):
        return size if isinstance(size, int) else int(size.xreplace(values))

    axes = [[i * number(stride) for i in range(number(size))] for size, stride in where.dims]
    return [number(where.offset) + sum(steps) for steps in itertools.product(*axes)]


def check_answers(maps, left, right, values=None):
    """Returns which of the three questions got an answer."""
    first, second = addresses(left, values), addresses(right, values)
    apart, located = maps.disjoint(left, right), maps.locate(right, left)
    composed = maps.compose(left, right) if max(second, default=0) < len(first) else None
    if apart:
        assert not set(first) & set(second)
    if located:
        assert [first[i] for i in addresses(located, values)] == second
    if composed:
        assert addresses(composed, values) == [first[i] for i in second]
    if ascending := maps.ascending(left):
        in_order = addresses(ascending.addresses, values)
        assert in_order == sorted(set(first)) and len(in_order) == len(first)
        assert [first[i] for i in addresses(ascending.gather, values)] == in_order
        assert [in_order[i] for i in addresses(ascending.scatter, values)] == first
    return apart, bool(located), bool(composed)


def random_map(rng, maps, sizes, strides, offsets):
    dims = [(rng.choice(sizes), rng.choice(strides)) for _ in range(rng.randint(0, 3))]
    return maps.make(rng.choice(offsets), dims)


def test_answers_about_static_maps_are_true():
    rng, maps = random.Random(0), Maps(Sizes(None))
    choices = [1, 2, 2, 3, 4, 6], [0, 1, 1, 2, 3, 4, 6, 8, 12, 24], range(8)
    pairs = ([random_map(rng, maps, *choices) for _ in range(2)] for _ in range(8000))
    answers = [check_answers(maps, *pair) for pair in pairs]
    assert all(sum(column) > 300 for column in zip(*answers, strict=True))


def test_answers_about_symbolic_maps_are_true_at_other_sizes():
    module = traced(torch.sin, matrix(5, 8), dynamic=True)
    rows, columns = next(iter(module.graph.nodes)).meta["val"].shape
    rng, maps = random.Random(0), Maps(Sizes(rows))
    n, m, half = tidy(rows), tidy(columns), tidy(columns // 2)
    choices = [2, n, m, n - 1, half, m - half], [1, 1, 2, m, 2 * m, n * m], [0, 0, 1, m, half]
    answers = []
    for _ in range(150):
        pair = [random_map(rng, maps, *choices) for _ in range(2)]
        for sizes in ((2, 2), (2, 3), (7, 2), (3, 5)):
            values = dict(zip((n, m), map(sympy.Integer, sizes), strict=True))
            answers.append(check_answers(maps, *pair, values))
    assert all(sum(column) >= 8 for column in zip(*answers, strict=True))


def evaluate(term):
    if term.kind is GET:
        source = evaluate(term.children[0])
        return [source[i] for i in addresses(term.head)]
    if term.kind is PUT:
        base, value = map(evaluate, term.children)
        for i, byte in zip(addresses(term.head), value, strict=True):
            base[i] = byte
        return base
    return [(term.head, i) for i in range(term.length)]


def test_rewritten_terms_hold_the_same_bytes():
    rng, maps = random.Random(0), Maps(Sizes(None))
    choices = [2, 2, 3, 4, 6], [1, 1, 2, 4, 6, 12], [0, 0, 1, 2, 4, 6, 12]
    for _ in range(150):
        terms = Terms(maps)
        pool = [terms.apply(f"t{n}", (), n) for n in (24, 24, 12, 6, 4, 2)]
        for _ in range(60):
            base, where = rng.choice(pool), random_map(rng, maps, *choices)
            fitting = [term for term in pool if term.length == where.count]
            if where.end > base.length:
                continue
            expected = evaluate(base)
            if fitting and maps.ascending(where) and rng.random() < 0.7:
                value = rng.choice(fitting)
                for i, byte in zip(addresses(where), evaluate(value), strict=True):
                    expected[i] = byte
                pool.append(terms.put(base, where, value))
            else:
                expected = [expected[i] for i in addresses(where)]
                pool.append(terms.get(base, where))
            assert evaluate(pool[-1]) == expected

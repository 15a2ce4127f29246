"""Exact arithmetic on tensors, at a random point of a random finite field.

A value has residues modulo a prime p = 2q + 1, and modulo the prime q. `exp(x)` is `g ** (x mod q)`
for a `g` of order q, so it turns sums into products. Any other function is a keyed hash of its
operands, which makes it obey no law except that equal operands give equal results.
"""

import random
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from functools import cached_property, lru_cache
from hashlib import blake2b
from math import prod

import torch
from sympy import isprime
from torch import Tensor

from vkpass.results import Undecidable

_BITS = 50  # `_multiply` is exact up to here
_SPAN = 1 << _BITS
_LIMB, _DIGIT = 17, 7
_LONGEST_PRODUCT = 1 << 17  # float64 holds a sum of three times this many products of limbs


class Residues:
    def __init__(self, p: Tensor, q: Callable[[], Tensor] | None) -> None:
        self.p = p
        self.has_q, self._q = q is not None, q
        """False for a value that holds an `exp`."""

    @cached_property
    def q(self) -> Tensor:
        """Computed only if an `exp` asks for it."""
        assert self._q is not None
        return self._q()

    @property
    def shape(self) -> torch.Size:
        return self.p.shape


class Field:
    def __init__(self, seed: int) -> None:
        self.q = _draw_prime(seed)
        self.p = 2 * self.q + 1
        generator = random.Random(f"point {seed}")
        self._key = generator.getrandbits(62)
        self._base = pow(generator.randrange(2, self.p - 1), 2, self.p)
        self._rounds = [(generator.getrandbits(_BITS) | 1, self._key >> n) for n in range(3)]
        inverses = ((pow(a, -1, _SPAN), b) for a, b in reversed(self._rounds))
        self._inverse_rounds = [(a, -a * b % _SPAN) for a, b in inverses]

    def variable(self, name: Hashable, count: int) -> Residues:
        return self._hashed(_mix(torch.arange(count), self._salt(("variable", name))))

    def number(self, value: Fraction) -> Residues:
        return self._both(lambda m: torch.tensor(value.numerator * _inverse(value, m) % m))

    def table(self, values: Tensor) -> Residues:
        """The exact values of a tensor of finite floats, or of integers."""
        if not values.is_floating_point():
            integers = values.to(torch.long, copy=True)
            return self._both(lambda m: integers % m)
        fractions, exponents = torch.frexp(values.double())
        distinct, places = exponents.unique(return_inverse=True)

        def residues(m: int) -> Tensor:
            scales = torch.tensor([pow(2, e - 53, m) for e in distinct.tolist()], dtype=torch.long)
            return _multiply((fractions * 2.0**53).long() % m, scales[places], m)

        return self._both(residues)

    def add(self, a: Residues, b: Residues) -> Residues:
        return self._both(lambda x, y, m: (x + y) % m, a, b)

    def multiply(self, a: Residues, b: Residues) -> Residues:
        return self._both(_multiply, a, b)

    def invert(self, a: Residues) -> Residues:
        return self._both(_invert, a)

    def sum(self, a: Residues) -> Residues:
        """Along the last dimension."""
        return self._both(lambda x, m: _join([limb.sum(-1) for limb in _limbs(x)], m), a)

    def matmul(self, a: Residues, b: Residues) -> Residues:
        if a.shape[-1] > _LONGEST_PRODUCT:
            raise Undecidable(f"a matrix product sums more than {_LONGEST_PRODUCT:,} terms")
        return self._both(_matmul, a, b)

    def exp(self, a: Residues) -> Residues:
        if not a.has_q:
            return self.call("exp", a)
        exponent, mask = a.q, (1 << _DIGIT) - 1
        result = self._powers[0][exponent & mask]
        for place, powers in enumerate(self._powers[1:], 1):
            result = _multiply(result, powers[exponent >> _DIGIT * place & mask], self.p)
        return Residues(result, None)

    def move(self, rearrange: Callable[..., Tensor], *operands: Residues) -> Residues:
        """`rearrange` may only copy elements, and add zeros."""
        return self._both(lambda *lanes: rearrange(*lanes[:-1]), *operands)

    def call(self, name: Hashable, *operands: Residues) -> Residues:
        """An unknown elementwise function."""
        state = torch.tensor(self._salt(("call", name)))
        for operand in operands:
            state = _mix(_mix(state, self._key) ^ operand.p, self._key)
        return self._hashed(state)

    def commuting_call(self, name: str, a: Residues, b: Residues) -> Residues:
        return self.call(name, self.add(self.call("operand", a), self.call("operand", b)))

    def reduce(self, name: str, a: Residues) -> Residues:
        """An unknown function of the last dimension that ignores the order of the elements."""
        return self.call(("reduce", name), self.sum(self.call("element", a)))

    def largest(self, a: Residues) -> Residues:
        """Like `reduce`, and associative too: a sum, seen through a keyed permutation."""
        hidden = Residues(_permute(a.p, self._rounds, self.p), None)
        return self._hashed(_permute(self.sum(hidden).p, self._inverse_rounds, self.p))

    def opaque(self, name: Hashable, shape: Sequence[int], *operands: Residues) -> Residues:
        """An unknown function in which each element depends on all of every operand."""
        digests = []
        for operand in operands:
            places = Residues(torch.arange(operand.p.numel()), None)
            flat = Residues(operand.p.reshape(-1), None)
            digests.append(self.sum(self.call("place", flat, places)))
        places = Residues(torch.arange(prod(shape)).view(tuple(shape)), None)
        return self.call(("opaque", name), *digests, places)

    def _both(self, function: Callable[..., Tensor], *operands: Residues) -> Residues:
        """Apply `function(*residues, modulus)` for each modulus."""

        def modulo_q() -> Tensor:
            return function(*(operand.q for operand in operands), self.q)

        modulo_p = function(*(operand.p for operand in operands), self.p)
        return Residues(modulo_p, modulo_q if all(x.has_q for x in operands) else None)

    def _hashed(self, state: Tensor) -> Residues:
        return Residues(state % self.p, lambda: _mix(state, self._key) % self.q)

    def _salt(self, name: Hashable) -> int:
        digest = blake2b(repr((self._key, name)).encode(), digest_size=7).digest()
        return int.from_bytes(digest, "big")

    @cached_property
    def _powers(self) -> list[Tensor]:
        """For each digit of an exponent, the power of the base for each value of that digit."""
        bases = (pow(self._base, 1 << shift, self.p) for shift in range(0, _BITS - 1, _DIGIT))
        return [torch.tensor([pow(b, n, self.p) for n in range(1 << _DIGIT)]) for b in bases]


field_for = lru_cache(16)(Field)


def _draw_prime(seed: int) -> int:
    """A prime q for which 2q + 1 is prime too. A well-known one could divide a constant."""
    generator = random.Random(f"prime {seed}")
    while True:
        q = generator.getrandbits(_BITS - 5) | 15 << _BITS - 5 | 1  # `_permute` seldom repeats
        if q % 3 == 2 and isprime(q) and isprime(2 * q + 1):
            return q


def _inverse(value: Fraction, m: int) -> int:
    return pow(value.denominator, -1, m)


def _multiply(a: Tensor, b: Tensor, m: int) -> Tensor:
    """Both int64 products wrap, but the quotient is within 1, so their difference is exact."""
    return (a * b - (a.double() * b.double() / m).long() * m) % m


def _invert(a: Tensor, m: int) -> Tensor:
    """Invert products of pairs, so that each element costs only three multiplications."""
    flat = a.reshape(-1)
    if len(flat) <= 32:
        if not flat.all():
            raise Undecidable("a divisor is always zero")
        return torch.tensor([pow(v, -1, m) for v in flat.tolist()], dtype=torch.long).view(a.shape)
    left, right = torch.cat([flat, flat.new_ones(len(flat) % 2)]).chunk(2)
    inverse = _invert(_multiply(left, right, m), m)
    halves = _multiply(inverse, torch.stack([right, left]), m)
    return halves.view(-1)[: len(flat)].view(a.shape)


def _limbs(a: Tensor) -> list[Tensor]:
    return [a >> shift & (1 << _LIMB) - 1 for shift in range(0, _BITS, _LIMB)]


def _join(limbs: list[Tensor], m: int) -> Tensor:
    total = limbs[-1] % m
    for limb in reversed(limbs[:-1]):
        total = (_multiply(total, torch.tensor(1 << _LIMB), m) + limb) % m
    return total


def _matmul(a: Tensor, b: Tensor, m: int) -> Tensor:
    left, right = ([limb.double() for limb in _limbs(x)] for x in (a, b))
    terms = ([left[i] @ right[k - i] for i in range(3) if 0 <= k - i < 3] for k in range(5))
    return _join([sum(rest, first).long() for first, *rest in terms], m)


def _permute(x: Tensor, rounds: Sequence[tuple[int, int]], p: int) -> Tensor:
    """A permutation of the numbers of 50 bits, repeated on each element until it is below `p`."""
    x = x ^ x >> _BITS // 2
    for factor, term in rounds:
        x = x * factor + term & _SPAN - 1
        x = x ^ x >> _BITS // 2
    outside = x >= p
    return x.masked_scatter(outside, _permute(x[outside], rounds, p)) if outside.any() else x


def _mix(x: Tensor, key: int) -> Tensor:
    """The SplitMix64 finaliser. The masks turn int64's signed shifts into unsigned ones."""
    x = x + key
    for shift, factor in ((30, -4658895280553007687), (27, -7723592293110705685)):
        x = (x ^ (x >> shift & (1 << 64 - shift) - 1)) * factor
    return x ^ (x >> 31 & (1 << 33) - 1)

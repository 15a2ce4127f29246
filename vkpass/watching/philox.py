"""The random numbers that Inductor's C++ kernels draw: Philox 4x32, counted by element."""

import numpy
import torch
from torch import Tensor

_ROUNDS, _CHUNK = 10, 1 << 16
_MULTIPLIERS = numpy.uint64(0xD2511F53), numpy.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW, _HALF = numpy.uint64(2**32 - 1), numpy.uint64(32)
_SCALE = numpy.float32(4.6566127342e-10)


def numbers(seed: int, count: int, mode: str) -> Tensor:
    """`mode` is "rand" or "randn"."""
    result = numpy.empty(count, numpy.float32)
    for start in range(0, count, _CHUNK):
        positions = numpy.arange(start, min(start + _CHUNK, count), dtype=numpy.uint64)
        first, second = (
            (word & numpy.uint64(2**31 - 1)).astype(numpy.float32) * _SCALE
            for word in _words(seed, positions)
        )
        if mode == "randn":
            radius = numpy.sqrt(-2 * numpy.log(1 - first).astype(numpy.float64))
            first = radius * numpy.cos(2 * numpy.pi * (1 - second).astype(numpy.float64))
        result[start : start + _CHUNK] = first
    return torch.from_numpy(result)


def _words(seed: int, positions: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """The first two of the four words. The kernels keep only the low half of the seed."""
    a, b, c, d = positions, *[numpy.zeros_like(positions)] * 3
    for number in range(_ROUNDS):
        low_key = numpy.uint64((seed + number * _KEY_STEPS[0]) % 2**32)
        high_key = numpy.uint64(number * _KEY_STEPS[1] % 2**32)
        left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (
            (right >> _HALF) ^ b ^ low_key,
            right & _LOW,
            (left >> _HALF) ^ d ^ high_key,
            left & _LOW,
        )
    return a, b

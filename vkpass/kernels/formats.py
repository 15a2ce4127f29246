"""How each element type of the IR is held in NumPy, rounded, and stored in memory.

A float of fewer than 32 bits is held as the float32 of the same value. Integers are held as signed
integers of their own width, so they wrap as on a GPU. A pointer is an int64.
"""

from functools import cache
from typing import Any

import numpy as np
import torch

from vkpass.results import Undecidable

Array = np.ndarray[Any, Any]

_FP8 = {
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
    "f8E4M3FNUZ": torch.float8_e4m3fnuz,
    "f8E5M2FNUZ": torch.float8_e5m2fnuz,
}
_NARROW_WIDTHS = {"f16": 2, "bf16": 2, **dict.fromkeys(_FP8, 1)}
_HELD = {
    "i1": "?",
    **{f"i{bits}": f"i{bits // 8}" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("f32", *_NARROW_WIDTHS), "f4"),
    "f64": "f8",
    "ptr": "i8",
}
_UNSIGNED = {width: np.dtype(f"u{width}") for width in (1, 2, 4, 8)}
_SIGNED = {width: np.dtype(f"i{width}") for width in (1, 2, 4, 8)}
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


@cache
def held(element: str) -> np.dtype[Any]:
    if element not in _HELD:
        raise Undecidable(f"the interpreter cannot compute in {element}")
    return np.dtype(_HELD[element])


def is_native(element: str) -> bool:
    """True if NumPy's own arithmetic rounds to this type."""
    return element not in _NARROW_WIDTHS


def width(element: str) -> int:
    """The bytes of one element in memory."""
    return _NARROW_WIDTHS.get(element) or held(element).itemsize


def unsigned(values: Array) -> Array:
    return values.view(_UNSIGNED[values.itemsize])


def signed(values: Array) -> Array:
    return -values.view(np.int8) if values.dtype == bool else values.view(_SIGNED[values.itemsize])


def from_bits(bits: Array, element: str) -> Array:
    """Unsigned integers of the element's width, as values. A NaN keeps its payload."""
    if element == "bf16":
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    if element in _NARROW_WIDTHS:
        return _every_value(element).take(bits)
    return bits != 0 if element == "i1" else bits.view(held(element))


def to_bits(values: Array, element: str) -> Array:
    if element not in _NARROW_WIDTHS:
        return unsigned(values)
    if element == "bf16":
        return (unsigned(values) >> 16).astype(np.uint16)
    return _every_code(element).take(unsigned(values) >> _SPARE_BITS[element])


def rounded(values: Array, element: str) -> Array:
    """Convert to an element type. Floats round to nearest even, and fp8 saturates as on a GPU."""
    if element == "i1" and values.dtype != bool:
        return (values & 1).astype(bool)
    if element not in _NARROW_WIDTHS:
        return values.astype(held(element), copy=False)
    if element == "f16":
        return from_bits(unsigned(values.astype(np.float16)), element)
    values = values.astype(np.float32, copy=False)
    if element == "bf16":
        return without_low_bits(values, 16)
    # Rounding to odd first makes the second rounding exact.
    bits = unsigned(values)
    return _nearest_fp8(element).take(bits >> 16 | (bits & 0xFFFF != 0))


def rounded_toward_zero(values: Array, element: str) -> Array:
    nearest = rounded(values, element)
    smaller = from_bits(to_bits(nearest, element) - (abs(nearest) > abs(values)), element)
    return np.where(np.isinf(values), values.astype(smaller.dtype), smaller)


def without_low_bits(values: Array, count: int) -> Array:
    """Round float32 to nearest even, so that its last `count` bits are zero."""
    bits = unsigned(values)
    result = bits >> count
    result &= 1
    result += (1 << count - 1) - 1
    result += bits
    result &= 2**32 - 2**count
    np.copyto(result.view(np.float32), np.nan, where=np.isnan(values))
    return result.view(np.float32)


def flushed(values: Array) -> Array:
    """With subnormal float32 numbers replaced by zero."""
    return values * (abs(values) >= _SMALLEST_NORMAL) if values.dtype == np.float32 else values


def to_integers(values: Array, dtype: np.dtype[Any]) -> Array:
    """Triton leaves a float out of range undefined. A GPU saturates, and makes zero of NaN."""
    limits = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
    wide = np.nan_to_num(values.astype(np.float64))
    inside = np.maximum(wide, limits.min).astype(limits.dtype)
    return np.where(wide >= limits.max, limits.dtype.type(limits.max), inside)


_SPARE_BITS = {"f16": 13, **dict.fromkeys(_FP8, 16)}
"""The low bits of a float32 that are zero for every value of the format."""


@cache
def _every_value(element: str) -> Array:
    codes = np.arange(256 ** width(element), dtype=np.uint32)
    if element == "f16":
        values, payloads = codes.astype(np.uint16).view(np.float16).astype(np.float32), codes & 1023
    else:
        values = torch.from_numpy(codes.astype(np.uint8)).view(_FP8[element]).float().numpy()
        payloads = codes & 3 | 64
    signs = codes >> 8 * width(element) - 1 << 31
    nans = signs | 0x7F800000 | payloads << _SPARE_BITS[element]
    return np.where(np.isnan(values), nans, unsigned(values)).view(np.float32)


@cache
def _every_code(element: str) -> Array:
    """The inverse of `_every_value`, by the high bits of a float32. Any other entry is a NaN."""
    values, spare = _every_value(element), _SPARE_BITS[element]
    nan = np.flatnonzero(np.isnan(values))[0] if element != "f8E5M2" else 0x7F
    codes = np.full(2 ** (32 - spare), nan, _UNSIGNED[width(element)])
    codes[unsigned(values) >> spare] = np.arange(len(values))
    return codes


@cache
def _nearest_fp8(element: str) -> Array:
    """For each bfloat16, the nearest finite fp8 value."""
    dtype, every = _FP8[element], from_bits(np.arange(2**16, dtype=np.uint16), "bf16")
    largest = torch.finfo(dtype).max
    codes = torch.from_numpy(every).clamp(-largest, largest).to(dtype).view(torch.uint8)
    return from_bits(codes.numpy(), element)

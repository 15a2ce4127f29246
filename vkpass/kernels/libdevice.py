"""CUDA's libdevice functions, computed with NumPy and torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vkpass.results import Undecidable


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., np.ndarray]:
    return lambda x: function(torch.from_numpy(np.array(x, np.float64))).numpy()


erf = _from_torch(torch.erf)


def fused_multiply_add(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    wide = np.float64 if x.dtype == np.float32 else np.longdouble
    return (np.multiply(x, y, dtype=wide) + z).astype(x.dtype)


def fast_divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """It multiplies by the reciprocal, which is flushed to zero if `y` is huge."""
    return np.where(abs(y) > 2.0**126, x * np.copysign(np.zeros_like(y), y), x / y)


def multiply_high(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The high half of the product of two unsigned integers."""
    if x.itemsize < 8:
        return np.multiply(x, y, dtype=np.uint64) >> 8 * x.itemsize
    (x1, x0), (y1, y0) = ((n >> 32, n & 0xFFFFFFFF) for n in (x, y))
    middle = x1 * y0 + (x0 * y0 >> 32)
    return x1 * y1 + (middle >> 32) + (x0 * y1 + (middle & 0xFFFFFFFF) >> 32)


def _round_half_away(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _set_bits(x: np.ndarray) -> np.ndarray:
    as_bytes = np.ascontiguousarray(x[..., None]).view(np.uint8)
    return np.unpackbits(as_bytes, axis=-1).sum(axis=-1)


_SAME_NAME = (
    "cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isinf isnan ldexp log log10 "
    "log1p log2 rint signbit sin sinh sqrt tan tanh trunc"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{name: _from_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfinv")},
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("finite", "isfinited"), np.isfinite),
    **dict.fromkeys(("isinfd",), np.isinf),
    **dict.fromkeys(("isnand",), np.isnan),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("popc", "popcll"), _set_bits),
    **dict.fromkeys(("nearbyint", "llrint", "float2int_rn", "double2int_rn"), np.rint),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("fdiv_rn", "ddiv_rn"), np.divide),
    **dict.fromkeys(("fadd_rn", "dadd_rn"), np.add),
    **dict.fromkeys(("fsub_rn", "dsub_rn"), np.subtract),
    **dict.fromkeys(("fmul_rn", "dmul_rn"), np.multiply),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), np.sqrt),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), np.reciprocal),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fma", "fmaf_rn", "fma_rn"), fused_multiply_add),
    "fast_fdivide": fast_divide,
    "fast_pow": lambda x, y: np.exp2(y * np.log2(x)),
    "exp10": lambda x: 10.0**x,
    "lgamma": _from_torch(torch.lgamma),
    "normcdf": _from_torch(torch.special.ndtr),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
}


def function(symbol: str) -> Callable[..., np.ndarray]:
    """The function for a symbol such as "__nv_tanhf". It computes floats in float64."""
    name = symbol.removeprefix("__nv_")
    names = (n for n in (name, name.removeprefix("fast_")) for n in (n, n.removesuffix("f")))
    found = next((_FUNCTIONS[n] for n in names if n in _FUNCTIONS), None)
    if found is None:
        raise Undecidable(f"the interpreter lacks the external function {symbol}")
    return lambda *xs: found(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in xs))

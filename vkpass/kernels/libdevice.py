"""CUDA's libdevice functions, computed with NumPy and torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vkpass.results import Undecidable


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., np.ndarray]:
    return lambda x: function(torch.from_numpy(np.array(x))).numpy()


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
    **dict.fromkeys(("fdivide", "fdiv_rn", "ddiv_rn"), np.divide),
    **dict.fromkeys(("fadd_rn", "dadd_rn"), np.add),
    **dict.fromkeys(("fsub_rn", "dsub_rn"), np.subtract),
    **dict.fromkeys(("fmul_rn", "dmul_rn"), np.multiply),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), np.sqrt),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), np.reciprocal),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fma", "fmaf_rn", "fma_rn"), lambda x, y, z: x * y + z),
    "exp10": lambda x: 10.0**x,
    "lgamma": _from_torch(torch.lgamma),
    "normcdf": _from_torch(torch.special.ndtr),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
}


def compute(symbol: str, arguments: list[np.ndarray]) -> np.ndarray:
    """The result of a symbol such as "__nv_tanhf", in float64 where it is a float."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    function = _FUNCTIONS.get(name) or _FUNCTIONS.get(name.removesuffix("f"))
    if function is None:
        raise Undecidable(f"the interpreter lacks the external function {symbol}")
    return function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in arguments))

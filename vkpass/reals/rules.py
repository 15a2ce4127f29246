"""What each operator means over the reals.

A rule gets the `Algebra`, and then the op's arguments in the order of its schema, with each tensor
as a `Real`. It holds for every overload of that name, in place or not. A rule that returns None
leaves the call uninterpreted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vkpass.reals.algebra import Algebra
from vkpass.reals.numbers import Range, Real, Sign

Rule = Callable[..., Any]

_HIGHEST_POWER, _LONGEST_SCAN = 8, 512
_TOTAL_FUNCTIONS = ("erf", "sin", "cos", "floor", "ceil", "round", "trunc", "sign")


def _reduced(r: Algebra, name: str, x: Real, dims: Any = None, keep: bool = True) -> Real:
    """No `dims` means all of them."""
    rank = len(x.shape)
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    gone = sorted(dim % rank for dim in dims) if rank else []
    rest = [dim for dim in range(rank) if dim not in gone]
    shape = [1 if dim in gone else x.shape[dim] for dim in (range(rank) if keep else rest)]
    count = math.prod(x.shape[dim] for dim in gone)
    return r.reduce(name, x.moved(lambda t: t.permute(rest + gone).reshape(*shape, count)))


def _sum(r: Algebra, x: Real, dim: Any = None, keepdim: bool = False, **_: Any) -> Real:
    return _reduced(r, "sum", x, dim, keepdim)


def _mean(r: Algebra, x: Real, dim: Any = None, keepdim: bool = False, **_: Any) -> Real:
    total = _reduced(r, "sum", x, dim, keepdim)
    return total * Fraction(total.shape.numel(), x.shape.numel())


def _var_mean(r: Algebra, x: Real, *rest: Any, **options: Any) -> tuple[Real, Real] | None:
    if "correction" not in options:  # an older overload, which has a flag in its place
        return None
    (dim,), keepdim, correction = rest, options["keepdim"], options["correction"]
    centred = x - _mean(r, x, dim, True)
    total = _reduced(r, "sum", centred * centred, dim, keepdim)
    freedom = x.shape.numel() // total.shape.numel() - (1 if correction is None else correction)
    return (total / freedom, _mean(r, x, dim, keepdim)) if freedom > 0 else None


def _scaled(r: Algebra, x: Any, factor: Any) -> Real:
    return r.lift(x) if factor == 1 else r.lift(x) * factor


def _power(r: Algebra, x: Any, exponent: Any) -> Real | None:
    if not (isinstance(x, Real) and isinstance(exponent, int | float)):
        return None
    size = abs(exponent)
    if size == 0.5:
        power = r.sqrt(x)
    elif size in range(1, _HIGHEST_POWER + 1):
        half = _power(r, x, size // 2)
        power = x if half is None else half * half * x if size % 2 else half * half
    else:
        return None
    return power if exponent > 0 else r.invert(power)


def _sigmoid(r: Algebra, x: Real) -> Real:
    if x.range == Range.INFINITE:
        return r.call("sigmoid", x)
    return r.invert(1 + r.exp(-x))


def _tanh(r: Algebra, x: Real) -> Real:
    return 2 * _sigmoid(r, 2 * x) - 1


def _gelu(r: Algebra, x: Real, approximate: str) -> Real:
    if approximate == "tanh":
        return x * 0.5 * (1 + _tanh(r, math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x * 0.5 * (1 + r.call("erf", x * math.sqrt(0.5)))


def _clamp(r: Algebra, x: Real, low: Any = None, high: Any = None) -> Real:
    x = x if low is None else r.maximum(x, r.lift(low))
    return x if high is None else r.minimum(x, r.lift(high))


def _softmax(r: Algebra, x: Real, dim: int, *_: Any) -> Real:
    powers = r.exp(x - _reduced(r, "amax", x, dim) if x.range == Range.INFINITE else x)
    return powers / _reduced(r, "sum", powers, dim)


def _log_softmax(r: Algebra, x: Real, dim: int, _: bool) -> Real:
    shifted = x - _reduced(r, "amax", x, dim)
    return shifted - r.log(_reduced(r, "sum", r.exp(shifted), dim))


def _logsumexp(r: Algebra, x: Real, dim: Any, keepdim: bool) -> Real | None:
    if x.range == Range.INFINITE:
        return None
    total = _reduced(r, "sum", r.exp(x - _reduced(r, "amax", x, dim)), dim, keepdim)
    return r.log(total) + _reduced(r, "amax", x, dim, keepdim)


def _norm(r: Algebra, x: Real, order: Any, dim: Any, keepdim: bool, **_: Any) -> Real | None:
    if order == 2:
        return r.sqrt(_reduced(r, "sum", x * x, dim, keepdim))
    name = {1: "sum", math.inf: "amax"}.get(order)
    return _reduced(r, name, r.abs(x), dim, keepdim) if name else None


def _cumsum(r: Algebra, x: Real, dim: int, **_: Any) -> Real | None:
    if x.range or not x.shape or x.shape[dim] > _LONGEST_SCAN:
        return None
    earlier = r.lift(torch.ones(x.shape[dim], x.shape[dim]).triu())
    last = partial(torch.transpose, dim0=dim, dim1=-1)
    return r.matmul(x.moved(last), earlier).moved(last)


def _glu(r: Algebra, x: Real, dim: int) -> Real:
    gate = _sigmoid(r, x.moved(lambda t: t.chunk(2, dim)[1]))
    return x.moved(lambda t: t.chunk(2, dim)[0]) * gate


def _batch_norm(r: Algebra, x: Real, *rest: Any) -> tuple[Real, Real, Real]:
    """In inference, the last two results are empty."""
    *tensors, _, eps = rest
    shape = [-1] + [1] * (len(x.shape) - 2)
    weight, bias, mean, variance = (v and v.moved(lambda t: t.reshape(shape)) for v in tensors)
    return _affine((x - mean) / r.sqrt(variance + eps), weight, bias), r.lift(0), r.lift(0)


def _affine(x: Real, weight: Real | None, bias: Real | None) -> Real:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(
    r: Algebra, x: Real, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[Real, Real, Real]:
    dims = range(-len(shape), 0)
    mean = _mean(r, x, dims, True)
    centred = x - mean
    scale = r.invert(r.sqrt(_mean(r, centred * centred, dims, True) + eps))
    return _affine(centred * scale, weight, bias), mean, scale


def _add_product(r: Algebra, bias: Real, a: Real, b: Real, beta: Any, alpha: Any) -> Real:
    product = _scaled(r, r.matmul(a, b), alpha)
    return product + _scaled(r, bias, beta) if beta else product


def _convolution(r: Algebra, x: Real, weight: Real, bias: Real | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    if transposed or groups != 1 or set(dilation) != {1} or len(x.shape) != 4:
        return None

    def windows(t: Tensor) -> Tensor:
        t = functional.pad(t, (padding[-1], padding[-1], padding[0], padding[0]))
        t = t.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[-1])
        return t.permute(0, 2, 3, 1, 4, 5).flatten(3)

    rows = replace(x.moved(windows), sign=Sign.UNKNOWN)
    result = _affine(r.matmul(rows, weight.moved(lambda t: t.flatten(1).T)), None, bias)
    return result.moved(lambda t: t.permute(0, 3, 1, 2))


def _attention(r: Algebra, q: Real, k: Real, v: Real, _: float, causal: bool, **more: Any) -> Any:
    mask, scale = more["attn_mask"], more["scale"]
    # A row that a mask hides whole gives zeros, where a softmax gives NaN.
    if (mask and (mask.range or causal)) or k.shape[:2] != q.shape[:2]:
        return None
    if causal:
        mask = r.lift(torch.full((q.shape[-2], k.shape[-2]), -math.inf).triu(1))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    scores = _affine(r.matmul(q, k.moved(lambda t: t.mT)) * scale, None, mask)
    total = _reduced(r, "sum", r.exp(scores), -1, False)
    return r.matmul(_softmax(r, scores, -1), v), r.log(total)


def _total_function(name: str) -> Rule:
    return lambda r, x, **options: None if options else r.call(name, x)


def _comparison(relation: str) -> Rule:
    return lambda r, a, b: r.compare(relation, a, r.lift(b))


def _extreme(name: str, r: Algebra, x: Real, dim: Any, keepdim: bool) -> Real:
    return _reduced(r, name, x, dim, keepdim)


def _extreme_and_place(name: str, r: Algebra, x: Real, *rest: Any) -> Any:
    if len(rest) != 2:  # no `dim` and `keepdim`
        return None if rest else _reduced(r, name, x, None, False)
    extreme = _reduced(r, name, x, *rest)
    return extreme, r.opaque(("place of", name, x.shape, rest), extreme.shape, x)


ARITHMETIC: dict[str, Rule] = {
    "add": lambda r, a, b, alpha=1: a + _scaled(r, b, alpha),
    "sub": lambda r, a, b, alpha=1: a - _scaled(r, b, alpha),
    "rsub": lambda r, a, b, alpha=1: b - _scaled(r, a, alpha),
    "mul": lambda r, a, b: r.lift(a) * b,
    "div": lambda r, a, b, rounding_mode=None: None if rounding_mode else r.lift(a) / b,
    "neg": lambda r, x: -x,
    "reciprocal": Algebra.invert,
    "addcmul": lambda r, x, a, b, value: x + _scaled(r, a * b, value),
    "addcdiv": lambda r, x, a, b, value: x + _scaled(r, a / b, value),
    "lerp": lambda r, start, end, weight: start + (end - start) * weight,
    "pow": _power,
    "sqrt": Algebra.sqrt,
    "rsqrt": lambda r, x: r.invert(r.sqrt(x)),
    "exp": Algebra.exp,
    "exp2": lambda r, x: r.exp(x * math.log(2)),
    "expm1": lambda r, x: r.exp(x) - 1,
    "log": Algebra.log,
    "log1p": lambda r, x: r.log(x + 1),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "silu": lambda r, x: x * _sigmoid(r, x),
    "gelu": _gelu,
    "glu": _glu,
    "hardsigmoid": lambda r, x: _clamp(r, x + 3, 0, 6) / 6,
    "hardswish": lambda r, x: x * _clamp(r, x + 3, 0, 6) / 6,
    "abs": Algebra.abs,
    "relu": lambda r, x: _clamp(r, x, 0),
    "leaky_relu": lambda r, x, slope: r.where(r.compare("gt", x, r.lift(0)), x, x * slope),
    "maximum": Algebra.maximum,
    "minimum": Algebra.minimum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda r, x, high: _clamp(r, x, None, high),
    "hardtanh": _clamp,
    "where": Algebra.where,
    "masked_fill": lambda r, x, mask, value: r.where(mask, r.lift(value), x),
    "fill": lambda r, x, value: r.lift(value),
    "zero": lambda r, x: r.lift(0),
    "sum": _sum,
    "mean": _mean,
    "amax": partial(_extreme, "amax"),
    "amin": partial(_extreme, "amin"),
    "var": lambda *args, **options: (_var_mean(*args, **options) or [None])[0],
    "var_mean": _var_mean,
    "cumsum": _cumsum,
    "logsumexp": _logsumexp,
    "linalg_vector_norm": _norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_softmax": _softmax,
    "_safe_softmax": lambda r, x, dim, _: None if x.range else _softmax(r, x, dim),
    "_log_softmax": _log_softmax,
    "native_layer_norm": _layer_norm,
    "mm": Algebra.matmul,
    "bmm": Algebra.matmul,
    "mv": Algebra.matmul,
    "dot": Algebra.matmul,
    "addmm": _add_product,
    "addmv": _add_product,
    "baddbmm": _add_product,
    "convolution": _convolution,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    **{name: _total_function(name) for name in _TOTAL_FUNCTIONS},
}
"""For calls whose results are floats. Integer arithmetic wraps, so it stays uninterpreted."""

COMPARISONS: dict[str, Rule] = {
    **{name: _comparison(name) for name in ["gt", "ge", "lt", "le", "eq", "ne"]},
    **{name: partial(_extreme_and_place, f"a{name}") for name in ["max", "min"]},
}
"""For calls whose operands are floats."""

_CONNECTIVES: dict[str, Rule] = {
    "not": lambda r, a: 1 - a,
    "and": lambda r, a, b: a * b,
    "or": lambda r, a, b: a + b - a * b,
}
LOGIC: dict[str, Rule] = {
    f"{family}_{name}": rule
    for family in ("logical", "bitwise")
    for name, rule in _CONNECTIVES.items()
}
"""For calls on booleans, which count as 0 and 1."""

MOVES: dict[str, int] = {
    **dict.fromkeys(
        ["cat", "stack", "flip", "roll", "repeat", "tril", "triu", "constant_pad_nd"], 1
    ),
    **dict.fromkeys(["index", "index_select", "gather", "embedding"], 1),
    **dict.fromkeys(["view_copy", "permute_copy", "transpose_copy", "t_copy", "expand_copy"], 1),
    **dict.fromkeys(
        ["slice_copy", "select_copy", "squeeze_copy", "unsqueeze_copy", "alias_copy"], 1
    ),
    **dict.fromkeys(["slice_scatter", "select_scatter", "diagonal_scatter"], 2),
}
"""Ops that only copy elements or add zeros, with the number of leading arguments that they copy."""

CASTS: dict[str, int] = {"clone": 0, "_to_copy": 0, "convert_element_type": 0, "copy": 1}
"""Ops that convert one argument to the dtype of their result, with that argument's position."""

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def cast(r: Algebra, x: Real, source: torch.dtype, target: torch.dtype) -> Real:
    """A cast to fp8, to an integer or to bool is meant to round, so only the others are exact."""
    if source == target or target in FLOATS or source == torch.bool:
        return x
    # An integer wraps where a float of the same value would saturate.
    return r.call(("cast", "float" if source in FLOATS else source, target), x)

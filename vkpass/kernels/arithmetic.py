"""The ops that compute each lane of their result from the same lane of their operands."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vkpass.kernels import formats, libdevice
from vkpass.kernels.formats import Array, flushed, rounded, signed, unsigned
from vkpass.kernels.ir import Op

Function = Callable[..., Any]
Rule = Callable[[Op], Function]
"""Given an op, returns the function that computes its results from its operands."""

_TOWARD_ZERO = 0


def _extreme(choose: Function, merge_signs: Function) -> Function:
    """NumPy takes either of two zeros, where a GPU takes -0.0 to be the smaller."""

    def extreme(a: Array, b: Array) -> Array:
        result = choose(a, b)
        if result.all():
            return result
        return np.where(a == b, merge_signs(unsigned(a), unsigned(b)).view(a.dtype), result)

    return extreme


larger_number, larger = (_extreme(f, np.bitwise_and) for f in (np.fmax, np.maximum))
smaller_number, smaller = (_extreme(f, np.bitwise_or) for f in (np.fmin, np.minimum))


def _remainder(a: Array, b: Array) -> Array:
    """LLVM does not call `fmod`, so the result is inexact if the quotient is large."""
    return np.where(np.isinf(b), a, libdevice.fused_multiply_add(-np.trunc(a / b), b, a))


_FLOAT: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": _remainder,
    "arith.negf": np.negative,
    "arith.maxnumf": larger_number,
    "arith.minnumf": smaller_number,
    "arith.maximumf": larger,
    "arith.minimumf": smaller,
    "arith.truncf": np.asarray,
    "arith.extf": np.asarray,
    "math.absf": np.abs,
    "math.erf": libdevice.erf,
    "math.fma": libdevice.fused_multiply_add,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    **{f"math.{name}": getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sqrt")},
    **{f"math.{name}": getattr(np, name) for name in ("sin", "cos", "floor", "ceil")},
    "tt.precise_sqrt": np.sqrt,
    "tt.precise_divf": np.divide,
    "tt.approx_divf": libdevice.fast_divide,
}
_BITWISE: dict[str, Function] = {
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
}
_SIGNED: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "arith.remsi": np.fmod,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.extsi": np.asarray,
    "arith.trunci": np.asarray,
    "arith.sitofp": np.asarray,
    "math.absi": np.abs,
}
_UNSIGNED: dict[str, Function] = {
    "arith.divui": np.floor_divide,
    "arith.remui": np.remainder,
    "arith.shrui": np.right_shift,
    "arith.minui": np.minimum,
    "arith.maxui": np.maximum,
    "arith.extui": np.asarray,
    "arith.uitofp": np.asarray,
    "tt.mulhiui": libdevice.multiply_high,
}

# In the order of MLIR's predicates.
_ORDERS = (np.less, np.less_equal, np.greater, np.greater_equal)
_INTEGER_TESTS = [
    *((test, None) for test in (np.equal, np.not_equal)),
    *((test, read) for read in (signed, unsigned) for test in _ORDERS),
]
_FLOAT_TESTS = {
    1: np.equal,
    2: np.greater,
    3: np.greater_equal,
    4: np.less,
    5: np.less_equal,
    13: np.not_equal,
}


def _lanewise(function: Function, read: Function | None, op: Op) -> Function:
    """`function` on operands that `read` reinterprets, rounded to the op's type."""
    element, given = op.type.element, {kind.element for kind in op.operand_types}
    if read is signed and "i1" not in given:
        read = None
    if read:
        return lambda *operands: rounded(function(*map(read, operands)), element)
    if isinstance(function, np.ufunc) and given == {element} and formats.is_native(element):
        return function
    return lambda *operands: rounded(function(*operands), element)


def _compare_integers(op: Op) -> Function:
    test, read = _INTEGER_TESTS[op.number("predicate")]
    if read is None or (read is signed and op.operand_types[0].element != "i1"):
        return test
    return lambda a, b: test(read(a), read(b))


def aligned(values: Array, rank: int) -> Array:
    """Add dimensions after the programs, so that a scalar broadcasts against a block."""
    return values.reshape(*values.shape, *[1] * (rank - values.ndim))


def select(condition: Array, a: Array, b: Array) -> Array:
    if condition.all():
        return a
    return np.where(aligned(condition, a.ndim), a, b)


def _clamp(op: Op) -> Function:
    if op.number("propagateNan"):
        return lambda x, low, high: smaller(larger(x, low), high)
    return lambda x, low, high: smaller_number(larger_number(x, low), high)


def _convert_float(op: Op) -> Function:
    toward_zero = "rounding" in op.attributes and op.number("rounding") == _TOWARD_ZERO
    return partial(formats.rounded_toward_zero if toward_zero else rounded, element=op.type.element)


def _to_integers(kind: str, op: Op) -> Function:
    element = op.type.element
    dtype = np.dtype(f"{kind}{formats.width(element)}")
    return lambda x: rounded(formats.to_integers(x, dtype), element)


def _bitcast(op: Op) -> Function:
    source, target = op.operand_types[0].element, op.type.element
    if source == target:
        return np.asarray
    return lambda x: formats.from_bits(formats.to_bits(x, source), target)


def _add_to_pointer(op: Op) -> Function:
    step = formats.width(op.type.target.element)
    read = signed if op.operand_types[1].element == "i1" else np.asarray
    return lambda pointer, offset: pointer + np.multiply(read(offset), step, dtype=np.int64)


def _external(op: Op) -> Function:
    return _lanewise(libdevice.function(op.text("symbol")), None, op)


RULES: dict[str, Rule] = {
    **{name: partial(_lanewise, f, None) for name, f in (_FLOAT | _BITWISE).items()},
    **{name: partial(_lanewise, f, signed) for name, f in _SIGNED.items()},
    **{name: partial(_lanewise, f, unsigned) for name, f in _UNSIGNED.items()},
    "arith.cmpi": _compare_integers,
    "arith.cmpf": lambda op: _FLOAT_TESTS[op.number("predicate")],
    "arith.select": lambda op: select,
    "arith.fptosi": partial(_to_integers, "i"),
    "arith.fptoui": partial(_to_integers, "u"),
    "arith.bitcast": _bitcast,
    "tt.bitcast": _bitcast,
    "tt.addptr": _add_to_pointer,
    "tt.clampf": _clamp,
    "tt.fp_to_fp": _convert_float,
    "tt.extern_elementwise": _external,
}

_FLUSH_OPERAND = ("sqrt", "rsqrt", "floor", "ceil")
_FLUSH_RESULT = ("exp2",)


def _flushing(op: Op) -> Function:
    function = RULES[op.name](op)
    name = op.name.removeprefix("math.")
    if "symbol" in op.attributes:
        name = op.text("symbol").removeprefix("__nv_").removesuffix("f")
    if name in _FLUSH_OPERAND:
        return lambda x: function(flushed(x))
    return (lambda x: flushed(function(x))) if name in _FLUSH_RESULT else function


FLUSHING_RULES: dict[str, Rule] = dict.fromkeys(
    ["tt.extern_elementwise", *(f"math.{name}" for name in _FLUSH_OPERAND + _FLUSH_RESULT)],
    _flushing,
)
"""Under `enable_reflect_ftz`, which is on by default, these take a subnormal float32 as zero."""

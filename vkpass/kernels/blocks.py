"""The ops that make blocks, rearrange their lanes, or multiply them.

An array has the shape (programs, *block). Any of its dimensions may be 1 where the value is the
same along it, so that splats and broadcasts cost nothing.
"""

import numpy as np

from vkpass.kernels import formats
from vkpass.kernels.arithmetic import Function, Rule
from vkpass.kernels.formats import Array
from vkpass.kernels.ir import Op
from vkpass.results import Undecidable


def spread(values: Array, shape: tuple[int, ...]) -> Array:
    return values if values.shape == shape else np.broadcast_to(values, shape)


def chosen(values: Array, shape: tuple[int, ...], lanes: Array | None) -> Array:
    """The values of some lanes, or with None, of all."""
    values = spread(values, shape)
    return values if lanes is None else values[spread(lanes, shape)]


def whole(values: Array, block: tuple[int, ...]) -> Array:
    """With every dimension of the block at its full length."""
    return spread(values, (len(values), *block))


def _constant(op: Op) -> Function:
    element = op.type.element
    text = op.attributes["value"].partition(" ")[0].removeprefix("dense<").removesuffix(">")
    if text.startswith("0x"):
        value = formats.from_bits(np.array([int(text, 16)], f"u{formats.width(element)}"), element)
    elif text in ("true", "false"):
        value = np.array([text == "true"])
    else:
        value = formats.rounded(
            np.array([int(text) if element[0] == "i" else float(text)]), element
        )
    return lambda: value.reshape(1, *[1] * len(op.type.shape))


def _range(op: Op) -> Function:
    return lambda: np.arange(op.number("start"), op.number("end"), dtype=np.int32)[None]


def _splat(op: Op) -> Function:
    shape = (-1, *[1] * len(op.type.shape))
    return lambda x: x.reshape(shape)


def _expand_dims(op: Op) -> Function:
    index = (*[slice(None)] * (op.number("axis") + 1), None)
    return lambda x: x[index]


def _transpose(op: Op) -> Function:
    order = (0, *(axis + 1 for axis in op.numbers("order")))
    return lambda x: x.transpose(order)


def _reshape(op: Op) -> Function:
    return lambda x: whole(x, op.operand_types[0].shape).reshape(-1, *op.type.shape)


def _concatenate(op: Op) -> Function:
    def concatenate(a: Array, b: Array) -> Array:
        count = max(len(a), len(b))
        blocks = zip((a, b), op.operand_types, strict=True)
        return np.concatenate([spread(x, (count, *kind.shape)) for x, kind in blocks], 1)

    return concatenate


def _gather(op: Op) -> Function:
    axis, (source, indices) = op.number("axis"), (kind.shape for kind in op.operand_types)

    def gather(x: Array, index: Array) -> Array:
        if index.min() < 0 or index.max() >= source[axis]:
            raise Undecidable("tl.gather has an index outside its block")
        return np.take_along_axis(whole(x, source), whole(index, indices), axis + 1)

    return gather


def _dot(op: Op) -> Function:
    element, (left, right) = op.type.element, (kind.shape for kind in op.operand_types[:2])
    # BLAS has no integers, and float64 holds their sums exactly.
    dtype = np.dtype(np.float64) if element[0] == "i" else formats.held(element)

    def dot(a: Array, b: Array, accumulator: Array) -> Array:
        # One layout, so that BLAS sums in one order however the programs are batched.
        a, b = (np.ascontiguousarray(whole(*pair), dtype) for pair in ((a, left), (b, right)))
        product = (a @ b).astype(np.int64) if element[0] == "i" else a @ b
        return formats.rounded(product + accumulator, element)

    return dot


def _histogram(op: Op) -> Function:
    (bins,), block = op.type.shape, op.operand_types[0].shape

    def histogram(x: Array, mask: Array | bool = True) -> Array:
        x, counted = np.broadcast_arrays(whole(x, block), (x >= 0) & (x < bins) & mask)
        slots = (x + bins * np.arange(len(x))[:, None])[counted]
        return np.bincount(slots, minlength=len(x) * bins).reshape(-1, bins).astype(np.int32)

    return histogram


MOVES: dict[str, Rule] = {
    "tt.splat": _splat,
    "tt.unsplat": lambda op: np.ravel,
    "tt.broadcast": lambda op: np.asarray,
    "tt.expand_dims": _expand_dims,
    "tt.trans": _transpose,
    "tt.reshape": _reshape,
    "tt.cat": _concatenate,
    "tt.join": lambda op: lambda a, b: np.stack(np.broadcast_arrays(a, b), -1),
    "tt.split": lambda op: lambda x: [x[..., 0], x[..., -1]],
}
"""These only move lanes, whatever the lanes hold."""

RULES: dict[str, Rule] = {
    **MOVES,
    "arith.constant": _constant,
    "tt.make_range": _range,
    "tt.gather": _gather,
    "tt.dot": _dot,
    "tt.histogram": _histogram,
}

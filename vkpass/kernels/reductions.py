"""Reductions and scans for the interpreter, over whole blocks and in a fixed tree order."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vkpass.compat import require
from vkpass.kernels.builder import Handle, tl

_Stock = require("triton.language.semantic:TritonSemantic")

Arrays = list[np.ndarray]
Combine = Callable[[Arrays, Arrays], Arrays]

# These combine functions are a single instruction, for floats and for integers.
_SHORTCUTS = {
    require("triton.language.standard:_sum_combine.fn"): ("create_fadd", "create_add"),
    require("triton.language.standard:_elementwise_max.fn"): ("create_maxnumf", "create_maxsi"),
    require("triton.language.standard:_elementwise_min.fn"): ("create_minnumf", "create_minsi"),
}


class BlockCondition(ValueError):
    """A branch on more than one value."""


class Semantic(_Stock):  # type: ignore[misc, valid-type]
    combine_function: Any = None
    """Triton hands `reduction` only a callback that emits IR, so the evaluator sets this."""
    call: Callable[..., Any]
    """Evaluates a `@triton.jit` function."""

    def multiple_of(self, value: Any, _: Any) -> Any:
        return value  # a hint for the compiler

    max_contiguous = max_constancy = multiple_of

    def reduction(self, inputs: Sequence[Any], axis: int | None, _: Any) -> tuple[Any, ...]:
        combine = self._combiner(inputs)
        arrays = [_along(tensor, axis) for tensor in inputs]
        while len(arrays[0]) > 1:  # block sizes are powers of two
            arrays = combine([a[0::2] for a in arrays], [a[1::2] for a in arrays])
        shape = list(arrays[0].shape[1:])
        return tuple(
            self.wrap_tensor(Handle(array.reshape(shape or [1]), tensor.dtype), tensor.dtype, shape)
            for array, tensor in zip(arrays, inputs, strict=True)
        )

    def associative_scan(
        self, inputs: Sequence[Any], axis: int, _: Any, reverse: bool
    ) -> tuple[Any, ...]:
        combine, order = self._combiner(inputs), slice(None, None, -1 if reverse else 1)
        arrays = _scan([_along(tensor, axis)[order] for tensor in inputs], combine)
        return tuple(
            tl.tensor(Handle(np.moveaxis(array[order], 0, axis), tensor.dtype), tensor.type)
            for array, tensor in zip(arrays, inputs, strict=True)
        )

    def _combiner(self, inputs: Sequence[Any]) -> Combine:
        function, dtypes = self.combine_function, [tensor.dtype for tensor in inputs]

        def instruction(left: Arrays, right: Arrays) -> Arrays:
            create = getattr(self.builder, _SHORTCUTS[function.fn][dtypes[0].is_int()])
            return [create(Handle(left[0], dtypes[0]), Handle(right[0], dtypes[0])).data]

        def evaluate(operands: Arrays, shape: list[int]) -> Arrays:
            pairs = zip(operands, dtypes * 2, strict=True)
            tensors = [self.wrap_tensor(Handle(x, dtype), dtype, shape) for x, dtype in pairs]
            results = self.call(function, tensors, {})
            results = results if isinstance(results, tl.tuple) else [results]
            return [
                np.broadcast_to(self.cast(self.to_tensor(result), dtype).handle.data, shape or [1])
                for result, dtype in zip(results, dtypes, strict=True)
            ]

        def general(left: Arrays, right: Arrays) -> Arrays:
            flat, size = [x.ravel() for x in left + right], left[0].size
            try:
                results = evaluate(flat, [size])
            except BlockCondition:  # the function is written for scalars, and branches on them
                each = [evaluate([x[i : i + 1] for x in flat], []) for i in range(size)]
                results = [np.concatenate(column) for column in zip(*each, strict=True)]
            return [result.reshape(left[0].shape) for result in results]

        return instruction if function.fn in _SHORTCUTS else general


def _along(tensor: Any, axis: int | None) -> np.ndarray:
    data = tensor.handle.data
    return data.ravel() if axis is None else np.moveaxis(data, axis, 0)


def _scan(arrays: Arrays, combine: Combine) -> Arrays:
    """Scan each half, then carry the first half's total into the second, from the bottom up."""
    arrays = [np.array(array, order="C") for array in arrays]
    half = 1
    while half < len(arrays[0]):
        pairs = [array.reshape(-1, 2, half, *array.shape[1:]) for array in arrays]
        totals = [np.broadcast_to(pair[:, 0, -1:], pair[:, 1].shape) for pair in pairs]
        for pair, carried in zip(pairs, combine(totals, [p[:, 1] for p in pairs]), strict=True):
            pair[:, 1] = carried
        half *= 2
    return arrays

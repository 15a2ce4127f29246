"""Triton's NumPy builder, with a GPU's arithmetic and with every memory access checked."""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch

from vkpass.compat import require
from vkpass.kernels import libdevice as triton_libdevice
from vkpass.kernels.floats import decode, encode, is_stored_as_bits
from vkpass.results import Undecidable

tl = require("triton.language")
Handle = require("triton.runtime.interpreter:TensorHandle")
_Stock = require("triton.runtime.interpreter:InterpreterBuilder")
_Options = require("triton.runtime.interpreter:InterpreterOptions")
_numpy_dtype = cache(require("triton.runtime.interpreter:_get_np_dtype"))
_ir = require("triton._C.libtriton:ir")
_memory = require("triton._C.libtriton:interpreter")

_ATOMICS: dict[str, Callable[..., np.ndarray]] = {
    "ADD": np.add,
    "FADD": np.add,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "MAX": lambda old, new: _viewed("i", np.maximum, old, new),
    "MIN": lambda old, new: _viewed("i", np.minimum, old, new),
    "UMAX": lambda old, new: _viewed("u", np.maximum, old, new),
    "UMIN": lambda old, new: _viewed("u", np.minimum, old, new),
    "XCHG": lambda old, new: new,
}


def _viewed(kind: str, op: Callable[..., np.ndarray], *operands: np.ndarray) -> np.ndarray:
    return op(*(x.view(f"{kind}{x.itemsize}") for x in operands)).view(operands[0].dtype)


class FailedAssertion(AssertionError):
    """From `tl.device_assert` or `tl.assume`."""


class Memory(Protocol):
    """Pointers in a kernel are not plain addresses: they remember where they came from."""

    def pointer_to(self, argument: str) -> int: ...

    def pointers_from(self, addresses: np.ndarray) -> np.ndarray: ...

    def addresses_of(self, pointers: np.ndarray) -> np.ndarray: ...

    def check(self, pointers: np.ndarray, width: int, *, writing: bool) -> None: ...


def numbers(handle: Any) -> np.ndarray:
    return decode(handle.data, handle.dtype.scalar)


def rounded(values: np.ndarray, dtype: Any) -> Any:
    """A handle of `dtype` that holds `values`."""
    dtype = dtype.scalar
    if dtype.name.startswith(("fp", "bf")):
        return Handle(encode(values, dtype), dtype)
    if values.dtype.kind == "f":
        values = _to_integers(values, _numpy_dtype(dtype))
    return Handle(values.astype(_numpy_dtype(dtype), copy=False), dtype)


def _to_integers(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A GPU saturates, and makes zero of NaN."""
    limits = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
    wide = np.nan_to_num(values.astype(np.float64))
    inside = np.maximum(wide, limits.min).astype(limits.dtype)
    return np.where(wide >= limits.max, limits.dtype.type(limits.max), inside)


class Builder(_Stock):  # type: ignore[misc, valid-type]
    def __init__(self, memory: Memory, module_map: dict[str, Any], *, debug: bool) -> None:
        super().__init__()
        self.options = _Options(debug=debug, sanitize_overflow=debug)
        self.memory = memory
        self.module_map = module_map
        self.undefined_byte: Callable[[], int] = lambda: 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("create_", "get_")):
            raise Undecidable(f"the interpreter lacks {name.partition('_')[2]}")
        raise AttributeError(name)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise FailedAssertion(message)

    def create_assume(self, condition: Any) -> None:
        self.create_assert(condition, "tl.assume is false")

    def create_inline_asm(self, *_: Any) -> Any:
        raise Undecidable("the interpreter cannot run inline assembly")

    def create_dot_scaled(self, *_: Any) -> Any:
        raise Undecidable("the interpreter cannot run dot_scaled")

    # Arithmetic

    def get_bf16(self, value: float) -> Any:
        return rounded(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return rounded(numbers(source), dtype)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        toward_zero = rounding == _ir.ROUNDING_MODE.RTZ
        return Handle(encode(numbers(source), dtype.scalar, toward_zero=toward_zero), dtype.scalar)

    def unary_op(self, operand: Any, op: Callable[..., np.ndarray]) -> Any:
        return rounded(op(numbers(operand)), operand.dtype)

    def binary_op(self, left: Any, right: Any, op: Callable[..., np.ndarray]) -> Any:
        if left.data.dtype == bool and op in (np.add, np.subtract):
            op = np.bitwise_xor  # one-bit integers wrap around
        result = op(numbers(left), numbers(right))
        return Handle(result, tl.int1) if result.dtype == bool else rounded(result, left.dtype)

    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmax)

    def create_clampf(self, operand: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
        if propagate_nan == _ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(operand, low), high)
        return self.create_minimumf(self.create_maximumf(operand, low), high)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return rounded(numbers(x).astype(np.float64) * numbers(y) + numbers(z), z.dtype)

    def create_umulhi(self, left: Any, right: Any) -> Any:
        unsigned = (Handle(x.data.view(f"u{x.data.itemsize}"), x.dtype) for x in (left, right))
        return rounded(super().create_umulhi(*unsigned).data, left.dtype)

    def create_dot(self, left: Any, right: Any, accumulator: Any, *_: Any) -> Any:
        # Wide sums keep the result from depending on the shape of the tile and on the BLAS.
        wide = torch.float64 if accumulator.dtype.scalar.is_floating() else torch.int64
        a, b = (torch.from_numpy(np.array(numbers(x))).to(wide) for x in (left, right))
        return rounded((a @ b).numpy() + numbers(accumulator), accumulator.dtype)

    def create_histogram(self, values: Any, bins: int, mask: Any) -> Any:
        counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
        counts = np.bincount(values.data[counted].astype(np.int64), minlength=bins)
        return rounded(counts, tl.int32)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[Any], dtype: Any, pure: bool
    ) -> Any:
        return rounded(triton_libdevice.compute(symbol, [numbers(x) for x in operands]), dtype)

    # Memory

    def create_int_to_ptr(self, source: Any, dtype: Any) -> Any:
        return Handle(self.memory.pointers_from(source.data.astype(np.uint64)), dtype.scalar)

    def create_ptr_to_int(self, source: Any, dtype: Any) -> Any:
        return rounded(self.memory.addresses_of(source.data), dtype)

    def _checked(self, pointers: Any, mask: Any, *, writing: bool) -> tuple[Any, Any]:
        # Block pointers and descriptors pass their masks as bare arrays.
        active = mask if isinstance(mask, np.ndarray) else mask.data
        active = np.broadcast_to(active.astype(bool, copy=False), pointers.data.shape)
        width = _numpy_dtype(pointers.get_element_ty()).itemsize
        self.memory.check(pointers.data[active], width, writing=writing)
        return self.memory.addresses_of(pointers.data), active

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        if pointers.dtype.scalar.element_ty.is_ptr():
            raise Undecidable("the interpreter cannot load through a pointer to pointers")
        addresses, active = self._checked(pointers, mask, writing=False)
        dtype = pointers.get_element_ty()
        padding = np.zeros(active.shape, _numpy_dtype(dtype)) if other is None else other.data
        if other is None and not active.all():
            padding.reshape(-1).view(np.uint8).fill(self.undefined_byte())
        return Handle(_memory.load(addresses, active, padding, _numpy_dtype(dtype)), dtype)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *_: Any) -> None:
        if values.data.itemsize != _numpy_dtype(pointers.get_element_ty()).itemsize:
            raise Undecidable(f"the interpreter would store {values.dtype} at {pointers.dtype}")
        addresses, active = self._checked(pointers, mask, writing=True)
        _memory.store(addresses, values.data, active)

    def create_tensor_pointer_load(self, block: Any, checked: Any, padding: Any, *rest: Any) -> Any:
        _refuse_nan_padding(block.base, padding)
        return super().create_tensor_pointer_load(block, checked, padding, *rest)

    def create_descriptor_load(self, descriptor: Any, *rest: Any) -> Any:
        _refuse_nan_padding(descriptor.base, descriptor.padding)
        return super().create_descriptor_load(descriptor, *rest)

    def create_atomic_poll(self, *_: Any) -> Any:
        raise Undecidable("atomic_poll waits for another program, and only one runs at a time")

    def create_atomic_rmw(self, op: Any, pointers: Any, values: Any, mask: Any, *_: Any) -> Any:
        new, combine = numbers(values).ravel(), _ATOMICS[op.name]

        def update(old: Any, lanes: np.ndarray) -> np.ndarray:
            return rounded(combine(numbers(old), new[lanes]), values.dtype).data

        return self._atomically(pointers, mask.data, values, update)

    def create_atomic_cas(self, pointers: Any, expected: Any, values: Any, *_: Any) -> Any:
        bits = f"u{values.data.itemsize}"

        def update(old: Any, lanes: np.ndarray) -> np.ndarray:
            matches = old.data.view(bits) == expected.data.ravel()[lanes].view(bits)
            return np.where(matches, values.data.ravel()[lanes], old.data)

        return self._atomically(pointers, np.ones(pointers.data.shape, bool), values, update)

    def _atomically(
        self, pointers: Any, active: np.ndarray, values: Any, update: Callable[..., np.ndarray]
    ) -> Any:
        """Update the lanes in order, as many at a time as have distinct addresses."""
        self._checked(pointers, active, writing=True)
        flat, waiting = pointers.data.ravel(), np.flatnonzero(active)
        previous = np.zeros(flat.shape, values.data.dtype)
        while waiting.size:
            first = np.unique(flat[waiting], return_index=True)[1]
            lanes, waiting = waiting[first], np.delete(waiting, first)
            targets, everywhere = Handle(flat[lanes], pointers.dtype), np.ones(lanes.shape, bool)
            loaded = self.create_masked_load(targets, everywhere, None)
            old = Handle(loaded.data.view(previous.dtype), values.dtype)
            previous[lanes] = old.data
            self.create_masked_store(targets, Handle(update(old, lanes), values.dtype), everywhere)
        return Handle(previous.reshape(pointers.data.shape), values.dtype.scalar)


def _refuse_nan_padding(base: Any, padding: Any) -> None:
    if padding == _ir.PADDING_OPTION.PAD_NAN and is_stored_as_bits(base.get_element_ty()):
        raise Undecidable(f"the interpreter cannot pad {base.get_element_ty()} with NaN")

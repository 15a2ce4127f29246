"""The check behind `checked_dispatch`: run the fast function on copies, and compare with stock.

This runs in a live program, beside other threads. So unlike `compare`, it patches nothing and
never swaps the tensors in the caller's containers.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vkpass.checks.calls import leaf_behind
from vkpass.compat.core import FakeTensor, storage_id
from vkpass.kernels import Relocation
from vkpass.kernels.addresses import escaping_table
from vkpass.numeric.comparing.criteria import BITS, Tolerance
from vkpass.results import Undecidable, brief
from vkpass.values.reachable import Reach, Scope
from vkpass.values.saving import MUTABLE
from vkpass.values.seeds import default_generators
from vkpass.values.tensors import copy_values, covered_bytes, is_strided, same_bits, whole_storage


@dataclass
class RecordedCall:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None

    def leaves(self) -> dict[str, Any]:
        """Each tensor or other indivisible value, by a path such as "args[0].conv[2]"."""
        return Reach.of({"": self}, Scope.WHOLE, may_enter=_can_copy).values

    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.leaves().items() if isinstance(leaf, Tensor)}

    def has_values(self) -> bool:
        """False while a tracer or a CUDA graph is recording."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        return not any(t.is_meta or isinstance(t, FakeTensor) for t in self.tensors().values())


def _can_copy(value: Any) -> bool:
    """False for a singleton, such as a class or a function, and for the owner of a resource."""
    if hasattr(type(value), "__del__") or isinstance(value, MUTABLE):
        return False
    try:
        return copy.copy(value) is not value
    except Exception:
        return False


class _CopiedCall:
    """A call on copied arguments, which starts from the same random state as the real call."""

    def __init__(self, call: RecordedCall) -> None:
        originals = list(call.tensors().values())
        copies = copy_values(originals)
        self.relocation = Relocation(originals, copies).apply()
        for original, copied in zip(originals, copies, strict=True):
            if copied.is_leaf and not original.is_leaf:
                leaf_behind(copied)
        # `deepcopy` alone fails on a lock, a stream or a tensor with a gradient function.
        memo = {id(leaf): leaf for leaf in call.leaves().values() if not isinstance(leaf, MUTABLE)}
        memo.update(zip(map(id, originals), copies, strict=True))
        self.call: RecordedCall = copy.deepcopy(call, memo)
        self._random_state = _random_state()

    def run(self, function: Callable[..., Any]) -> None:
        current = _random_state()
        try:
            _set_random_state(self._random_state)
            self.call.result = function(*self.call.args, **self.call.kwargs)
        finally:
            _set_random_state(current)


def _random_state() -> dict[torch.Generator, Tensor]:
    return {generator: generator.get_state() for generator in default_generators()}


def _set_random_state(state: dict[torch.Generator, Tensor]) -> None:
    for generator, value in state.items():
        generator.set_state(value)


class DispatchCheck:
    """Create this before the stock function runs, so that it copies the untouched arguments."""

    def __init__(self, call: RecordedCall, *, rtol: float, atol: float) -> None:
        self._call, self._rtol, self._atol = call, rtol, atol
        self._failure = None
        try:
            if reason := escaping_table(call.tensors()):
                raise Undecidable(reason)
            self._stock = _CopiedCall(call)
            self._fast = _CopiedCall(self._stock.call)
        except Exception as error:
            self._failure = f"the arguments cannot be copied for the check ({brief(error)})"

    def mismatch(self, stock: Callable[..., Any], fast: Callable[..., Any]) -> str | None:
        """Why the fast function must not be used, or None if it matched."""
        if self._failure:
            return self._failure
        try:
            self._fast.run(fast)
            for path, value in RecordedCall((), {}, self._call.result).leaves().items():
                if isinstance(value, Iterator):
                    return f"{path} is an iterator, which cannot be compared"
            if not self._difference(self._call, self._stock.relocation, self._fast.relocation):
                return None
            # Another thread may have written to the real arguments, so repeat on private copies.
            self._stock.run(stock)
            return self._difference(self._stock.call, self._fast.relocation)
        except Exception as error:
            return f"the check raised {brief(error)}"

    def was_empty(self) -> bool:
        """True for an empty batch, where a match says nothing about the fast function."""
        if all(tensor.numel() for tensor in self._call.tensors().values()):
            return False
        before, after = self._stock.call.tensors(), self._fast.call.tensors()
        fresh = (t for path, t in after.items() if path.startswith("result") and t.numel())
        given = {storage_id(t) for p, t in after.items() if p in before and is_strided(t)}
        if any(not is_strided(t) or storage_id(t) not in given for t in fresh):
            return False
        restored = self._fast.relocation.restored
        return all(
            path in after and is_strided(old) and same_bits(old, restored(after[path]))
            for path, old in before.items()
        )

    def _difference(self, stock_call: RecordedCall, *relocations: Relocation) -> str | None:
        expected, actual = stock_call.leaves(), self._fast.call.leaves()
        if unmatched := expected.keys() ^ actual.keys():
            return f"only one of them has {min(unmatched)} after the call"
        if _sharing(expected) != _sharing(actual):
            return "their results and arguments share memory differently"
        for path, wanted in expected.items():
            found = actual[path]
            if isinstance(wanted, Tensor) and isinstance(found, Tensor):
                if path.startswith(("args", "kwargs")) and _gaps_differ(wanted, found, expected):
                    return f"the memory around {path} differs"
                for relocation in reversed(relocations):
                    found = relocation.restored(found)
                if _summary(wanted) != _summary(found):
                    return f"{path} is {_summary(found)}, not {_summary(wanted)}"
            if not self._equal(wanted, found):
                return f"{path} differs"
        return None

    def _equal(self, expected: Any, actual: Any) -> bool:
        if isinstance(expected, Tensor) and isinstance(actual, Tensor):
            return self._equal_tensors(expected.detach().to_dense(), actual.detach().to_dense())
        if expected is actual or type(expected) is not type(actual):
            return expected is actual
        if isinstance(expected, torch.Generator):
            return torch.equal(expected.get_state(), actual.get_state())
        if isinstance(expected, float | complex | np.ndarray | np.generic):
            is_float = np.asarray(expected).dtype.kind in "fc"
            if np.shape(expected) != np.shape(actual) or not is_float:
                return np.array_equal(expected, actual)
            return np.allclose(actual, expected, self._rtol, self._atol, equal_nan=True)
        # A handle, such as a CUDA event, has no value to compare.
        return type(expected).__eq__ is object.__eq__ or bool(expected == actual)

    def _equal_tensors(self, expected: Tensor, actual: Tensor) -> bool:
        if not BITS.unequal(expected, actual).any():  # this needs no float64 copies
            return True
        tolerance = Tolerance(self._rtol, self._atol)
        return bool(self._rtol or self._atol) and not tolerance.unequal(expected, actual).any()


def _summary(tensor: Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    gradient = " with a gradient" if tensor.requires_grad else ""
    return f"{dtype}{list(tensor.shape)} on {tensor.device}{gradient}"


def _sharing(values: dict[str, Any]) -> dict[str, str]:
    """For each tensor, the path of the first tensor with the same storage."""
    first: dict[int, str] = {}
    tensors = {path: value for path, value in values.items() if is_strided(value) and value.numel()}
    return {path: first.setdefault(storage_id(tensor), path) for path, tensor in tensors.items()}


def _gaps_differ(expected: Tensor, actual: Tensor, others: dict[str, Any]) -> bool:
    """True if the two storages differ in a byte that no argument covers."""
    if not is_strided(expected) or not is_strided(actual):
        return False
    left, right = whole_storage(expected), whole_storage(actual)
    if len(left) != len(right) or torch.equal(left, right):
        return False
    views = [t for t in others.values() if is_strided(t) and storage_id(t) == storage_id(expected)]
    return bool(((left != right) & ~covered_bytes(views)).any())

"""The dispatcher's one check: the fast function, run on copies, against the stock one.

This runs in a live program, beside other threads. So unlike `compare` it patches nothing, and it
never lends the caller's own containers other tensors.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vkpass.checks.calls import leaf_behind
from vkpass.compat.core import FakeTensor, storage_id
from vkpass.kernels import Relocation
from vkpass.kernels.escaping import escaping_table
from vkpass.results import Undecidable, brief
from vkpass.values.lending import MUTABLE
from vkpass.values.reachable import Reach, Scope
from vkpass.values.seeds import default_generators
from vkpass.values.tensors import (
    as_words,
    copy_values,
    covered_bytes,
    is_strided,
    same_bits,
    whole_storage,
)


@dataclass
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None

    @property
    def can_be_checked(self) -> bool:
        """False while a tracer or a CUDA graph is recording: there are no values to compare."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        return not any(t.is_meta or isinstance(t, FakeTensor) for t in tensors_in(self).values())

    @property
    def has_empty_tensor(self) -> bool:
        return any(not tensor.numel() for tensor in tensors_in(self).values())


def leaves(call: Call) -> dict[str, Any]:
    """Each tensor or other indivisible value by its path, such as "args[0].conv[2]"."""
    return Reach.of({"": call}, Scope.WHOLE, may_enter=_can_copy).values


def tensors_in(call: Call) -> dict[str, Tensor]:
    return {path: leaf for path, leaf in leaves(call).items() if isinstance(leaf, Tensor)}


def _can_copy(value: Any) -> bool:
    """False for a singleton, such as a class or a function, and for the holder of a resource."""
    if hasattr(type(value), "__del__") or isinstance(value, MUTABLE):
        return False
    try:
        return copy.copy(value) is not value
    except Exception:
        return False


class _Copy:
    """A call with arguments of its own, and the random state that the original started from."""

    def __init__(self, call: Call) -> None:
        originals = list(tensors_in(call).values())
        copies = copy_values(originals)
        self.relocation = Relocation(originals, copies).apply()
        for original, twin in zip(originals, copies, strict=True):
            if twin.is_leaf and not original.is_leaf:
                leaf_behind(twin)
        # `deepcopy` alone fails on a lock, a stream or a tensor with a gradient function.
        memo = {id(leaf): leaf for leaf in leaves(call).values() if not isinstance(leaf, MUTABLE)}
        memo.update(zip(map(id, originals), copies, strict=True))
        self.call: Call = copy.deepcopy(call, memo)
        self._random_state = _random_state()

    def run(self, function: Callable[..., Any]) -> None:
        with _drawing_from(self._random_state):
            self.call.result = function(*self.call.args, **self.call.kwargs)


def _random_state() -> dict[torch.Generator, Tensor]:
    return {generator: generator.get_state() for generator in default_generators()}


@contextmanager
def _drawing_from(state: dict[torch.Generator, Tensor]) -> Iterator[None]:
    before = _random_state()
    try:
        for generator, value in state.items():
            generator.set_state(value)
        yield
    finally:
        for generator, value in before.items():
            generator.set_state(value)


class Trial:
    """Make it before the stock function runs, and ask for its objection afterwards."""

    def __init__(self, call: Call, *, rtol: float, atol: float) -> None:
        self._call, self._rtol, self._atol = call, rtol, atol
        self._failure = None
        try:
            if reason := escaping_table(tensors_in(call)):
                raise Undecidable(reason)
            self._spare = _Copy(call)
            self._tried = _Copy(self._spare.call)
        except Exception as error:
            self._failure = f"the arguments cannot be copied for the check ({brief(error)})"

    def objection(self, stock: Callable[..., Any], fast: Callable[..., Any]) -> str | None:
        if self._failure:
            return self._failure
        try:
            self._tried.run(fast)
            for path, value in leaves(Call((), {}, self._call.result)).items():
                if isinstance(value, Iterator):
                    return f"{path} is an iterator, which cannot be compared"
            if not self._difference(self._call, self._spare.relocation, self._tried.relocation):
                return None
            # Another thread may have been writing to the real arguments. Nobody else has these.
            self._spare.run(stock)
            return self._difference(self._spare.call, self._tried.relocation)
        except Exception as error:
            return f"the check raised {brief(error)}"

    def was_idle(self) -> bool:
        """True for an empty batch: a match of no elements says nothing about the fast function."""
        if not self._call.has_empty_tensor:
            return False
        before, after = tensors_in(self._spare.call), tensors_in(self._tried.call)
        fresh = (t for path, t in after.items() if path.startswith("result") and t.numel())
        given = {storage_id(t) for p, t in after.items() if p in before and is_strided(t)}
        if any(not is_strided(t) or storage_id(t) not in given for t in fresh):
            return False
        restored = self._tried.relocation.restored
        return all(
            path in after and is_strided(old) and same_bits(old, restored(after[path]))
            for path, old in before.items()
        )

    def _difference(self, stock_call: Call, *relocations: Relocation) -> str | None:
        expected, actual = leaves(stock_call), leaves(self._tried.call)
        if unmatched := expected.keys() ^ actual.keys():
            return f"only one of them leaves a {min(unmatched)}"
        if _sharing(expected) != _sharing(actual):
            return "their results and arguments share memory differently"
        for path, wanted in expected.items():
            found = actual[path]
            if isinstance(wanted, Tensor) and isinstance(found, Tensor):
                if path.startswith(("args", "kwargs")) and _gaps_differ(wanted, found, expected):
                    return f"the memory around {path} differs"
                for relocation in reversed(relocations):
                    found = relocation.restored(found)
                if _outline(wanted) != _outline(found):
                    return f"{path} is {_outline(found)}, not {_outline(wanted)}"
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
            if (
                np.shape(expected) != np.shape(actual)
                or np.asarray(expected).dtype.kind not in "fc"
            ):
                return np.array_equal(expected, actual)
            return np.allclose(actual, expected, self._rtol, self._atol, equal_nan=True)
        # Two handles, such as CUDA events, have no value to compare.
        return type(expected).__eq__ is object.__eq__ or bool(expected == actual)

    def _equal_tensors(self, expected: Tensor, actual: Tensor) -> bool:
        if torch.equal(as_words(expected), as_words(actual)):
            return True
        if not (expected.is_floating_point() or expected.is_complex()):
            return False
        if expected.is_complex():
            expected, actual = (torch.view_as_real(t.resolve_conj()) for t in (expected, actual))
        wide = torch.float64 if expected.dtype == torch.float64 else torch.float32
        expected, actual = expected.to(wide), actual.to(wide)
        if self._rtol or self._atol:
            return torch.allclose(actual, expected, self._rtol, self._atol, equal_nan=True)
        return torch.equal(
            *(as_words(t.masked_fill(t.isnan(), math.nan)) for t in (expected, actual))
        )


def _outline(tensor: Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return (
        f"{dtype}{list(tensor.shape)} on {tensor.device}"
        + " with a gradient" * tensor.requires_grad
    )


def _sharing(values: dict[str, Any]) -> dict[str, str]:
    """For each tensor, the first that has its storage."""
    first: dict[int, str] = {}
    tensors = {path: value for path, value in values.items() if is_strided(value) and value.numel()}
    return {path: first.setdefault(storage_id(tensor), path) for path, tensor in tensors.items()}


def _gaps_differ(expected: Tensor, actual: Tensor, others: dict[str, Any]) -> bool:
    """True if the bytes of an argument's storage that no argument covers are not the same."""
    if not is_strided(expected) or not is_strided(actual):
        return False
    left, right = whole_storage(expected), whole_storage(actual)
    if len(left) != len(right) or torch.equal(left, right):
        return False
    views = [t for t in others.values() if is_strided(t) and storage_id(t) == storage_id(expected)]
    return bool(((left != right) & ~covered_bytes(views)).any())

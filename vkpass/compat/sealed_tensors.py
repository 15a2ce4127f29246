"""Tensors that have a layout and a device, but whose elements no code can reach."""

from typing import Any

import torch
from torch import Tensor

from vkpass.compat import require

_forbid_data_pointer = require("torch._C:_set_throw_on_mutable_data_ptr")


class SealedTensor(Tensor):
    """Wraps a CPU tensor. `on_leak` is called, and must raise, if Python asks for the memory."""

    wrapped: Tensor
    on_leak: Any
    __torch_function__ = require("torch._C:_disabled_torch_function_impl")

    @staticmethod
    def __new__(cls, inner: Tensor, device: torch.device, on_leak: Any) -> "SealedTensor":
        make: Any = Tensor._make_wrapper_subclass
        layout = inner.shape, inner.stride(), inner.storage_offset()
        sealed = make(cls, *layout, dtype=inner.dtype, device=device)
        _forbid_data_pointer(sealed)
        sealed.wrapped, sealed.on_leak = inner, on_leak
        return sealed

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only a dispatch mode may compute with these tensors."""
        leaves = require("torch.utils._pytree:tree_leaves")((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls)).on_leak()

    def _leak(self, *args: Any, **kwargs: Any) -> Any:
        self.on_leak()

    data_ptr = untyped_storage = storage = numpy = tolist = __dlpack__ = _leak

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SealedTensor({list(self.shape)}, {self.dtype})"

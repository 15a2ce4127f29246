"""Pickle programs and results for another process. `pickle.loads` reads them.

Tensors keep their strides and their shared storage. The pickler of `multiprocessing` is not used,
since it would move the user's tensors into shared memory.
"""

import io
import pickle
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from vkpass.compat.core import storage_id
from vkpass.ops.effects import is_operator
from vkpass.values.tensors import is_strided, whole_storage


class TensorPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, device: str | None = None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._device = device
        self._storages: dict[int, _Storage] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.memory_format | torch.layout):
            return _named, (str(value).removeprefix("torch."),)
        if is_operator(value):  # an argument of `auto_functionalized`
            return _named, (f"ops.{value}",)
        if isinstance(value, _Storage):
            return _flat, (value.flat.cpu().numpy().tobytes(), self._device or value.flat.device)
        if not is_strided(value):
            return NotImplemented
        value, kind, gradient = value.detach().resolve_conj(), type(value), value.requires_grad
        storage = self._storages.setdefault(storage_id(value), _Storage(whole_storage(value)))
        layout = value.storage_offset(), tuple(value.shape), value.stride()
        return _tensor, (storage, value.dtype, layout, kind is torch.nn.Parameter, gradient)


class _Storage:
    def __init__(self, flat: Tensor) -> None:
        self.flat = flat


def _named(name: str) -> Any:
    return attrgetter(name)(torch)


def _flat(data: bytes, device: torch.device | str) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device=device)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device, copy=True)


def _tensor(flat: Tensor, dtype: Any, layout: Any, is_parameter: bool, gradient: bool) -> Tensor:
    data = flat.new_empty(0, dtype=dtype).set_(flat.untyped_storage(), *layout)
    return torch.nn.Parameter(data, gradient) if is_parameter else data.requires_grad_(gradient)


def pack(value: Any, device: str | None = None) -> bytes:
    """If `device` is given, the tensors will be unpacked there."""
    buffer = io.BytesIO()
    TensorPickler(buffer, device).dump(value)
    return buffer.getvalue()

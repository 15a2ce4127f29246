"""The float formats that NumPy lacks. The interpreter stores them as unsigned integers."""

from functools import cache
from typing import Any

import numpy as np
import torch

from vkpass.results import Undecidable

_STORED_AS_BITS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_NATIVE = {"fp16": np.float16, "fp32": np.float32, "fp64": np.float64}


def is_stored_as_bits(dtype: Any) -> bool:
    return dtype.name == "bf16" or dtype.name.startswith("fp8")


def _torch_dtype(dtype: Any) -> torch.dtype:
    if dtype.name not in _STORED_AS_BITS:
        raise Undecidable(f"the interpreter cannot compute in {dtype.name}")
    return _STORED_AS_BITS[dtype.name]


@cache
def _fp8_values(dtype: torch.dtype) -> np.ndarray:
    return torch.arange(256, device="cpu").to(torch.uint8).view(dtype).float().numpy()


def decode(data: np.ndarray, dtype: Any) -> np.ndarray:
    """Stored elements as numbers that NumPy can compute with."""
    if not is_stored_as_bits(dtype):
        return data
    if dtype.name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return _fp8_values(_torch_dtype(dtype))[data]


def encode(values: np.ndarray, dtype: Any, *, toward_zero: bool = False) -> np.ndarray:
    """Round to a float format. As on a GPU, fp8 saturates at its largest finite value."""
    if is_stored_as_bits(dtype):
        target = _torch_dtype(dtype)
        wide = torch.from_numpy(np.array(values, dtype=np.float32, order="C"))
        if target.itemsize == 1:
            wide = wide.clamp(-torch.finfo(target).max, torch.finfo(target).max)
        stored = wide.to(target).view(torch.uint8 if target.itemsize == 1 else torch.uint16).numpy()
    else:
        stored = values.astype(_NATIVE[dtype.name], copy=False)
    if not toward_zero:
        return stored
    overshot = np.abs(decode(stored, dtype).astype(np.float64)) > np.abs(values)
    return (stored.view(f"u{stored.itemsize}") - overshot).view(stored.dtype)

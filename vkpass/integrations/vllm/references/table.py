"""The table of references, and the checks that they share."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

TABLE: dict[str, Callable[..., Any]] = {}
"""By the name of an overload under `torch.ops`."""


def reference(namespace: str = "_C", overload: str = "default") -> Callable[[F], F]:
    """Mark a function that has the name and the parameters of its op."""

    def add(function: F) -> F:
        TABLE[f"{namespace}.{function.__name__}.{overload}"] = function
        return function

    return add


def need(holds: Any, requirement: str) -> None:
    """Raise as a kernel's own check of its arguments does."""
    if not holds:
        raise RuntimeError(f"the kernel needs {requirement}")


def need_contiguous(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        need(tensor is None or tensor.is_contiguous(), f"a contiguous {name}")


def store(out: Tensor, value: Tensor) -> None:
    """Unlike `copy_`, a kernel does not broadcast."""
    need(out.numel() == value.numel(), f"room for {value.numel()} results, not {out.numel()}")
    out.copy_(value.reshape(out.shape))

"""The table of references, and the checks that they share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor

from vkpass.integrations.vllm.references.operands import Requirement
from vkpass.results import Undecidable

F = TypeVar("F", bound=Callable[..., Any])

TABLE: dict[str, Callable[..., Any]] = {}
"""By the name of an overload under `torch.ops`."""


def reference(
    namespace: str = "_C", overload: str = "default", **operands: Requirement
) -> Callable[[F], F]:
    """Mark a function that has the name and the parameters of its op."""

    def add(function: F) -> F:
        TABLE[f"{namespace}.{function.__name__}.{overload}"] = made = checking(function, **operands)
        return made

    return add


def checking(function: F, **operands: Requirement) -> F:
    """`function`, but it first refuses an operand that its kernel would refuse or misread."""
    names = list(inspect.signature(function).parameters)
    assert operands.keys() <= set(names)

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        for name, requirement in operands.items():
            for what, holds in requirement.items():
                need(given.get(name) is None or holds(given[name]), f"{what} in {name}")
        return function(*args, **kwargs)

    return cast(F, checked)


def need(holds: Any, requirement: str) -> None:
    """Raise as a kernel's own check of its arguments does."""
    if not holds:
        raise RuntimeError(f"the kernel needs {requirement}")


def not_covered(applies: Any, what: str) -> None:
    """For a call that the kernel takes and its reference does not. That is no fault of a pass."""
    if applies:
        raise Undecidable(f"vkpass has no reference for {what}; give the op in `references`")


def store(out: Tensor, value: Tensor) -> None:
    """Unlike `copy_`, a kernel does not broadcast."""
    need(out.numel() == value.numel(), f"room for {value.numel()} results, not {out.numel()}")
    out.copy_(value.reshape(out.shape))

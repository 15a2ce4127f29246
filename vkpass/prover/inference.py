"""The layouts of an op's results, from its fake implementation.

Recorded `meta["val"]` is never used for this: a pass can leave it stale.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from vkpass.compat.core import storage_id
from vkpass.compat.fakes import fake_mode_for, faking, no_autocast
from vkpass.ops.effects import is_custom
from vkpass.prover.sizes import Size, Sizes
from vkpass.prover.values import (
    Invalid,
    Layout,
    Refusal,
    Tensor,
    byte_offset,
    signature,
    substitute,
)
from vkpass.results import brief


@dataclass(frozen=True)
class Result:
    """One tensor that a call returns."""

    layout: Layout
    offset: Size
    """In bytes: from the start of the operand that it views, or of its own storage."""
    operand: int | None = None
    """The position of the operand whose storage it shares."""
    is_operand: bool = False


@dataclass(frozen=True)
class Inferred:
    results: Any
    """What the call returns, with a `Result` for each tensor."""
    relaid: dict[int, Layout]
    """The new layout of each operand whose metadata the call changes."""
    data_dependent: bool


_REMEMBERED = 8192
_static_answers: dict[Hashable, Inferred] = {}
"""A cache for all proofs. It excludes custom ops, whose fakes can be registered again."""


class Inference:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    @cached_property
    def _mode(self) -> Any:
        return fake_mode_for(self.sizes.shapes)

    @contextmanager
    def faking(self) -> Iterator[None]:
        try:
            with faking(self._mode, symbolic=not self.sizes.are_static, add_guards=True):
                yield
        except Refusal:
            raise
        except Exception as error:
            raise Invalid(f"it does not run on fake tensors: {brief(error)}") from error

    def fake(self, tensor: Tensor) -> torch.Tensor:
        """A fake tensor with this layout and a new storage. Call it inside `faking`."""
        layout, scalar = tensor.layout, self.sizes.scalar
        shape, strides = list(map(scalar, layout.shape)), list(map(scalar, layout.strides))
        return torch.empty_strided(shape, strides, dtype=layout.dtype, device=layout.device)

    def infer_operator(self, op: Any, bound: dict[str, Any], guarded: bool) -> Inferred:
        def call(arguments: dict[str, Any]) -> Any:
            return op(**arguments)

        if not self.sizes.are_static:
            with nullcontext() if guarded else self.sizes.shapes.unguarded():
                return self.infer(call, bound)
        key = (op, signature(bound, []), torch.get_default_dtype())
        inferred = _static_answers.get(key) or self.infer(call, bound)
        if self.sizes.are_static and not is_custom(op):
            if len(_static_answers) > _REMEMBERED:
                _static_answers.clear()
            _static_answers[key] = inferred
        return inferred

    def infer(self, function: Callable[..., Any], arguments: Any) -> Inferred:
        """Run `function(arguments)`, with a fake for each tensor in `arguments`."""
        layouts: list[Layout] = []
        fakes: list[torch.Tensor] = []

        def stand_in(tensor: Tensor) -> torch.Tensor:
            fakes.append(self.fake(tensor))
            layouts.append(Layout.of(fakes[-1]))
            return fakes[-1]

        with self.faking(), no_autocast():
            returned = function(substitute(arguments, Tensor, stand_in))
            owners = {storage_id(fake): position for position, fake in enumerate(fakes)}
            fresh: set[int] = set()

            def describe(result: torch.Tensor) -> Result:
                storage = storage_id(result)
                owner = owners.get(storage)
                if owner is None and storage in fresh:
                    raise Refusal("two of its results share memory")
                fresh.add(storage)
                same = owner is not None and result is fakes[owner]
                return Result(Layout.of(result), byte_offset(result), owner, same)

            results = substitute(returned, torch.Tensor, describe)
            now = [Layout.of(fake) for fake in fakes]
        relaid = {i: layout for i, layout in enumerate(now) if layout != layouts[i]}
        return Inferred(results, relaid, bool(self.sizes.shapes.take_fresh_symbols()))

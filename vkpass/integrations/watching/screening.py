"""One frugal run of each side on the real inputs, for graphs too large to copy.

It refutes nothing. It says whether a full comparison is worth its memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass import kernels
from vkpass.capture.tensors import is_plain, tensors_in
from vkpass.compat.core import storage_id
from vkpass.integrations.watching.inputs import sharing_the_rest, written_inputs
from vkpass.numeric.conditions import Conditions, Outcome
from vkpass.numeric.interpreter import Interpreter
from vkpass.numeric.machine import Machine
from vkpass.numeric.subjects import random_state_kept
from vkpass.ops.declarations import Declarations

_SAMPLE = 1 << 14
_TOLERANCES = {8: 1e-7, 4: 1e-3, 2: 0.1, 1: 0.25}
"""By the bytes of a float: the relative error that rounding may build up in a deep model."""


def agree(
    modules: Sequence[GraphModule], values: Sequence[Any], declarations: Declarations, seed: int
) -> bool:
    written = set().union(*map(written_inputs, modules))
    with random_state_kept(), kernels.cpu_triton():
        try:
            expected, actual = (_run(m, values, written, declarations, seed) for m in modules)
        except Exception:  # the full comparison tells whose fault that is
            return False
    narrowest = min((t.element_size() for t in expected if t.is_floating_point()), default=8)
    scale = max((_size(tensor) for tensor in expected if tensor.is_floating_point()), default=0)
    pairs = zip(expected, actual, strict=False)
    tolerance = _TOLERANCES.get(narrowest, 1e-7)
    return len(expected) == len(actual) and all(_near(*pair, tolerance, scale) for pair in pairs)


def _run(
    module: GraphModule, values: Sequence[Any], written: set[int], declared: Declarations, seed: int
) -> list[Tensor]:
    inputs = sharing_the_rest(values, written)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    machine = Machine(Conditions(seed), Outcome(list(tensors_in(inputs))), declared, {})
    outputs = Interpreter(machine, _OutputsDropped(inputs, early=not written)).run(module, inputs)
    return [_sample(tensor) for tensor in tensors_in([outputs, [inputs[i] for i in written]])]


class _OutputsDropped:
    """Keeps a sample in place of a finished output: all gradients would double the weights."""

    def __init__(self, inputs: Sequence[Any], *, early: bool) -> None:
        self._early = early
        self._inputs = {storage_id(value) for value in inputs if is_plain(value)}

    def __call__(self, node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        value = evaluate()
        finished = [user.op for user in node.users] == ["output"] and is_plain(value)
        fresh = finished and storage_id(value) not in self._inputs
        return _sample(value) if self._early and fresh else value


def _sample(tensor: Tensor) -> Tensor:
    """The same elements of any two tensors of one shape. A sample is its own sample."""
    if tensor.numel() <= _SAMPLE:
        return tensor.detach().flatten()
    picks = torch.randint(tensor.numel(), (_SAMPLE,), generator=torch.Generator().manual_seed(0))
    return tensor.detach()[torch.unravel_index(picks.to(tensor.device), tensor.shape)]


def _size(tensor: Tensor) -> float:
    finite = tensor.double().nan_to_num(0, 0, 0)
    return float(finite.abs().median()) if finite.numel() else 0.0


def _near(expected: Tensor, actual: Tensor, tolerance: float, scale: float) -> bool:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not expected.is_floating_point():
        return torch.equal(expected, actual)
    expected, actual = expected.double(), actual.double()
    finite = expected.isfinite()
    if not torch.equal(finite, actual.isfinite()):
        return False
    error, size = ((tensor[finite]).norm() for tensor in (expected - actual, expected))
    # A gradient that should cancel to zero is all rounding, and tiny beside the other results.
    return bool(error <= tolerance * size or error <= tolerance**2 * scale * finite.sum().sqrt())

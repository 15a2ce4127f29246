"""One frugal run of a graph or its code on the real inputs, for graphs too large to copy.

Its values refute nothing: they say whether a full comparison is worth its memory. Its strides and
aliases are exact.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass import kernels
from vkpass.capture.example import Example
from vkpass.capture.invocation import label_outputs
from vkpass.capture.tensors import is_plain, tensors_in
from vkpass.compat.core import storage_id
from vkpass.integrations.watching.inputs import (
    LIGHT_BYTES,
    sharing_the_rest,
    size_in_bytes,
    written_inputs,
)
from vkpass.integrations.watching.track import Code
from vkpass.numeric import structure
from vkpass.numeric.conditions import Conditions, Outcome
from vkpass.numeric.harness import Settings
from vkpass.numeric.interpreter import Interpreter
from vkpass.numeric.machine import Machine
from vkpass.numeric.subjects import fresh_copies, random_state_kept
from vkpass.results import Kind

LAYOUT = (Kind.STRIDES, Kind.ALIASING)

_SAMPLE = 1 << 14
_TOLERANCES = {8: 1e-7, 4: 1e-3, 2: 0.1, 1: 0.25}
"""By the bytes of a float: the relative error that rounding may build up in a deep model."""


@dataclass
class Glance:
    """How a candidate's run differs from that of a graph."""

    values_agree: bool
    layouts: list[structure.Mismatch]
    """The strides and aliases that differ, of the outputs that the caller sees."""


def glance(
    module: GraphModule,
    candidate: GraphModule | Code,
    example: Example,
    settings: Settings,
    outputs: int | None = None,
) -> Glance | None:
    """None if a side raises. `outputs` limits the comparison to the first few results."""
    written = written_inputs(module)
    if isinstance(candidate, GraphModule):
        written |= written_inputs(candidate)
    else:  # generated code may reuse the memory of an input
        written |= set(range(len(example.values))) - example.weights
    with random_state_kept(), kernels.cpu_triton():
        try:
            runs = [_run(side, example, written, settings, outputs) for side in (module, candidate)]
        except Exception:  # the full comparison tells whose fault that is
            return None
    internal = settings.internal_outputs
    mismatches = [
        *structure.layout_mismatches(runs[0].outputs, runs[1].outputs),
        *structure.aliasing_mismatches(runs[0], runs[1], example, internal),
    ]
    expected, actual = (
        [_sample(t) for t in tensors_in([run.outputs, [run.inputs[i] for i in written]])]
        for run in runs
    )
    seen = [mismatch for mismatch in mismatches if mismatch.where not in internal]
    alike = all(mismatch.kind in LAYOUT for mismatch in seen)
    return Glance(alike and _agree(expected, actual), [m for m in seen if m.kind in LAYOUT])


def _run(
    side: GraphModule | Code,
    example: Example,
    written: set[int],
    settings: Settings,
    outputs: int | None,
) -> Outcome:
    values = example.values
    light = size_in_bytes(values) <= LIGHT_BYTES
    outcome = Outcome(fresh_copies(values) if light else sharing_the_rest(values, written))
    torch.default_generator.manual_seed(settings.seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(settings.seed)
    if isinstance(side, GraphModule):
        machine = Machine(Conditions(settings.seed), outcome, settings.declarations, {})
        dropped = _OutputsDropped(side, outcome.inputs, settings.internal_outputs)
        results = Interpreter(machine, dropped).run(side, outcome.inputs)
    else:
        results = side(list(outcome.inputs))
    outcome.outputs = dict(list(label_outputs(results).items())[:outputs])
    return outcome


class _OutputsDropped:
    """Keeps a sample in place of an internal output: all gradients would double the weights."""

    def __init__(
        self, module: GraphModule, inputs: Sequence[Any], internal: Collection[str]
    ) -> None:
        returned: Any = module.graph.output_node().args[0]
        results = list(returned) if internal else []
        kept = {node for i, node in enumerate(results) if f"output[{i}]" not in internal}
        # A write could reach an output after its sample was taken.
        self._nodes = set() if written_inputs(module) else set(results) - kept
        self._inputs = {storage_id(value) for value in inputs if is_plain(value)}

    def __call__(self, node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        value = evaluate()
        finished = node in self._nodes and len(node.users) == 1 and is_plain(value)
        return _sample(value) if finished and storage_id(value) not in self._inputs else value


def _agree(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
    narrowest = min((t.element_size() for t in expected if t.is_floating_point()), default=8)
    scale = max((_size(tensor) for tensor in expected if tensor.is_floating_point()), default=0)
    pairs = zip(expected, actual, strict=False)
    tolerance = _TOLERANCES.get(narrowest, 1e-7)
    return len(expected) == len(actual) and all(_near(*pair, tolerance, scale) for pair in pairs)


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

"""Runs of one call that should all give the same bits."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.capture.invocation import (
    GRADIENT,
    Invocation,
    differentiable,
    label_outputs,
    tangents_for,
)
from vkpass.checks.calls import leaf_behind
from vkpass.numeric import structure
from vkpass.numeric.conditions import POISONS, Conditions
from vkpass.numeric.interpreter import Observer
from vkpass.numeric.machine import Machine
from vkpass.numeric.subjects import CallSubject, Subject
from vkpass.ops.declarations import Declarations
from vkpass.results import UsageError

ALERT = re.compile(r"not have a deterministic|not deterministic|non-?determinis", re.IGNORECASE)

Results = dict[str, Any]
"""Outputs, gradients and inputs after the call, by label."""


class _Compiled(Subject):
    """Compiled code makes its own allocations, so there is nothing for the machine to poison."""

    def __init__(self, function: Callable[[Sequence[Tensor]], Results]) -> None:
        super().__init__()
        self._function = function

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        return self._function(machine.outcome.inputs)


@dataclass
class Runner:
    invocation: Invocation
    backward: bool
    seed: int
    compiled: Callable[..., Any] | None = None
    alerts: list[str] = field(default_factory=list)
    """The warnings about nondeterminism that the runs raised."""

    def run(
        self,
        number: int = 0,
        *,
        poison: int = POISONS[0],
        watch: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Results:
        """Each number gives the programs of an interpreted kernel another order; 0 is in order."""

        def call(tensors: Sequence[Tensor]) -> Results:
            with watch(), kernels.stops_kept():
                return self._call(tensors)

        subject = _Compiled(call) if self.compiled else CallSubject(call)
        order = kernels.shuffled_programs(hash((self.seed, number))) if number else nullcontext()
        with order, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcome = subject.run(
                self.invocation.tensors, Conditions(seed=self.seed, poison=poison)
            )
        self.alerts += [str(w.message) for w in caught if ALERT.search(str(w.message))]
        if outcome.error is not None:
            raise outcome.error
        return structure.observed(outcome, self.invocation.example(Declarations()))

    def _call(self, tensors: Sequence[Tensor]) -> Results:
        function = self.compiled or self.invocation.model
        if not self.backward:
            return self.invocation.call(tensors, function)
        leaves = self._leaves(tensors)
        gradients: Results = {}

        # The backward pass may run the forward again, so it needs the same stand-ins.
        def forward_and_backward(*args: Any, **kwargs: Any) -> Any:
            with torch.enable_grad():
                result = function(*args, **kwargs)
            gradients.update(_gradients(differentiable(label_outputs(result).values()), leaves))
            return result

        return {**self.invocation.call(tensors, forward_and_backward), **gradients}

    def _leaves(self, copies: Sequence[Tensor]) -> dict[str, Tensor]:
        """Where gradients arrive. If no tensor asks for one, every floating-point argument does."""
        invocation, leaves = self.invocation, {}
        none_asks = not differentiable(copies)
        for position, (original, copy) in enumerate(zip(invocation.tensors, copies, strict=True)):
            added = none_asks and copy.is_floating_point() and position not in invocation.weights
            leaf = leaf_behind(copy) if added or not original.is_leaf else copy
            leaves[invocation.names[position]] = leaf
        return leaves


def _gradients(outputs: list[Tensor], inputs: dict[str, Tensor]) -> Results:
    if not outputs:
        raise UsageError("backward=True, but no output of the function has a gradient")
    known = set(map(id, inputs.values()))
    others = [leaf for leaf in _leaves_behind(outputs) if id(leaf) not in known]
    leaves = {**inputs, **{f"captured tensor {n}": leaf for n, leaf in enumerate(others)}}
    with _gradients_set_aside(others):
        # Not `autograd.grad`, which a reentrant checkpoint refuses.
        torch.autograd.backward(outputs, tangents_for(outputs))
        found = {name: leaf.grad for name, leaf in leaves.items() if leaf.is_leaf}
    return {GRADIENT + name: gradient for name, gradient in found.items() if gradient is not None}


def _leaves_behind(outputs: list[Tensor]) -> list[Tensor]:
    nodes = list(dict.fromkeys(output.grad_fn for output in outputs if output.grad_fn))
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return [node.variable for node in nodes if hasattr(node, "variable")]


@contextmanager
def _gradients_set_aside(leaves: list[Tensor]) -> Iterator[None]:
    earlier = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, gradient in zip(leaves, earlier, strict=True):
            leaf.grad = gradient

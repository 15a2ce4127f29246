"""A call of the checked function, followed by its backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vkpass.capture.invocation import (
    Invocation,
    differentiable,
    label_gradients,
    label_outputs,
    tangents_for,
)
from vkpass.checks.calls import leaf_behind
from vkpass.compat.core import FakeTensor, no_dispatch_modes
from vkpass.results import KernelFault, Results, Undecidable, UsageError, brief
from vkpass.values.reachable import Reach


@dataclass(frozen=True)
class Backward:
    """How the backward pass of a function is run."""

    requested: bool
    """True for `backward=True`. False if it runs only because an argument requires a gradient."""
    expanded: bool = False
    """Give each output a gradient with strides of zero, as `output.sum().backward()` does."""

    @classmethod
    def of(cls, option: Any, invocation: Invocation) -> "Backward | None":
        """Read the option `backward=`. None means that only the forward pass runs."""
        if option is not None and type(option) is not bool:
            raise UsageError(f"backward should be True, False or None, not {option!r}")
        if option is not None:
            return cls(requested=True) if option else None
        arguments = Reach.of({"args": invocation.args, "kwargs": invocation.kwargs}).tensors
        implied = torch.is_grad_enabled() and differentiable(arguments.values())
        return cls(requested=False) if implied else None

    def call(
        self,
        invocation: Invocation,
        tensors: Sequence[Tensor],
        function: Callable[..., Any] | None = None,
    ) -> Results:
        """Like `Invocation.call`, with the gradients among the results."""
        forward = invocation.model if function is None else function
        leaves = _leaves(invocation, tensors)
        gradients: Results = {}

        # The backward pass may run the forward again, so it must also see the copied tensors.
        def forward_and_backward(*args: Any, **kwargs: Any) -> Any:
            roots = {"args": args, "kwargs": kwargs, "model": invocation.model}
            before = _histories(roots)
            with torch.enable_grad(), _arrivals_noted(differentiable(leaves.values())) as arrived:
                result = forward(*args, **kwargs)
            outputs = differentiable(label_outputs(result).values())
            # A loss may also depend on a tensor that the call stored or wrote in place.
            for path, (tensor, history) in sorted(_histories(roots).items()):
                is_new = path not in before or before[path][1] is not history
                if is_new and not any(tensor is output for output in outputs):
                    outputs.append(tensor)
            if self.requested and not outputs:
                raise UsageError("backward=True, but no output of the function has a gradient")
            try:
                gradients.update(_gradients(outputs, self._tangents(outputs), leaves))
            except (KernelFault, Undecidable):
                raise
            except Exception as error:
                if self.requested:
                    raise
                # A function that ran its own backward pass has freed the graph, which is fine.
                if not arrived:
                    raise Undecidable(
                        f"an argument requires a gradient, but the backward pass raises "
                        f"{brief(error)}; if the function has none, pass backward=False"
                    ) from error
            return result

        return {**invocation.call(tensors, forward_and_backward), **gradients}

    def _tangents(self, outputs: list[Tensor]) -> list[Tensor]:
        if any(isinstance(output, FakeTensor) for output in outputs):  # they may be huge
            return [output.new_empty(output.shape) for output in outputs]
        if self.expanded:
            return [output.new_ones(()).expand(output.shape) for output in outputs]
        with no_dispatch_modes():
            drawn = tangents_for(outputs)
        # A tracer takes a tensor from outside as a constant only through this op.
        return [torch.ops.aten.lift_fresh_copy(tangent) for tangent in drawn]


def _histories(roots: dict[str, Any]) -> dict[str, tuple[Tensor, Any]]:
    """By path, each tensor that has a `grad_fn`, and that `grad_fn`."""
    tensors = Reach.of(roots).tensors.items()
    return {path: (tensor, tensor.grad_fn) for path, tensor in tensors if tensor.grad_fn}


def _leaves(invocation: Invocation, copies: Sequence[Tensor]) -> dict[str, Tensor]:
    """The leaves that get gradients. If no tensor requires one, all float arguments get one."""
    leaves, none_requires = {}, not differentiable(copies)
    for position, (original, copy) in enumerate(zip(invocation.tensors, copies, strict=True)):
        added = none_requires and copy.is_floating_point() and position not in invocation.weights
        leaf = leaf_behind(copy) if added or not original.is_leaf else copy
        leaves[invocation.names[position]] = leaf
    return leaves


@contextmanager
def _arrivals_noted(leaves: list[Tensor]) -> Iterator[list[bool]]:
    """Yield a list that gains an item whenever a gradient reaches one of these tensors."""
    arrived: list[bool] = []
    with ExitStack() as hooks:
        for leaf in leaves:
            hooks.enter_context(leaf.register_hook(lambda _: arrived.append(True)))
        yield arrived


def _gradients(outputs: list[Tensor], tangents: list[Tensor], inputs: dict[str, Tensor]) -> Results:
    known = set(map(id, inputs.values()))
    others = [leaf for leaf in _leaves_of(outputs) if id(leaf) not in known]
    named = {**inputs, **{f"captured tensor {n}": leaf for n, leaf in enumerate(others)}}
    leaves = {name: leaf for name, leaf in named.items() if leaf.is_leaf and leaf.requires_grad}
    with ExitStack() as undo:
        for leaf in leaves.values():
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        # A reentrant checkpoint does not work with `autograd.grad`.
        torch.autograd.backward(outputs, tangents)
        return label_gradients((name, leaf.grad) for name, leaf in leaves.items())


def _leaves_of(outputs: list[Tensor]) -> list[Tensor]:
    nodes = list(dict.fromkeys(output.grad_fn for output in outputs if output.grad_fn))
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return [node.variable for node in nodes if hasattr(node, "variable")]

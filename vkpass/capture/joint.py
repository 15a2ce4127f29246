"""The stage of Inductor's joint graph, which holds the forward and the backward ops."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.capture.capturing import Capture, CapturedGraph
from vkpass.capture.dynamo import InductorHook, captured_before
from vkpass.capture.editing import History
from vkpass.capture.invocation import tangents_for
from vkpass.compat import inductor
from vkpass.compat.core import no_dispatch_modes
from vkpass.compat.pipeline import callers_outputs
from vkpass.ops.observing import traced_value
from vkpass.values.example import meta_twin
from vkpass.values.snapshot import CALLERS_OUTPUTS, placeholders, snapshot


class Joint(InductorHook):
    """What `joint_custom_post_pass` gets. Without gradients, that is the inference graph."""

    name = "joint"
    restores_strides = True
    trains = True

    def prepare(self, capture: Capture) -> None:
        wanted, capture.backward = capture.backward, False
        super().prepare(capture)
        capture.backward = wanted and not capture.calls_autograd  # It has no second backward pass.

    def trace(self, capture: Capture, cleanup: ExitStack) -> None:
        tensors = capture.runtime.copy(capture.example.values)
        compiler = _Compiler(capture, tensors)
        backend = inductor.joint_backend(snapshot, compiler)
        compiled = cleanup.enter_context(self.compiling(capture, backend))
        capture.first_run(lambda tensors: capture.call_model(tensors, compiled), tensors)
        compiler.closed = True


@dataclass
class _Compiler:
    """Autograd needs the two halves, so the model runs those that the original was cut into."""

    capture: Capture
    tensors: Sequence[Tensor]
    closed: bool = False

    def __call__(
        self, half: GraphModule, joint: GraphModule | None, is_inference: bool
    ) -> Callable[..., Any]:
        """`joint` comes with the forward half only."""
        capture, graph = self.capture, None
        if joint is not None:
            joint.graph.output_node().meta[CALLERS_OUTPUTS] = callers_outputs(
                joint=not is_inference
            )
            name = "forward" if is_inference else "joint"
            if self.closed:
                graph = captured_before(capture, joint)
            else:
                graph = capture.add_graph(joint, name, sort=True, copies=self.tensors)
            if is_inference:
                return lambda *inputs: capture.run_graph(graph, inputs)
        frozen = snapshot(half)
        unjudged = CapturedGraph(History("half", frozen, frozen, [], {}))
        names = [node.name for node in placeholders(half)]

        def run(*inputs: Any) -> Any:
            if not (graph and (graph.example is None or capture.is_replayed)):
                return capture.run_graph(unjudged, inputs)
            # This run also gives the joint graph its inputs.
            primals = dict(zip(names, capture.runtime.copy(inputs), strict=True))
            results = capture.run_graph(unjudged, inputs)
            capture.run_graph(graph, _with_tangents(graph.history.untouched, primals))
            return results

        return run


def _with_tangents(joint: GraphModule, primals: dict[str, Any]) -> list[Any]:
    """The forward half's inputs by name, and random values for the other placeholders."""
    nodes = [node for node in placeholders(joint) if node.name not in primals]
    values = {node.name: meta_twin(traced_value(node), {}) for node in nodes}
    with no_dispatch_modes():
        tensors = {
            node.name: torch.empty_like(twin, device=traced_value(node).device)
            for node in nodes
            if isinstance(twin := values[node.name], Tensor)
        }
        for tensor, tangent in zip(
            tensors.values(), tangents_for([*tensors.values()]), strict=True
        ):
            tensor.copy_(tangent)
    values |= tensors | primals
    return [values[node.name] for node in placeholders(joint)]

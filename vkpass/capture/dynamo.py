"""The stages that run Dynamo and Inductor as far as a custom-pass hook."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from torch.fx import GraphModule

from vkpass.capture.capturing import Capture, CapturedGraph
from vkpass.capture.declared_sizes import DeclaredSizes
from vkpass.capture.stage import Stage
from vkpass.compat import inductor
from vkpass.compat.pipeline import callers_outputs
from vkpass.results import Undecidable
from vkpass.values.snapshot import (
    CALLERS_OUTPUTS,
    name_inputs,
    placeholders,
    same_graph,
    snapshot,
    subgraphs,
)


class InductorHook(Stage):
    uses_dynamo = True
    backend: ClassVar[Any]
    """Makes a Dynamo backend that stops at this stage's hook."""

    def compiling(self, capture: Capture, backend: Any) -> AbstractContextManager[Any]:
        """A context that gives the compiled model."""
        options = {"dynamic": capture.dynamic, "fullgraph": capture.one_graph}
        return inductor.private_compile(capture.invocation.model, backend=backend, **options)

    def prepare(self, capture: Capture) -> None:
        call = capture.invocation
        if not capture.dynamic and DeclaredSizes.of(call.model, call.args, call.kwargs):
            capture.notes.append("Dynamo ignores the exported dynamic sizes; give dynamic=True")
        # Dynamo runs parts of the model for real, so find out first which globals to restore.
        if capture.example.has_data:
            capture.explore(capture.call_model)

    def trace(self, capture: Capture, cleanup: ExitStack) -> None:
        tensors = capture.runtime.copy(capture.example.values)
        compiler = _Compiler(capture, tensors)
        compiled = cleanup.enter_context(self.compiling(capture, self.backend(compiler)))
        capture.first_run(lambda tensors: capture.call_model(tensors, compiled), tensors)
        compiler.closed = True


class PreGrad(InductorHook):
    """What `pre_grad_custom_pass` gets: torch functions and methods."""

    name = "pre_grad"
    before_autograd = True
    backend = staticmethod(inductor.pre_grad_backend)


class PostGrad(InductorHook):
    """What `post_grad_custom_post_pass` gets: decomposed, functional aten ops."""

    name = "post_grad"
    restores_strides = True
    backend = staticmethod(inductor.post_grad_backend)


@dataclass(frozen=True)
class PostGradWithoutDynamo(PostGrad):
    """A faster way to `post_grad`, for a caller that has the graph that Dynamo would make."""

    module: GraphModule

    def compiling(self, capture: Capture, backend: Any) -> AbstractContextManager[Any]:
        return inductor.compile_without_dynamo(self.module, backend)

    def prepare(self, capture: Capture) -> None:
        """A graph has no globals to find."""


@dataclass
class _Compiler:
    """Takes the place of Inductor's code generation."""

    capture: Capture
    tensors: Sequence[Tensor]
    closed: bool = False

    def __call__(self, advance: Callable[[inductor.Hook], None], role: str) -> Callable[..., Any]:
        capture, graphs = self.capture, []
        at_hook: dict[int, GraphModule] = {}

        def hook(module: GraphModule, outermost: bool) -> None:
            # Inductor goes on rewriting a subgraph after its hook, so put back what the hook got.
            for path, subgraph in list(subgraphs(module)):
                setattr(module, path, at_hook.get(id(subgraph), subgraph))
            if not outermost:
                at_hook[id(module)] = snapshot(module)
                return
            if role == "forward" and not capture.stage.before_autograd:
                module.graph.output_node().meta[CALLERS_OUTPUTS] = callers_outputs(joint=False)
            if self.closed:
                graphs.append(captured_before(capture, module))
            else:
                graphs.append(capture.add_graph(module, role, sort=True, copies=self.tensors))

        advance(hook)
        return lambda *inputs: capture.run_graph(graphs[0], inputs)


def captured_before(capture: Capture, module: GraphModule) -> CapturedGraph:
    """The graph of the first call that `module` repeats.

    Dynamo makes an optimizer's state while it compiles, so each run of a first step compiles again.
    """
    for graph in capture.graphs:
        known = graph.history.untouched
        if graph.example and len(placeholders(known)) == len(placeholders(module)):
            name_inputs(named := snapshot(module), graph.example.names)
            if same_graph(known, named):
                return graph
    raise Undecidable("Dynamo makes another graph for a second call on equal inputs")

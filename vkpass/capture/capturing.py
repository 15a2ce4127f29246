"""Capturing a model: its graphs at one stage, what each pass made of them, and their inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.capture.calling import NamedPass
from vkpass.capture.editing import History, PassRunner
from vkpass.capture.failures import tracing_errors
from vkpass.capture.form import Form
from vkpass.capture.invocation import Invocation, gradients
from vkpass.capture.stage import Stage
from vkpass.compat import inductor
from vkpass.compat.core import pytree, storage_id
from vkpass.compat.tracing import raised_by_autograd
from vkpass.ops.declarations import Declarations
from vkpass.ops.framework import FRAMEWORK
from vkpass.ops.observing import traced_value
from vkpass.results import Results, Role, UsageError
from vkpass.results.progress import announce
from vkpass.values.example import Example, meta_twin
from vkpass.values.footprint import Footprint
from vkpass.values.layouts import view_key
from vkpass.values.snapshot import name_inputs, placeholders
from vkpass.values.tensors import is_strided, whole_storage

Execute = Callable[[GraphModule, Sequence[Any]], Any]
"""Runs one graph on its inputs, which it may write to."""

ModelCall = Callable[[Sequence[Any]], Results]
"""Runs the model on a flat list of inputs, and returns its results by label."""


class Runtime(Protocol):
    """Runs the original graphs, which a capture needs to get past graph breaks and to backward."""

    @property
    def declarations(self) -> Declarations: ...

    def copy(self, values: Sequence[Any]) -> list[Any]: ...

    def execute(self, module: GraphModule, inputs: Sequence[Any], footprint: Footprint) -> Any: ...

    def explore(self, call: ModelCall, values: Sequence[Any], footprint: Footprint) -> None: ...


@dataclass
class CapturedGraph:
    history: History
    example: Example | None = None
    """The inputs of its first call."""
    donated: frozenset[int] = frozenset()


@dataclass
class Capture:
    stage: Stage
    invocation: Invocation
    example: Example
    """The model's tensors, as `run` and `call_model` take them."""
    passes: Sequence[NamedPass]
    runtime: Runtime
    dynamic: bool
    backward: bool
    one_graph: bool
    """A graph break is an error."""
    graphs: list[CapturedGraph] = field(default_factory=list)
    calls_autograd: bool = False
    """The model calls `backward()` or `autograd.grad` itself, so it needs gradients turned on."""
    is_replayed: bool = False
    """Later runs collect new inputs for the graphs, so each graph is called as in the first run."""
    notes: list[str] = field(default_factory=list)
    footprint: Footprint = field(default_factory=Footprint)
    """What the model touches outside its arguments. Run the model only inside `footprint.kept`."""
    run_graph: Callable[[CapturedGraph, Sequence[Any]], Any] = field(init=False)
    """What the compiled model calls for each graph. It picks the version of the graph to run."""
    _compiled: ModelCall = field(init=False)

    def run(self, tensors: Sequence[Tensor], execute: Execute, *, final: bool) -> Results:
        """Run the whole model with its original graphs, or with `final` those of the last pass."""
        self.run_graph = lambda graph, inputs: execute(
            graph.history.final if final else graph.history.untouched, inputs
        )
        return self._compiled(tensors)

    @contextmanager
    def grad_mode(self) -> Iterator[None]:
        """The mode to run the model in. A run without gradients shows whether it needs them."""
        try:
            with torch.set_grad_enabled(self.backward or self.calls_autograd):
                yield
        except RuntimeError as error:
            self.calls_autograd |= not self.backward and raised_by_autograd(error)
            raise

    def explore(self, call: ModelCall) -> None:
        """Run the model through `call`, to learn what it touches."""
        known = self.calls_autograd
        self.runtime.explore(call, self.example.values, self.footprint)
        if self.calls_autograd != known:
            self.explore(call)

    def call_model(self, tensors: Sequence[Tensor], function: Any = None) -> Results:
        """Run the uncompiled model, or `function` in its place."""
        with self.grad_mode():
            results = self.invocation.call(tensors[: len(self.invocation.tensors)], function)
            if self.backward:
                results.update(gradients(results, tensors, self.example.names))
        return results

    def add_graph(
        self,
        module: GraphModule,
        name: str,
        *,
        sort: bool,
        copies: Sequence[Tensor] = (),
        form: Form | None = None,
    ) -> CapturedGraph:
        """Run the passes on a graph that the stage made.

        `sort` says that the compiler sorts the nodes after a pass. `copies` are the stand-ins for
        the model's tensors that it holds now, which a pass could reach as well as the originals.
        """
        inputs, names = Footprint(), self.example.names
        inputs.surround(self.invocation.reach)
        inputs.include(dict(zip(names, self.example.values, strict=True)))
        inputs.include(dict(zip(names, copies, strict=False)))
        inputs.include({e.name: e.tensor(s) for s, e in list(self.footprint.storages.items())})
        is_inference = not (self.backward or self.calls_autograd)
        runner = PassRunner(self.passes, inputs, is_inference, sort, form or Form())
        donated = FRAMEWORK.donations()
        history = runner.run(module, name)
        self.graphs.append(CapturedGraph(history, donated=donated(history.untouched)))
        return self.graphs[-1]

    def first_run(self, compiled: ModelCall, tensors: Sequence[Tensor]) -> None:
        """Run the compiled model with its original graphs, and keep the inputs of each."""
        self.footprint.own(tensors)
        self._compiled, self.run_graph = compiled, _InputRecorder(self, tensors)
        results = compiled(tensors)
        # With no weights a graph is not run, so autograd cannot follow its outputs.
        knows_gradients = self.example.has_data or not self.stage.before_autograd
        has_gradients = any(label.role is Role.GRADIENT for label in results)
        if self.backward and knows_gradients and not has_gradients:
            if not self.stage.trains:
                raise UsageError("backward=True, but no output has a gradient for any input")
            self.notes.append("no output has a gradient, so the passes got no backward ops")


@contextmanager
def capture(
    invocation: Invocation,
    example: Example,
    passes: Sequence[NamedPass],
    runtime: Runtime,
    *,
    stage: Stage,
    dynamic: bool = False,
    backward: bool = False,
    one_graph: bool = False,
) -> Iterator[Capture]:
    """Trace the model, run the passes on each graph, and run the original graphs once."""
    if backward:
        example = _with_gradients(example)
    result = Capture(stage, invocation, example, passes, runtime, dynamic, backward, one_graph)
    result.footprint.surround(invocation.surroundings)
    result.footprint.include(runtime.declarations.state)
    announce(f"tracing to {stage}")
    with ExitStack() as cleanup:
        cleanup.enter_context(FRAMEWORK.pass_context([member.function for member in passes]))
        if not example.has_data:
            cleanup.enter_context(inductor.meta_tensors_taken_for_real())
        stage.prepare(result)
        with tracing_errors(stage.name), result.footprint.kept():
            stage.trace(result, cleanup)
        _number(result.graphs)
        yield result


def _with_gradients(example: Example) -> Example:
    """If no tensor requires a gradient, differentiate with respect to every float."""
    if any(tensor.requires_grad for tensor in example.values):
        return example
    floats = [t.detach().requires_grad_() if t.is_floating_point() else t for t in example.values]
    return replace(example, values=floats)


class _InputRecorder:
    """Runs each original graph, and keeps the inputs of its first call."""

    def __init__(self, capture: Capture, tensors: Sequence[Tensor]) -> None:
        self._capture, self._runtime = capture, capture.runtime
        self._positions = {view_key(t): i for i, t in enumerate(tensors) if is_strided(t)}
        self._known = {storage_id(tensor) for tensor in tensors if is_strided(tensor)}

    def __call__(self, graph: CapturedGraph, inputs: Sequence[Any]) -> Any:
        module = graph.history.untouched
        if graph.example is None:
            graph.example = self._example(graph, inputs)
            edits = graph.history.edits
            for version in {module, *(m for edit in edits for m in (edit.before, edit.after) if m)}:
                name_inputs(version, graph.example.names)
        if graph.example.has_data and self._capture.example.has_data:
            try:
                return self._runtime.execute(module, inputs, self._capture.footprint)
            except Exception:  # judging runs this graph again, and reports the cause
                device = next((v.device for v in inputs if isinstance(v, Tensor)), "cpu")
                return _stand_in_outputs(module, device)
        return _stand_in_outputs(module, "meta")

    def _example(self, graph: CapturedGraph, inputs: Sequence[Any]) -> Example:
        """A graph's inputs. The model's own tensors keep their names and declarations."""
        whole, footprint = self._capture.example, self._capture.footprint
        positions = dict(self._positions)
        outside = [v for v in inputs if is_strided(v) and storage_id(v) not in self._known]
        # Dynamo makes an input of each global that the model reads.
        state = [(name, tensor) for tensor in outside if (name := footprint.name(tensor))]
        positions |= {view_key(t): i for i, (_, t) in enumerate(state, start=len(whole.values))}
        whole = whole.with_state(state, self._runtime.declarations)
        origins = {
            position: positions[view_key(value)]
            for position, value in enumerate(inputs)
            if is_strided(value) and view_key(value) in positions
        }
        return Example(
            self._runtime.copy(inputs),
            [
                whole.names[origins[i]] if i in origins else node.name
                for i, node in enumerate(placeholders(graph.history.untouched))
            ],
            frozenset(i for i, origin in origins.items() if origin in whole.weights),
            graph.donated.union(i for i, origin in origins.items() if origin in whole.donated),
            {i: whole.domains[origin] for i, origin in origins.items() if origin in whole.domains},
            origins={i: whole.values[origin] for i, origin in origins.items()},
        )


def _stand_in_outputs(module: GraphModule, device: Any) -> Any:
    """Zeros with the traced layouts, for a graph that cannot run."""

    def zeros(twin: Tensor) -> Tensor:
        made = torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype, device=device)
        whole_storage(made).zero_()
        return made

    returned = module.graph.output_node().args[0]
    metas = torch.fx.node.map_arg(returned, lambda node: meta_twin(traced_value(node), {}))
    return pytree.tree_map_only(Tensor, zeros, list(metas) if isinstance(metas, list) else metas)


def _number(graphs: Sequence[CapturedGraph]) -> None:
    """Number the graphs that graph breaks made: "forward 1", "forward 2"."""
    roles = [graph.history.name for graph in graphs]
    for position, (graph, role) in enumerate(zip(graphs, roles, strict=True)):
        if roles.count(role) > 1:
            _rename(graph.history, role, f"{role} {roles[: position + 1].count(role)}")


def _rename(history: History, old: str, new: str) -> None:
    history.name = history.name.replace(old, new, 1)
    for edit in history.edits:
        edit.graph = history.name
    for child in history.children.values():
        _rename(child, old, new)

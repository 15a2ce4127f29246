"""Capturing a model at a stage: its graphs, what each pass made of them, and their inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.capture import vllm
from vkpass.capture.aten import AtenTrace, trace_aten
from vkpass.capture.calling import NamedPass, resolve_passes
from vkpass.capture.editing import History, run_passes
from vkpass.capture.failures import tracing_errors
from vkpass.capture.invocation import Invocation, gradients, tangents_for
from vkpass.compat import inductor
from vkpass.compat.core import pytree, storage_id
from vkpass.compat.pipeline import callers_outputs
from vkpass.ops.declarations import Declarations
from vkpass.results import Results, Role, Undecidable, UsageError
from vkpass.results.progress import announce
from vkpass.values.example import Example, meta_twin
from vkpass.values.footprint import Footprint
from vkpass.values.snapshot import (
    CALLERS_OUTPUTS,
    name_inputs,
    placeholders,
    snapshot,
    subgraphs,
    traced_value,
)
from vkpass.values.tensors import copy_values, is_strided, whole_storage

STAGES = ("aten", "functional", "pre_grad", "post_grad")

_PREPARATION = {"aten": (), "functional": ("wrap-triton", "functionalize")}
_BACKENDS = {"pre_grad": inductor.pre_grad_backend, "post_grad": inductor.post_grad_backend}

Execute = Callable[[GraphModule, Sequence[Any]], Any]
"""Runs one graph on its inputs, which it may write to."""

Select = Callable[["CapturedGraph", Sequence[Any]], Any]
"""Runs some version of a captured graph."""


Call = Callable[[Sequence[Any]], Results]
"""Runs the model on a flat list of inputs, and returns its results by label."""


class Runtime(Protocol):
    """How capture runs the untouched graphs, to get past graph breaks and to the backward pass."""

    @property
    def declarations(self) -> Declarations: ...

    def copy(self, values: Sequence[Any]) -> list[Any]: ...

    def execute(self, module: GraphModule, inputs: Sequence[Any], footprint: Footprint) -> Any: ...

    def explore(self, call: Call, values: Sequence[Any], footprint: Footprint) -> None: ...


@dataclass
class CapturedGraph:
    history: History
    example: Example | None = None
    """The inputs of its first call."""
    donated: frozenset[int] = frozenset()


@dataclass
class Capture:
    invocation: Invocation
    example: Example
    """The model's tensors, as `run` and `run_uncompiled` take them."""
    backward: bool
    graphs: list[CapturedGraph] = field(default_factory=list)
    footprint: Footprint = field(default_factory=Footprint)
    """What the model touches outside its arguments. Run it only inside `footprint.kept`."""
    _compiled: Call = field(init=False)
    _select: Select = field(init=False)

    def run(self, tensors: Sequence[Tensor], execute: Execute, *, final: bool) -> Results:
        """The whole model, with every graph as the last pass left it, or as the first got it."""
        self._select = lambda graph, inputs: execute(
            graph.history.final if final else graph.history.untouched, inputs
        )
        return self._compiled(tensors)

    def call_model(self, tensors: Sequence[Tensor], function: Any = None) -> Results:
        """The uncompiled model, or `function` in its place."""
        with torch.set_grad_enabled(self.backward):
            results = self.invocation.call(tensors[: len(self.invocation.tensors)], function)
            if self.backward:
                results.update(gradients(results, tensors, self.example.names))
        return results

    def inputs_guarded(self, copies: Sequence[Tensor]) -> Footprint:
        """A footprint of the model's tensors, which shows whether a pass has edited them."""
        guard, names = Footprint(), self.example.names
        guard.surround(self.invocation.reach)
        guard.include(dict(zip(names, self.example.values, strict=True)))
        guard.include(dict(zip(names, copies, strict=False)))
        guard.include({e.name: e.tensor(s) for s, e in list(self.footprint.storages.items())})
        return guard


@contextmanager
def capture(
    invocation: Invocation,
    example: Example,
    passes: Sequence[NamedPass],
    runtime: Runtime,
    *,
    stage: str,
    dynamic: bool = False,
    backward: bool = False,
    one_graph: bool = False,
    frontend: Callable[..., Any] = inductor.private_compile,
) -> Iterator[Capture]:
    """Trace the model, run the passes on each graph, and run the untouched graphs once."""
    if stage not in STAGES:
        raise UsageError(f"stage should be one of {', '.join(STAGES)}, not {stage!r}")
    if backward:
        example = _with_gradients(example)
    result = Capture(invocation, example, backward)
    result.footprint.surround(invocation.surroundings)
    result.footprint.include(runtime.declarations.state)
    announce(f"tracing to {stage}")
    with ExitStack() as stack:
        stack.enter_context(vllm.pass_context())
        if not example.has_data:
            stack.enter_context(inductor.meta_tensors_taken_for_real())
        if stage in _BACKENDS and example.has_data and frontend is inductor.private_compile:
            runtime.explore(result.call_model, example.values, result.footprint)
        with tracing_errors(stage), result.footprint.kept():
            if stage in _PREPARATION:
                result._compiled = _trace(result, passes, stage, dynamic, runtime)
                tensors = runtime.copy(result.example.values)
            else:
                tensors = runtime.copy(example.values)
                compiler = _Compiler(result, passes, stage, tensors)
                options = {"dynamic": dynamic, "fullgraph": one_graph}
                backend = _BACKENDS[stage](compiler)
                compiling = frontend(invocation.model, backend=backend, **options)
                compiled = stack.enter_context(compiling)
                result._compiled = lambda tensors: result.call_model(tensors, compiled)
            result.footprint.own(tensors)
            result._select = _Recorder(result, tensors, runtime)
            labels = result._compiled(tensors)
            if stage in _BACKENDS:
                compiler.close()
        # With no weights a pre-grad graph is not run, so its outputs have no history.
        blind = stage == "pre_grad" and not example.has_data
        if backward and not blind and not any(label.role is Role.GRADIENT for label in labels):
            raise UsageError("backward=True, but no output has a gradient for any input")
        _number(result.graphs)
        yield result


def _with_gradients(example: Example) -> Example:
    """If no tensor requires a gradient, differentiate with respect to every float."""
    if any(tensor.requires_grad for tensor in example.values):
        return example
    floats = [t.detach().requires_grad_() if t.is_floating_point() else t for t in example.values]
    return replace(example, values=floats)


def _trace(
    result: Capture, passes: Sequence[NamedPass], stage: str, dynamic: bool, runtime: Runtime
) -> Call:
    # Over the user's own memory, so that the trace knows which globals share it with an input.
    tensors = copy_values(result.example.values, lambda group: whole_storage(group[0]))
    with torch.set_grad_enabled(result.backward):
        options = {"dynamic": dynamic, "backward": result.backward}
        trace = trace_aten(result.invocation, tensors, result.footprint, **options)
    if trace.state:
        result.footprint.note_traced_state()
    result.example = result.example.with_state(trace.state, runtime.declarations)
    guard = result.inputs_guarded(())
    preparation = resolve_passes(_PREPARATION[stage])
    for name, module in (("forward", trace.forward), ("backward", trace.backward)):
        if module is None:
            continue
        with inductor.hook_surroundings(trace.fake_mode), torch.no_grad():
            module = snapshot(module)  # a pass may write to constants, and these are the user's
            for member in preparation:
                module = _prepare(module, member)
            flags = {"is_inference": not result.backward, "sort": False}
            history = run_passes(module, name, passes, guard, **flags)
        result.graphs.append(CapturedGraph(history, donated=vllm.donated_positions()))
    return lambda tensors: _run_trace(trace, result, tensors)


def _prepare(module: GraphModule, member: NamedPass) -> GraphModule:
    for path, subgraph in list(subgraphs(module)):
        setattr(module, path, _prepare(subgraph, member))
    return member.run(module, True)


def _run_trace(trace: AtenTrace, result: Capture, tensors: Sequence[Tensor]) -> Results:
    with torch.no_grad():
        outputs = list(result._select(result.graphs[0], tensors))
        results = dict(zip(trace.labels, outputs, strict=False))
        if trace.backward is not None:
            tangents = tangents_for([results[label] for label in trace.differentiated])
            found = result._select(result.graphs[1], [*outputs[len(results) :], *tangents])
            results.update(zip(trace.gradient_labels, found, strict=False))
    return results


class _Compiler:
    """Stands where Inductor's code generation would."""

    def __init__(
        self, result: Capture, passes: Sequence[NamedPass], stage: str, tensors: Sequence[Tensor]
    ) -> None:
        self._tensors = tensors
        self._result, self._passes, self._open = result, passes, True
        self._after_autograd = stage == "post_grad"

    def close(self) -> None:
        self._open = False

    def __call__(self, advance: Callable[[inductor.Hook], None], role: str) -> Callable[..., Any]:
        if not self._open:
            raise Undecidable("Dynamo compiles the model anew for a second call on equal inputs")
        at_hook: dict[int, GraphModule] = {}
        histories = []

        def hook(module: GraphModule, outermost: bool) -> None:
            # Inductor goes on rewriting a subgraph after its hook, so put back what the hook got.
            for path, subgraph in list(subgraphs(module)):
                setattr(module, path, at_hook.get(id(subgraph), subgraph))
            if outermost and role == "forward" and self._after_autograd:
                module.graph.output_node().meta[CALLERS_OUTPUTS] = callers_outputs(joint=False)
            if outermost:
                flags = {"is_inference": not self._result.backward, "sort": True}
                guard = self._result.inputs_guarded(self._tensors)
                histories.append(run_passes(module, role, self._passes, guard, **flags))
            else:
                at_hook[id(module)] = snapshot(module)

        advance(hook)
        graph = CapturedGraph(histories[0], donated=vllm.donated_positions())
        self._result.graphs.append(graph)
        return lambda *inputs: self._result._select(graph, inputs)


class _Recorder:
    """Runs each untouched graph, and keeps the inputs of its first call."""

    def __init__(self, result: Capture, tensors: Sequence[Tensor], runtime: Runtime) -> None:
        self._result, self._runtime = result, runtime
        self._positions = {_place(t): i for i, t in enumerate(tensors) if is_strided(t)}
        self._known = {storage_id(tensor) for tensor in tensors if is_strided(tensor)}

    def __call__(self, graph: CapturedGraph, inputs: Sequence[Any]) -> Any:
        module = graph.history.untouched
        if graph.example is None:
            graph.example = self._example(graph, inputs)
            edits = graph.history.edits
            for version in {module, *(m for edit in edits for m in (edit.before, edit.after) if m)}:
                name_inputs(version, graph.example.names)
        if graph.example.has_data and self._result.example.has_data:
            try:
                return self._runtime.execute(module, inputs, self._result.footprint)
            except Exception:  # judging runs this graph again, and reports the cause
                device = next((v.device for v in inputs if isinstance(v, Tensor)), "cpu")
                return _stand_in_outputs(module, device)
        return _stand_in_outputs(module, "meta")

    def _example(self, graph: CapturedGraph, inputs: Sequence[Any]) -> Example:
        """The inputs of one graph, with what is known about those that are the user's tensors."""
        whole, footprint = self._result.example, self._result.footprint
        positions = dict(self._positions)
        strangers = [v for v in inputs if is_strided(v) and storage_id(v) not in self._known]
        # Dynamo makes an input of each global that the model reads.
        state = [(name, tensor) for tensor in strangers if (name := footprint.name(tensor))]
        positions |= {_place(t): i for i, (_, t) in enumerate(state, start=len(whole.values))}
        whole = whole.with_state(state, self._runtime.declarations)
        origins = {
            position: positions[_place(value)]
            for position, value in enumerate(inputs)
            if is_strided(value) and _place(value) in positions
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


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _stand_in_outputs(module: GraphModule, device: Any) -> Any:
    """Zeros with the traced layouts, for a graph that cannot run."""

    def zeros(twin: Tensor) -> Tensor:
        made = torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype, device=device)
        whole_storage(made).zero_()
        return made

    returned = module.graph.output_node().args[0]
    twins = torch.fx.node.map_arg(returned, lambda node: meta_twin(traced_value(node), {}))
    return pytree.tree_map_only(Tensor, zeros, list(twins))  # type: ignore[arg-type]


def _number(graphs: Sequence[CapturedGraph]) -> None:
    """Tell apart the graphs that breaks made: "forward 1", "forward 2"."""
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

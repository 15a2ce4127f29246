"""The stages that trace the whole model with `make_fx`."""

import linecache
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from vkpass.capture.calling import NamedPass, resolve_passes
from vkpass.capture.capturing import Capture
from vkpass.capture.declared_sizes import DeclaredSizes
from vkpass.capture.editing import refuse_if_huge
from vkpass.capture.invocation import Invocation, differentiable, label_gradients, tangents_for
from vkpass.capture.stage import Stage
from vkpass.compat import inductor
from vkpass.compat.random_state import drop_idle_random_state, random_state_traced
from vkpass.compat.tracing import fake_inputs, lazy_module, node_of, trace_fakes
from vkpass.ops.origin import is_users_file
from vkpass.results import Label, Results
from vkpass.values.footprint import LIFTS, Footprint
from vkpass.values.snapshot import (
    CALLERS_OUTPUTS,
    attribute,
    attribute_paths,
    name_inputs,
    snapshot,
    subgraphs,
)
from vkpass.values.tensors import copy_values, is_real, whole_storage


@dataclass(frozen=True)
class Aten(Stage):
    """Aten ops, with mutation intact."""

    name = "aten"
    lowering: ClassVar[Sequence[str]] = ()
    """The shipped passes that run on the trace before the user's."""
    fake_mode: Any = None
    """The fake mode to trace in, if the graph has to share its symbolic sizes with another."""
    fakes: Mapping[int, Any] = field(default_factory=dict, compare=False)
    """The fakes in that mode of the arguments whose dynamic sizes are declared, by their `id`."""

    def trace(self, capture: Capture, cleanup: ExitStack) -> None:
        invocation, fakes = capture.invocation, (self.fake_mode, self.fakes)
        if self.fake_mode is None:
            declared = DeclaredSizes.of(invocation.model, invocation.args, invocation.kwargs)
            fakes = declared.fakes() if declared else fakes
        try:
            trace = _trace(capture, *fakes)
        except RuntimeError:
            if not capture.calls_autograd:
                raise
            trace = _trace(capture, *fakes)  # now with gradients turned on
        if trace.state:
            capture.footprint.note_traced_state()
        capture.example = capture.example.with_state(trace.state, capture.runtime.declarations)
        lowering = resolve_passes(self.lowering)
        for name, module in (("forward", trace.forward), ("backward", trace.backward)):
            if module is None:
                continue
            with inductor.hook_surroundings(trace.fake_mode), torch.no_grad():
                module = snapshot(module)  # a pass may write to constants, which are the user's
                for member in lowering:
                    module = _lower(module, member)
                capture.add_graph(module, name, sort=False)
        tensors = capture.runtime.copy(capture.example.values)
        capture.first_run(partial(trace.run, capture), tensors)


class Functional(Aten):
    """Aten ops, with mutation removed."""

    name = "functional"
    lowering = ("wrap-triton", "functionalize")


def _lower(module: GraphModule, member: NamedPass) -> GraphModule:
    for path, subgraph in list(subgraphs(module)):
        setattr(module, path, _lower(subgraph, member))
    return member.run(module, True)


@dataclass
class _Trace:
    fake_mode: Any
    forward: GraphModule
    """Returns the results, then what the backward graph needs."""
    labels: list[Label]
    state: list[tuple[str, Tensor]]
    """The user's tensors that the model reached from outside its arguments, with their names.

    The forward graph takes them after its other inputs.
    """
    backward: GraphModule | None = None
    """Takes what the forward graph saved, then a tangent for each of `differentiated`."""
    differentiated: Sequence[Label] = ()
    gradient_labels: Sequence[Label] = ()

    @torch.no_grad()
    def run(self, capture: Capture, tensors: Sequence[Tensor]) -> Results:
        outputs = list(capture.run_graph(capture.graphs[0], tensors))
        results = dict(zip(self.labels, outputs, strict=False))
        if self.backward is not None:
            tangents = tangents_for([results[label] for label in self.differentiated])
            found = capture.run_graph(capture.graphs[1], [*outputs[len(results) :], *tangents])
            results.update(zip(self.gradient_labels, found, strict=False))
        return results


class _Annotator:
    """Gives each node its source line and module, as Dynamo would, and collects real tensors."""

    def __init__(self, model: Any, footprint: Footprint) -> None:
        self._footprint = footprint
        self._constants: dict[Node, Tensor] = {}
        roots = [model] if isinstance(model, torch.nn.Module) else []
        self._paths = {id(m): path for root in roots for path, m in root.named_modules() if path}
        self._count = 0

    def state(self) -> dict[Node, Tensor]:
        """The constants that existed before the trace, unlike those that `torch.tensor` made."""
        constants = self._constants.items()
        state = {node: t for node, t in constants if not any(u.target in LIFTS for u in node.users)}
        self._footprint.touch(state)  # no op has shown a tensor that is only returned
        return state

    def __call__(self, node: Node, value: Any) -> None:
        self._count += 1
        refuse_if_huge(self._count)
        if is_real(value):
            self._constants[node] = value
        if node.op != "call_function":
            return
        constants = [self._constants[n] for n in node.all_input_nodes if n in self._constants]
        self._footprint.touch(() if node.target in LIFTS else constants)
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not Invocation.call.__code__:
            code = frame.f_code
            if not node.stack_trace and is_users_file(code.co_filename):
                line = linecache.getline(code.co_filename, frame.f_lineno).strip()
                place = f'File "{code.co_filename}", line {frame.f_lineno}, in {code.co_name}'
                node.stack_trace = f"{place}\n    {line}\n"
            if code.co_name == "forward" and "nn_module_stack" not in node.meta:
                owner = frame.f_locals.get("self")
                if path := self._paths.get(id(owner)):
                    node.meta["nn_module_stack"] = {path: (path, type(owner))}
            if node.stack_trace and (not self._paths or "nn_module_stack" in node.meta):
                return
            frame = frame.f_back
        if frame is None:  # The node was made outside the model, so its line is not the user's.
            node.meta.pop("stack_trace", None)


def _trace(capture: Capture, fake_mode: Any, declared: Mapping[int, Any]) -> _Trace:
    invocation, footprint, backward = capture.invocation, capture.footprint, capture.backward
    labels: list[Label] = []
    differentiated: list[Label] = []
    gradient_labels: list[Label] = []
    tangent_nodes: list[Node] = []
    annotator = _Annotator(invocation.model, footprint)

    @random_state_traced()
    def forward_and_backward(*inputs: Tensor) -> tuple[Any, ...]:
        results = invocation.call(inputs)
        labels.extend(results)
        if not backward:
            return tuple(results.values())
        outputs = {label: out for label, out in results.items() if differentiable([out])}
        state = _named(annotator.state().values(), footprint, invocation.names)
        named = [*zip(invocation.names, inputs, strict=True), *state]
        wanted = {name: value for name, value in named if value.requires_grad}
        if not outputs or not wanted:
            return tuple(results.values())
        # These become the tangent inputs, and the first marks where the backward graph begins.
        layout = torch.contiguous_format
        tangents = [torch.empty_like(out, memory_format=layout) for out in outputs.values()]
        tangent_nodes.extend(map(node_of, tangents))
        found = torch.autograd.grad(
            list(outputs.values()), list(wanted.values()), tangents, allow_unused=True
        )
        grads = label_gradients(zip(wanted, found, strict=True))
        differentiated.extend(outputs)
        gradient_labels.extend(grads)
        return (*results.values(), *grads.values())

    # Views of the user's own memory, so that the trace can tell which globals alias an input.
    tensors = copy_values(capture.example.values, lambda group: whole_storage(group[0]))
    dynamic = capture.dynamic and not declared
    varies = [dynamic and i not in invocation.weights for i in range(len(tensors))]
    with capture.grad_mode():
        fake_mode, fakes = fake_inputs(tensors, varies, fake_mode)
        for i, own in enumerate(invocation.tensors):
            if id(own) in declared:
                fakes[i] = declared[id(own)].requires_grad_(tensors[i].requires_grad)
        with fake_mode, torch.autograd.set_multithreading_enabled(False):
            joint = trace_fakes(forward_and_backward, fakes, annotator)
    drop_idle_random_state(joint.graph)
    state = _lift(joint.graph, annotator.state(), invocation, footprint, fake_mode)
    _flatten(joint, [*invocation.names, *(name for name, _ in state)])
    attributes = {path: attribute(joint, path) for path in attribute_paths(joint.graph)}
    if not tangent_nodes:
        return _Trace(fake_mode, lazy_module(attributes, joint.graph), labels, state)
    forward, rest = _split(joint.graph, attributes, len(labels), tangent_nodes)
    return _Trace(fake_mode, forward, labels, state, rest, differentiated, gradient_labels)


def _named(
    tensors: Iterable[Tensor], footprint: Footprint, taken: Sequence[str]
) -> list[tuple[str, Tensor]]:
    """Each distinct tensor, with a name that no other input has."""
    named: dict[str, Tensor] = {}
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        name = str(footprint.name(tensor))
        named[f"{name} ({len(named)})" if name in named or name in taken else name] = tensor
    return list(named.items())


def _lift(
    graph: Graph,
    constants: Mapping[Node, Tensor],
    invocation: Invocation,
    footprint: Footprint,
    fake_mode: Any,
) -> list[tuple[str, Tensor]]:
    """Make placeholders of these constants, since the user can change them between two calls."""
    present = set(graph.nodes)
    constants = {node: tensor for node, tensor in constants.items() if node in present}
    state = _named(constants.values(), footprint, invocation.names)
    inputs = {}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for _, tensor in state:
            inputs[id(tensor)] = graph.placeholder("state")
            inputs[id(tensor)].meta["val"] = fake_mode.from_tensor(tensor, static_shapes=True)
    for node, tensor in constants.items():
        node.replace_all_uses_with(inputs[id(tensor)])
        graph.erase_node(node)
    return state


def _flatten(module: GraphModule, names: Sequence[str]) -> None:
    """Name the placeholders, and return a plain tuple."""
    graph = module.graph
    graph.set_codegen(torch.fx.graph.CodeGen())
    name_inputs(module, names)
    output = graph.output_node()
    output.args = (tuple(output.args[0]),)  # type: ignore[arg-type]


def _split(
    joint: Graph, attributes: Mapping[str, Any], results: int, tangents: list[Node]
) -> tuple[GraphModule, GraphModule]:
    """Cut a joint graph at the first tangent. No op is reordered, so mutation is unaffected."""
    *nodes, output = joint.nodes
    cut = nodes.index(tangents[0])
    early, late = nodes[:cut], [node for node in nodes[cut:] if node not in tangents]
    returned: Any = output.args[0]
    # The tracer makes the node for a size only when it is first used, which may be on return.
    sizes = {node for node in returned[:results] if isinstance(node, Node)}
    for node in reversed(late):
        if node in sizes:
            sizes.update(node.all_input_nodes)
    early += [node for node in late if node in sizes]
    late = [node for node in late if node not in sizes]
    needed = {operand for node in late for operand in node.all_input_nodes}
    needed.update(node for node in returned[results:] if isinstance(node, Node))
    saved = [node for node in early if node in needed and node.op != "get_attr"]
    shared = [node for node in early if node in needed and node.op == "get_attr"]

    def build(inputs: list[Node], body: list[Node], outputs: Sequence[Any]) -> GraphModule:
        graph, copies = Graph(), {}
        for node in inputs:
            copies[node] = graph.placeholder("tangent" if node in tangents else node.name)
            copies[node].target = copies[node].name
            copies[node].meta["val"] = node.meta["val"]
        for node in body:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(map_arg(tuple(outputs), copies.__getitem__))
        return lazy_module({path: attributes[path] for path in attribute_paths(graph)}, graph)

    forward = build([], early, [*returned[:results], *saved])
    forward.graph.output_node().meta[CALLERS_OUTPUTS] = range(results)
    return forward, build([*saved, *tangents], [*shared, *late], returned[results:])

"""Giving passes a copy of the user's `GraphModule` or `ExportedProgram`, as its owner would."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.func import functional_call
from torch.fx import Graph, GraphModule

from vkpass.capture.calling import NamedPass, Takes
from vkpass.capture.declared_sizes import DeclaredSizes
from vkpass.capture.edit import Edit
from vkpass.capture.flattening import Boundary, as_plain
from vkpass.capture.form import Form
from vkpass.compat import export, inductor
from vkpass.compat.core import FakeTensor, no_dispatch_modes, pytree
from vkpass.compat.fakes import detect_fake_mode
from vkpass.compat.module_code import copy_with_code
from vkpass.compat.shapes import assumed
from vkpass.compat.tracing import meta_writes_counted
from vkpass.ops.layers import weights_of
from vkpass.ops.observing import traced_value
from vkpass.results import Finding, Kind, brief, not_checked
from vkpass.values.snapshot import OWN_CODE, InvalidGraph, copy_graph, placeholders
from vkpass.values.tensors import copy_values

_DELEGATED = (
    "the pass gave ops to a delegate, whose compiled code vkpass cannot run, so only the partition "
    "was tested; verify the backend's passes on the edge program"
)


@dataclass
class GivenForm(Form):
    """With an exported program, the module that goes from pass to pass is its `graph_module`."""

    visits_subgraphs = False

    boundary: Boundary
    fakes: Sequence[Any]
    """A fake of each input of the flat graph."""
    users_program: ExportedProgram | None
    shape_env: Any
    """That of the dynamic sizes in the user's graph, if it has any."""
    declared: DeclaredSizes | None = None
    program: ExportedProgram | None = None
    """The program as the last pass left it."""
    _conditions: list[Any] = field(default_factory=list)
    _weights: set[str] = field(default_factory=set)
    _fields: list[Any] | None = None

    def start(self, model: GraphModule) -> GraphModule:
        """The module for the first pass."""
        self._conditions = assumed(self.shape_env) if self.shape_env else []
        program = self.users_program
        module, self.program = self._copy(program.graph_module if program else model, program)
        self._weights, self._fields = self._weight_names(), export.result_fields(model)
        self.boundary.live.start(self._runnable(module))
        return module

    def judged(self, module: GraphModule) -> GraphModule:
        runnable = self._runnable(module)
        flat = self.boundary.flat(runnable)
        for node, fake in zip(placeholders(flat), self.fakes, strict=True):
            node.meta["val"] = fake
        if export.users_code(runnable):
            flat.forward = flat.meta[OWN_CODE] = self._whole(runnable)
        return flat

    def code(self, module: GraphModule) -> list[Any]:
        return export.users_code(module)

    def call(self, member: NamedPass, module: GraphModule, is_inference: bool) -> GraphModule:
        if self.program:
            self.program = export.with_module(self.program, module)
        with ExitStack() as stack:
            if self.program and (own := self.users_program):
                # Many passes are built around the program, and edit its weights from there.
                stack.callback(setattr, own, "__dict__", vars(own))
                own.__dict__ = vars(self.program)
            if member.takes_when_given(self.program is not None) is Takes.GRAPH:
                mode = detect_fake_mode(list(map(traced_value, placeholders(module))))
                stack.enter_context(inductor.hook_surroundings(mode))
            if any(tensor.is_meta for tensor in self.boundary.live.tensors):
                stack.enter_context(meta_writes_counted())
            made = member.run_given(module, self.program, is_inference)
            if self.program and made is self.users_program:
                made = self.program
        if isinstance(made, ExportedProgram):
            self.program = made
            return made.graph_module
        if not isinstance(made, GraphModule):
            self.program = None
            return self._calling(made)
        if export.packing(made):  # as from `program.module()`
            self.program = None
        return made

    def complete(self, edit: Edit, module: GraphModule) -> None:
        if self.declared and not edit.crash:
            runnable = self._runnable(module, check_guards=True)
            edit.lost_size = self.declared.lost_in(runnable)
            old, new = self._fields, export.result_fields(runnable)
            if old and new is not None and old != new:
                message = f"the named tuples that it returns have the fields {new}, not {old}"
                edit.doubts.append(Finding(Kind.STRUCTURE, message))
            self._fields = new
        if edit.after and export.delegate_calls(edit.after) > export.delegate_calls(edit.before):
            edit.doubts.append(not_checked(_DELEGATED))
        now = assumed(self.shape_env) if self.shape_env else []
        edit.new_guards += [condition for condition in now if condition not in self._conditions]
        # A weight that nothing reads is dead code, but to drop it changes the program's signature.
        edit.removes_dead_code |= self._weights != self._weight_names()
        self._conditions, self._weights = now, self._weight_names()

    def checkpoint(self, module: GraphModule) -> Callable[[GraphModule], GraphModule]:
        saved, program = self._copy(module, self.program)

        def restore(_: GraphModule) -> GraphModule:
            self.program = program
            return saved

        return restore

    def _weight_names(self) -> set[str]:
        return {*self.program.state_dict, *self.program.constants} if self.program else set()

    def _runnable(self, module: GraphModule, check_guards: bool = False) -> GraphModule:
        if self.program is None:
            return module
        try:
            return export.with_module(self.program, module).module(check_guards=check_guards)
        except Exception as error:
            raise InvalidGraph(f"the exported program has no module: {brief(error)}") from None

    def _copy(
        self, module: GraphModule, program: ExportedProgram | None
    ) -> tuple[GraphModule, ExportedProgram | None]:
        """Copies in which weights that were tied or shared memory still do."""
        held = [*weights_of(module).values()]
        held += [value for each in module.modules() for value in vars(each).values()]
        held += [*program.state_dict.values(), *program.constants.values()] if program else []
        real = [v for v in held if isinstance(v, Tensor) and not isinstance(v, FakeTensor)]
        with no_dispatch_modes():
            copies = dict(zip(map(id, real), copy_values(real), strict=True))
        for tensor in real:
            self.boundary.live.copied(tensor, copies[id(tensor)])

        def member(value: Any) -> Any:
            return copies.get(id(value), value)

        module = copy_with_code(module, _copy_graph, member)
        return module, program and export.copy_program(program, module, member)

    def _whole(self, module: GraphModule) -> Callable[..., Any]:
        """A function like the flat graph that calls the module, with its hooks and methods."""
        frozen, _ = self._copy(module, None)
        spec, held = self.boundary.spec, dict(self.boundary.held_by(frozen))
        packs = export.packing(module)

        def call(*inputs: Any) -> Any:
            args, kwargs = pytree.tree_unflatten(inputs[: spec.num_leaves], spec)
            weights = {path: inputs[spec.num_leaves + i] for path, i in held.items()}
            with no_dispatch_modes():
                fresh = copy_with_code(frozen, _copy_graph, _copy_tensor)
            result = functional_call(fresh, weights, args, kwargs, tie_weights=False)
            return as_plain(result) if packs else result

        return call

    def _calling(self, layer: torch.nn.Module) -> GraphModule:
        """A graph that only calls a module which has no graph."""
        graph, spec = Graph(), self.boundary.spec
        args, kwargs = pytree.tree_unflatten([None] * spec.num_leaves, spec)
        positional = tuple(graph.placeholder(f"argument_{i}") for i in range(len(args)))
        keywords: dict[str, Any] = {name: graph.placeholder(name) for name in kwargs}
        graph.output(graph.call_module("module", positional, keywords))
        return GraphModule({"module": layer}, graph)


def _copy_tensor(value: Any) -> Any:
    real = isinstance(value, Tensor) and not isinstance(value, FakeTensor)
    return copy_values([value])[0] if real else value


def _copy_graph(source: Graph) -> Graph:
    """Passes add to the dicts and lists in a node's `meta`, so those are copied too."""
    graph = copy_graph(source, sort=False)
    for original, node in zip(source.nodes, graph.nodes, strict=True):
        node.meta = {
            k: copy.copy(v) if type(v) in (dict, list) else v for k, v in node.meta.items()
        }
        node.name = original.name  # A program's signature refers to nodes by name.
    return graph

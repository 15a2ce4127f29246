"""Give a pass the calls of a program exactly as they are written.

Tracing respells a program: default arguments go and keywords move. Many patterns would then no
longer match the program that was built for them.
"""

import operator
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.nn import Parameter

from vkpass.auditing.catalogue import Pattern
from vkpass.capture.capturing import Capture
from vkpass.capture.invocation import label_outputs
from vkpass.capture.stage import Stage
from vkpass.compat import inductor, pattern_trees
from vkpass.compat.tracing import fake_inputs
from vkpass.options import Options
from vkpass.programs.job import Job
from vkpass.programs.printing import module_of
from vkpass.programs.program import Program
from vkpass.results import Results
from vkpass.values.snapshot import placeholders


def graph_of(program: Program, *, frozen: bool = False) -> GraphModule:
    """The program's graph in Inductor's form: it returns a tuple, and has no unread items.

    In a `frozen` graph each parameter is a constant, and its placeholder is unused.
    """
    module = module_of(program)
    graph = module.graph
    for item in graph.find_nodes(op="call_function", target=operator.getitem):
        if not item.users:
            graph.erase_node(item)
    output, inputs = graph.output_node(), placeholders(module)
    if isinstance(output.args[0], Node):
        output.args = (output.args,)
    for node, tensor in zip(inputs, program.tensors, strict=True):
        if frozen and isinstance(tensor, Parameter):
            module.register_buffer(f"frozen_{node.name}", tensor.detach().clone())
            with graph.inserting_after(inputs[-1]):
                node.replace_all_uses_with(graph.get_attr(f"frozen_{node.name}"))
    return module


def prepared(
    pattern: Pattern, program: Program, tensors: Sequence[Tensor]
) -> tuple[GraphModule, Any]:
    """The graph as the pattern would find it, and the fake mode of its metadata."""
    module = graph_of(program, frozen=pattern.frozen)
    fake_mode, fakes = fake_inputs(tensors, [program.dynamic] * len(tensors))

    class Annotator(Interpreter):
        def run_node(self, node: Node) -> Any:
            value = super().run_node(node)
            value = (
                fake_mode.from_tensor(value, static_shapes=True) if node.op == "get_attr" else value
            )
            pattern_trees.annotate(node, value, pre_grad=pattern.pre_grad)
            return value

    with fake_mode, torch.no_grad():
        Annotator(module).run(*fakes)
    if pattern.place.normaliser:
        with inductor.hook_surroundings(fake_mode):
            pattern.place.normaliser.apply(module.graph)
    return module, fake_mode


@dataclass(frozen=True)
class AsWritten(Stage):
    name = "aten"

    pattern: Pattern
    program: Program

    def trace(self, capture: Capture, cleanup: ExitStack) -> None:
        tensors = capture.runtime.copy(capture.example.values)
        module, fake_mode = prepared(self.pattern, self.program, tensors)
        with inductor.hook_surroundings(fake_mode), torch.no_grad():
            graph = capture.add_graph(module, "forward", sort=True)

        @torch.no_grad()
        def run(inputs: Sequence[Tensor]) -> Results:
            outputs = capture.run_graph(graph, inputs)
            return label_outputs(outputs[0] if len(outputs) == 1 else tuple(outputs))

        capture.first_run(run, tensors)


@dataclass(frozen=True)
class AsWrittenJob(Job):
    pattern: Pattern

    def options_for(self, program: Program) -> Options:
        return replace(super().options_for(program), stage=AsWritten(self.pattern, program))

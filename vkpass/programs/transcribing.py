"""Turn a traced graph into a program."""

import operator
import sys
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from vkpass.compat import triton_nodes
from vkpass.compat.core import OpOverloadPacket
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.ops.declarations import Declarations
from vkpass.ops.effects import is_operator
from vkpass.ops.observing import traced_value
from vkpass.ops.ordering import NotSent
from vkpass.ops.wrappers import is_functionalized
from vkpass.programs.printing import Unprintable, literal
from vkpass.programs.program import Call, Input, Program, Ref, map_refs, new_name, spell_operator
from vkpass.results import UsageError, brief
from vkpass.values.example import Example
from vkpass.values.snapshot import attribute, placeholders
from vkpass.values.tensors import copy_values, is_strided

_LARGEST_LITERAL = 16
_HOMES = ("operator", "math", "torch", "torch.nn.functional", "torch.linalg", "torch.special")
_DEFAULT_KEYWORDS = {"pin_memory": False, "layout": torch.strided}


def transcribe(
    module: GraphModule,
    example: Example,
    declarations: Declarations,
    *,
    every_keyword: bool = False,
) -> Program:
    """If a node cannot be written as source, such as `cond`, its results become inputs.

    The keywords that only a trace adds, such as `pin_memory=False`, stay with `every_keyword`.
    """
    writer = _Writer(module, example, {} if every_keyword else _DEFAULT_KEYWORDS)
    outcome = GraphSubject(module, declarations).run(example.values, Conditions(), writer)
    if isinstance(outcome.error, NotSent):
        raise outcome.error
    if outcome.error is not None:
        raise UsageError(f"the model cannot run here: {brief(outcome.error)}")
    program = Program(writer.inputs, tuple(writer.calls), tuple(writer.outputs))
    used = program.used
    inputs = {name: given for name, given in writer.inputs.items() if name in used}
    return Program(inputs, program.calls, program.outputs)


class _Writer:
    """Observes one run of the graph, and records a call for each node."""

    def __init__(self, module: GraphModule, example: Example, omitted: dict[str, Any]) -> None:
        self.inputs: dict[str, Input] = {}
        self.calls: list[Call] = []
        self.outputs: list[str] = []
        self._module, self._example, self._omitted = module, example, omitted
        self._positions = {node: i for i, node in enumerate(placeholders(module))}
        self._spelt: dict[Any, Any] = {}
        self._taken: set[str] = set()

    def __call__(self, node: Node, evaluate: Any, _: Any) -> Any:
        value = evaluate()
        if node.graph is not self._module.graph:
            return value
        if node.op == "output":
            map_refs(self._arguments(node.args), lambda ref: self.outputs.append(ref.name))
        elif node.op == "placeholder":
            self._spelt[node] = self._placeholder(self._positions[node], value)
        elif node.target is operator.getitem and isinstance(
            whole := self._spelt.get(node.args[0]), list
        ):
            self._spelt[node] = whole[node.args[1]]  # type: ignore[index]
        else:
            try:
                self._spelt[node] = self._call(node, value)
            except Unprintable:
                self._spelt[node] = self._as_inputs(node.name, value)
        return value

    def _placeholder(self, position: int, value: Any) -> Any:
        example = self._example
        if not isinstance(value, Tensor):
            return value
        tensor = example.values[position]
        if position in example.weights and not isinstance(tensor, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, requires_grad=False)  # its sizes stay static
        name = new_name(example.names[position].removeprefix("self."), self._taken)
        self.inputs[name] = Input(
            tensor, example.domains.get(position), position in example.donated
        )
        return Ref(name)

    def _as_inputs(self, wanted: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._as_inputs(wanted, item) for item in value]
        if not is_strided(value):
            return value
        name = new_name(wanted, self._taken)
        self.inputs[name] = Input(copy_values([value.detach()])[0])
        return Ref(name)

    def _arguments(self, arguments: Any) -> Any:
        return map_refs(map_arg(arguments, self._operand), lambda ref: ref)  # as plain containers

    def _operand(self, node: Node) -> Any:
        """Dynamo passes a dynamic size as an input. Read it from a tensor, as a user would."""
        if node.op == "placeholder" and type(self._spelt[node]) is int:
            size = str(traced_value(node))
            for other in self._positions:
                sizes = list(map(str, getattr(traced_value(other), "shape", ())))
                if size in sizes and other in self._spelt:
                    name = new_name("size", self._taken)
                    self.calls.append(
                        Call(".size", (self._spelt[other], sizes.index(size)), {}, (name,))
                    )
                    self._spelt[node] = Ref(name)
                    break
        return self._spelt[node]

    def _call(self, node: Node, value: Any) -> Any:
        op, args, kwargs = self._parts(node)
        kwargs = {
            k: v for k, v in kwargs.items() if k not in self._omitted or v != self._omitted[k]
        }
        literal((args, kwargs))
        if ":" in op:
            self._taken.add(op.partition(":")[2])
        unpacks = isinstance(value, list | tuple)
        count = len(value) if unpacks else int(value is not None)
        names = tuple(new_name("part" if unpacks else node.name, self._taken) for _ in range(count))
        self.calls.append(Call(op, args, kwargs, names, unpacks))
        refs = [Ref(name) for name in names]
        return refs if unpacks else next(iter(refs), None)

    def _parts(self, node: Node) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        if node.op == "get_attr":
            return _constant(attribute(self._module, node.target))
        args, kwargs = self._arguments((node.args, node.kwargs))
        if node.op == "call_method":
            return f".{node.target}", args, kwargs
        if node.target is torch.ops.aten.sym_size.int:
            return ".size", args, kwargs
        if triton_nodes.is_launch(node.target):
            launch = triton_nodes.read_launch(kwargs)
            function = triton_nodes.jit_function(launch.kernel).fn
            op = _by_module(launch.kernel, function.__module__, function.__name__)
            return op, (tuple(launch.grid[0]),), {**launch.arguments, **launch.constants}
        return _spelling(node.target), args, kwargs


def _constant(value: Any) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    if not is_strided(value) or not 0 < value.numel() <= _LARGEST_LITERAL:
        raise Unprintable("a large constant")
    return "torch.tensor", (value.tolist(),), {"dtype": value.dtype, "device": value.device}


def _spelling(target: Any) -> str:
    if is_operator(target):
        return spell_operator(target)
    if isinstance(target, OpOverloadPacket):
        return f"torch.ops.{target}"
    name = getattr(target, "__name__", "")
    if is_functionalized(target):
        return f"torch.ops.higher_order.{name}"
    for home in _HOMES:
        if getattr(sys.modules[home], name, None) is target:
            return f"{home}.{name}"
    return _by_module(target, getattr(target, "__module__", None) or "", name)


def _by_module(target: Any, module: str, name: str) -> str:
    if module.startswith("torch.") or getattr(sys.modules.get(module), name, None) is not target:
        raise Unprintable(name)
    return f"{module}:{name}"

"""A program as Python source, as the function that the source defines, and as an FX graph."""

import linecache
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from vkpass.compat.tracing import lazy_module
from vkpass.ops.effects import is_operator
from vkpass.ops.origin import frames_in
from vkpass.programs.program import Call, Program, Ref, callee, is_kernel, map_refs
from vkpass.values.example import describe

FILE = "<program>"
_FIRST_CALL_LINE = 2
_INFIX = {
    "operator.add": "+",
    "operator.sub": "-",
    "operator.mul": "*",
    "operator.truediv": "/",
    "operator.floordiv": "//",
    "operator.matmul": "@",
}
_NAMED_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class Unprintable(Exception):
    """A value cannot be written as Python source."""


def literal(value: Any) -> str:
    if isinstance(value, Ref):
        return value.name
    if isinstance(value, list | tuple):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, slice):
        return f"slice{literal((value.start, value.stop, value.step))}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"{'-' * (value < 0)}torch.{abs(value)}"
    if isinstance(value, complex):
        return f"complex{literal((value.real, value.imag))}"
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if is_operator(value):  # an argument of `auto_functionalized`
        return f"torch.ops.{value}"
    if value is None or value is ... or type(value) in (bool, int, float, str, *_NAMED_CONSTANTS):
        return repr(value)
    raise Unprintable(type(value).__name__)


def expression(call: Call) -> str:
    args = [literal(value) for value in call.args]
    function = call.op.rpartition(":")[2]
    if call.op in _INFIX:
        return f" {_INFIX[call.op]} ".join(args)
    if call.op == "operator.getitem":
        return f"{args[0]}[{args[1]}]"
    if call.op.startswith("."):
        function = args.pop(0) + call.op
    elif is_kernel(call.op):
        function += f"[{args.pop(0)}]"
    keywords = [f"{name}={literal(value)}" for name, value in call.kwargs.items()]
    return f"{function}({', '.join([*args, *keywords])})"


def source(program: Program) -> str:
    """Print the program as a function with one line for each call."""
    used, lines = program.used, [f"def program({', '.join(program.inputs)}):"]
    for call in program.calls:
        names = ", ".join(name if name in used else "_" for name in call.results)
        names += "," * (call.unpacks and len(call.results) == 1)
        lines.append(f"    {f'{names} = ' if used & set(call.results) else ''}{expression(call)}")
    lines.append(f"    return {', '.join(program.outputs) or '()'}")
    return "\n".join(lines) + "\n"


def annotated_source(program: Program) -> str:
    """Add a comment on each input. Programs that differ only in values print the same."""
    comments = []
    for name, given in program.inputs.items():
        offset = given.tensor.storage_offset()
        comments.append(f"# {name}: {describe(given.tensor)}{f' offset {offset}' * bool(offset)}\n")
    return "".join(comments) + "# sizes are dynamic\n" * program.dynamic + source(program)


def function_of(program: Program) -> Callable[..., Any]:
    text = source(program)
    linecache.cache[FILE] = (len(text), None, text.splitlines(keepends=True), FILE)
    scope = {"torch": torch, "aten": torch.ops.aten, "operator": operator, "math": math}
    scope |= {call.stem: callee(call.op) for call in program.calls if ":" in call.op}
    exec(compile(text, FILE, "exec"), scope)
    return scope["program"]  # type: ignore[return-value]


def module_of(program: Program) -> GraphModule:
    """Build the graph that Dynamo would trace from the function."""
    graph = Graph()
    nodes = {name: graph.placeholder(name) for name in program.inputs}
    for line, call in enumerate(program.calls, _FIRST_CALL_LINE):
        args, kwargs = map_refs((call.args, call.kwargs), lambda ref: nodes[ref.name])
        if call.op.startswith("."):
            node = graph.call_method(call.op[1:], args, kwargs)
        else:
            node = graph.call_function(callee(call.op), args, kwargs)
        node.stack_trace = f'File "{FILE}", line {line}, in program\n'
        for position, name in enumerate(call.results):
            item = call.unpacks
            nodes[name] = graph.call_function(operator.getitem, (node, position)) if item else node
    outputs = tuple(nodes[name] for name in program.outputs)
    graph.output(outputs[0] if len(outputs) == 1 else outputs)
    return lazy_module({}, graph)


def call_behind(node: Node) -> int | None:
    """Return the position of the call that a traced node came from."""
    lines = (frame.lineno for frame in frames_in(node.stack_trace or "") if frame.filename == FILE)
    return line - _FIRST_CALL_LINE if (line := next(lines, None)) else None

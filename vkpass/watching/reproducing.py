"""Shrink a miscompiled Dynamo graph to a script that needs only torch."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from vkpass.compat.whole_compile import contexts_closed
from vkpass.differ import op_label
from vkpass.judging.budgeting import size_in_bytes
from vkpass.ops.origin import source_line
from vkpass.programs.printing import Unprintable, literal
from vkpass.results import Finding
from vkpass.values.seeds import random_state_kept
from vkpass.values.snapshot import attribute_paths, placeholders
from vkpass.values.tensors import copy_values, is_strided
from vkpass.watching.calls import Call

_BACKENDS = {
    "aot_autograd": "aot_eager",
    "decomposition": "aot_eager_decomp_partition",
    "codegen": "inductor",
}
_MOST_COMPILES = 12
_SHORT_ENOUGH = {"codegen": 4}  # Each attempt at this stage costs a whole compile.
_MOST_LISTED, _MOST_BYTES, _MOST_LINES = 256, 64 << 20, 60
_NO_SCRIPT = "no short script that needs only torch shows this fault"

_SCRIPT = """\
import operator
from math import inf, nan

import torch
from torch import device


{function}


def run(function):
    torch.manual_seed(0)
    inputs = [
{inputs}
    ]
    with torch.set_grad_enabled({grad}){contexts}:
        results = list(function(*inputs))
{backward}    return results, inputs


compiled = torch.compile(program, backend="{backend}", dynamic={dynamic})
actual, expected = run(compiled), run(program)
torch.testing.assert_close(actual, expected, rtol={tolerance}, atol={tolerance}, equal_nan=True)
"""
_SAME_DRAWS = ", torch._inductor.config.patch(fallback_random=True)"
_BACKWARD = """\
    sum(r.sum() for r in results if getattr(r, "requires_grad", False)).backward()
    results += [getattr(value, "grad", None) for value in inputs]
"""


@dataclass
class _Part:
    """Some consecutive calls of the graph, as a script."""

    nodes: list[Node]
    script: str


def explain(
    finding: Finding, stage: str, module: GraphModule, call: Call, kernels: Sequence[str]
) -> list[str]:
    """Add the op and a script to `finding`. Returns notes for its step."""
    try:
        with random_state_kept():
            part = _Shrinker(stage, module, call).smallest()
    except Exception:  # the refutation stands without a script
        part = None
    notes = [] if part else [_NO_SCRIPT]
    if part and finding.counterexample:
        last = part.nodes[-1]
        finding.node, finding.source = last.name, source_line(last)
        finding.counterexample.program = part.script
        finding.reproduce = "run the script above, which needs only torch"
        notes.append(f"the fault shows with only these ops: {', '.join(map(op_label, part.nodes))}")
        words = {re.split(r"\W", op_label(node).strip("_"))[-1] for node in part.nodes}
        kernels = [k for k in kernels if words & set(k.split("_"))] or kernels
    if kernels:
        more = f" and {len(kernels) - 4} more" * (len(kernels) > 4)
        notes.append(f"generated kernels: {', '.join(kernels[:4])}{more}")
    return notes


class _Shrinker:
    """Bisects for the last call that the fault needs, and then for the first."""

    def __init__(self, stage: str, module: GraphModule, call: Call) -> None:
        self._stage, self._module, self._call = stage, module, call
        self._calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
        self._compiles = 0

    def smallest(self) -> _Part | None:
        too_large = size_in_bytes(self._call.example.values) > _MOST_BYTES
        if too_large or attribute_paths(self._module.graph):
            return None
        count = len(self._calls)
        best = self._failing(0, count)
        if best and count > _SHORT_ENOUGH.get(self._stage, 1):
            best, end = self._bisect(best, count, 0, lambda end: self._failing(0, end))
            best, _ = self._bisect(best, 0, end, lambda start: self._failing(start, end))
        return best if best and len(best.nodes) <= _MOST_LINES else None

    def _bisect(
        self, best: _Part, fails: int, passes: int, attempt: Callable[[int], _Part | None]
    ) -> tuple[_Part, int]:
        while abs(fails - passes) > 1 and self._compiles < _MOST_COMPILES:
            middle = (fails + passes) // 2
            if part := attempt(middle):
                best, fails = part, middle
            else:
                passes = middle
        return best, fails

    def _failing(self, start: int, end: int) -> _Part | None:
        nodes = self._calls[start:end]
        self._compiles += 1
        try:
            script = self._script(nodes, self._values_before(start))
            *setup, check = script.splitlines()
            scope: dict[str, Any] = {"__name__": "reproducer"}
            with contexts_closed():
                exec("\n".join(setup), scope)
        except Exception:  # this part is no valid program
            return None
        try:
            exec(check, scope)
        except AssertionError:
            return _Part(nodes, script)
        return None

    def _values_before(self, start: int) -> dict[Node, Any]:
        interpreter = torch.fx.Interpreter(self._module, garbage_collect_values=False)
        inputs = copy_values(self._call.example.values)
        interpreter.env = dict(zip(placeholders(self._module), inputs, strict=True))
        with self._call.modes():
            for node in self._calls[:start]:
                interpreter.env[node] = interpreter.run_node(node)
        return interpreter.env

    def _script(self, nodes: list[Node], values: dict[Node, Any]) -> str:
        call, inside, graph = self._call, set(nodes), Graph()
        needed = dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in inside)
        twins = {node: graph.placeholder(node.name) for node in needed}
        for node in nodes:
            twins[node] = graph.node_copy(node, twins.__getitem__)
            twins[node].type = None
        graph.output(tuple(twins[node] for node in nodes if node.users.keys() - inside))
        function = re.sub(r";  .* = None| *$", "", graph.python_code("self").src, flags=re.M)
        has_halves = call.autocast or any(
            is_strided(v) and v.dtype in (torch.float16, torch.bfloat16) for v in values.values()
        )
        return _SCRIPT.format(
            function=re.sub(r"def forward\(self,? ?", "def program(", function).strip(),
            inputs="\n".join(f"        {self._source(values[node])}," for node in needed),
            grad=call.grad_enabled,
            contexts="".join(f', torch.autocast("{d}", {t})' for d, t in call.autocast.items())
            + _SAME_DRAWS * call.is_random,
            backward=_BACKWARD * call.differentiate,
            backend=_BACKENDS[self._stage],
            dynamic=any(type(value) is int for value in call.example.values),
            tolerance=0.05 if has_halves else 0.001,
        )

    def _source(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return literal(value)
        options = f"dtype={value.dtype}" + f', device="{value.device}"' * (not value.is_cpu)
        if value.numel() <= _MOST_LISTED:
            text = f"torch.tensor({literal(_shortened(value.tolist()))}, {options})"
        elif value.is_floating_point():
            text = f"torch.randn({list(value.shape)}, {options})"
        elif not value.is_complex():
            bounds = f"{int(value.min())}, {int(value.max()) + 1}"
            text = f"torch.randint({bounds}, {list(value.shape)}, {options})"
        else:
            raise Unprintable("a large complex tensor")
        if not value.is_contiguous() and 0 not in value.stride():
            layout = f"{list(value.shape)}, {list(value.stride())}"
            text = f"torch.empty_strided({layout}, {options}).copy_({text})"
        return text + ".requires_grad_()" * (value.requires_grad and self._call.differentiate)


def _shortened(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_shortened, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value

"""Shrink a miscompiled Dynamo graph to a script that needs only torch."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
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
from vkpass.values.snapshot import placeholders
from vkpass.values.tensors import is_strided
from vkpass.watching.calls import Call, intermediate
from vkpass.watching.inputs import kept_for_later

_BACKENDS = {
    "aot_autograd": "aot_eager",
    "decomposition": "aot_eager_decomp_partition",
    "codegen": "inductor",
}
_MOST_ATTEMPTS = 24
_SHORT_ENOUGH = {"codegen": 4}  # Each attempt at this stage costs a whole compile.
_MOST_LISTED, _MOST_BYTES, _MOST_LINES = 256, 1 << 30, 60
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

    span: range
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
    """Halves the calls while one half fails alone, and then trims both ends."""

    def __init__(self, stage: str, module: GraphModule, call: Call) -> None:
        self._stage, self._module, self._call = stage, module, call
        self._calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
        self._attempts = 0

    def smallest(self) -> _Part | None:
        enough, best = _SHORT_ENOUGH.get(self._stage, 1), None
        spans = [range(len(self._calls))]
        while spans and self._attempts < _MOST_ATTEMPTS:
            span = spans.pop()
            middle = len(span) // 2
            halves = [span[middle:], span[:middle]] if middle else []
            try:
                if part := self._failing(span):
                    best, spans = part, halves if len(span) > enough else []
            except Exception:  # This part is too large or is no program, but a half may do.
                spans += halves
        if best and len(best.nodes) > enough:
            start, end = best.span.start, best.span.stop
            best, end = self._bisect(best, end, (start + end) // 2, lambda end: range(start, end))
            best, _ = self._bisect(best, start, end, lambda start: range(start, end))
        return best if best and len(best.nodes) <= _MOST_LINES else None

    def _bisect(
        self, best: _Part, fails: int, passes: int, span: Callable[[int], range]
    ) -> tuple[_Part, int]:
        while abs(fails - passes) > 1 and self._attempts < _MOST_ATTEMPTS:
            middle, part = (fails + passes) // 2, None
            with suppress(Exception):
                part = self._failing(span(middle))
            if part:
                best, fails = part, middle
            else:
                passes = middle
        return best, fails

    def _failing(self, span: range) -> _Part | None:
        nodes = self._calls[span.start : span.stop]
        self._attempts += 1
        script = self._script(nodes, self._operands(nodes))
        *setup, check = script.splitlines()
        scope: dict[str, Any] = {}
        with contexts_closed():
            exec("\n".join(setup), scope)
        try:
            exec(check, scope)
        except AssertionError:
            return _Part(span, nodes, script)
        return None

    def _operands(self, nodes: list[Node]) -> dict[Node, Any]:
        """What these nodes take from the rest of the graph, in the user's call."""
        call, inside = self._call, set(nodes)
        needed = dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in inside)
        given = dict(zip(placeholders(self._module), call.example.values, strict=True))
        limit = min(_MOST_BYTES, call.settings.budget.confirm_bytes)
        if size_in_bytes([given.get(node) for node in needed]) > limit:
            raise Unprintable("inputs of this size")
        given = dict(zip(given, kept_for_later(call.example.values, call.written), strict=True))
        interpreter = torch.fx.Interpreter(self._module, garbage_collect_values=False)
        interpreter.env = {
            node: intermediate(value) if i in call.intermediates else value
            for i, (node, value) in enumerate(given.items())
        }
        with call.modes():
            for node in takewhile(lambda node: node not in inside, self._module.graph.nodes):
                if node.op != "placeholder":
                    interpreter.env[node] = interpreter.run_node(node)
        return {node: interpreter.env[node] for node in needed}

    def _script(self, nodes: list[Node], values: dict[Node, Any]) -> str:
        call, inside, graph = self._call, set(nodes), Graph()
        twins = {node: graph.placeholder(_short_name(node)) for node in values}
        for twin in twins.values():
            twin.target = twin.name  # The graph has made the names distinct.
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
            inputs="\n".join(f"        {self._source(value)}," for value in values.values()),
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
            if isinstance(value, torch.nn.Parameter) and value.dim() > 1:  # or the sums would grow
                text += f".div({value[0].numel() ** 0.5:.3g})"
            elif value.min() >= 0:
                text += ".abs()"
        elif not value.is_complex():
            bounds = f"{int(value.min())}, {int(value.max()) + 1}"
            text = f"torch.randint({bounds}, {list(value.shape)}, {options})"
        else:
            raise Unprintable("a large complex tensor")
        if not value.is_contiguous() and 0 not in value.stride():
            layout = f"{list(value.shape)}, {list(value.stride())}"
            text = f"torch.empty_strided({layout}, {options}).copy_({text})"
        return text + ".requires_grad_()" * (value.requires_grad and self._call.differentiate)


def _short_name(node: Node) -> str:
    """Dynamo names a weight by its whole path."""
    name = re.sub("_(parameters|buffers)_", "_", node.name.rpartition("_modules_")[2])
    return name.removeprefix("l_").strip("_")


def _shortened(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_shortened, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value

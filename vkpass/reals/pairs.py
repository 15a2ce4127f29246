"""Decide whether two graphs give the same real numbers, by running both at one random point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from vkpass.compat.core import FakeTensor, is_wrapper, no_dispatch_modes, pytree, storage_id
from vkpass.compat.dispatch import dense_kernel
from vkpass.ops.declarations import Declarations
from vkpass.ops.observing import traced_value
from vkpass.ops.wrappers import clone_keywords, is_functionalized
from vkpass.reals.algebra import Algebra, Style
from vkpass.reals.field import field_for
from vkpass.reals.machine import Allowance, Machine
from vkpass.reals.numbers import Range, Real
from vkpass.results import Undecidable, brief
from vkpass.values.seeds import python_random_state
from vkpass.values.snapshot import attribute, placeholders
from vkpass.values.tensors import is_strided, view_like


@dataclass
class RealProof:
    obstacle: str | None = None
    """Why there is no proof. It says nothing about whether the graphs differ."""
    node: Node | None = None
    """The node at the obstacle."""
    over_limit: bool = False
    holds_on_fewer_tokens: bool = False
    """It is over its limit, and smaller copies of the graphs were proved. That clears nothing."""
    opened: set[str] = field(default_factory=set)
    """The ops that are trusted to match their Python body or their reference."""

    @property
    def proved(self) -> bool:
        return self.obstacle is None

    @property
    def assumptions(self) -> list[str]:
        return [
            "the inputs are finite, and have the traced shapes, strides and aliasing",
            "each weight, buffer or Python number that is a constant of a graph keeps its value",
            "neither graph divides by zero, overflows or makes a NaN",
            "floats of 16 bits or more do not round, and constants may move by one part in 2**50",
            *(f"{op} does what its Python body or reference does" for op in sorted(self.opened)),
        ]


@dataclass
class Inputs:
    """Only the layouts and the aliasing of `values` count."""

    values: Sequence[Any]
    donated: frozenset[int] = frozenset()
    ranges: Mapping[int, Range] = field(default_factory=dict)
    """The inputs that may not be finite, since other nodes compute them."""


def prove_pair(
    graphs: Sequence[GraphModule],
    inputs: Inputs,
    declarations: Declarations,
    allowance: Allowance,
    seed: int = 0,
) -> RealProof:
    """Any error means that there is no proof."""
    worth_trying = {Style.PLAIN}
    failures: list[RealProof] = []
    for style in (style for style in Style if style in worth_trying):
        algebra = Algebra(field_for(seed), style)
        runs = [Run(graph, Machine(algebra, declarations, allowance)) for graph in graphs]
        for run in runs:
            try:
                run.execute(inputs)
            except Exception as raised:
                error = run.machine.failure or raised
                why = str(error) if isinstance(error, Undecidable) else f"it raised {brief(error)}"
                return failures[0] if failures else RealProof(why, run.node, allowance.is_spent)
        with no_dispatch_modes():
            proof = _compare(*runs)
        if proof.proved:
            return proof
        worth_trying |= algebra.other_styles
        failures.append(proof)
    return failures[0]


@dataclass
class Result:
    """An output, or the final contents of an input's storage."""

    kind: Any
    """The dtype and shape of a tensor, or the text of any other value."""
    value: Real | None
    node: Node


class Run:
    def __init__(self, module: GraphModule, machine: Machine) -> None:
        self.module, self.machine = module, machine
        self.node: Node | None = None
        self.results: list[Result] = []
        self._storages: dict[int, Tensor] = {}

    def execute(self, inputs: Inputs) -> None:
        with no_dispatch_modes(), torch.no_grad(), self.machine.footprint.kept():
            nodes, values = placeholders(self.module), {}
            for number, self.node in enumerate(nodes):
                values[self.node] = self._input(inputs, number, traced_value(self.node))
            draws = python_random_state()
            for node in self.module.graph.nodes:
                self.node = node
                if node.op not in ("placeholder", "output"):
                    values[node] = self._evaluate(node, values)
                if self.machine.failure:
                    raise self.machine.failure
            if python_random_state() != draws:
                self.node = None
                raise Undecidable("an op draws random numbers from Python or NumPy")
            output = self.module.graph.output_node()
            for leaf in pytree.tree_leaves(map_arg(output.args, lambda node: node)):
                is_node = isinstance(leaf, Node)
                for value in pytree.tree_leaves(values[leaf] if is_node else leaf):
                    self._observe(value, leaf if is_node else output)
            for number, node in enumerate(nodes):
                if number not in inputs.donated and values[node] is not None:
                    flat = self._storages[storage_id(inputs.values[number])]
                    self.results.append(Result(None, self.machine.memory.read(flat), node))

    def _observe(self, value: Any, node: Node) -> None:
        if isinstance(value, Tensor):
            contents = self.machine.memory.read(self.machine.unseal(value))
            self.results.append(Result((value.dtype, value.shape), contents, node))
        elif value is None or isinstance(value, int | float | str):
            self.results.append(Result(repr(value), None, node))
        else:
            raise Undecidable(f"the graph returns a {type(value).__name__}")

    def _input(self, inputs: Inputs, number: int, traced: Any) -> Tensor | None:
        given, machine = inputs.values[number], self.machine
        if given is None:
            return None
        if not is_strided(given) or is_wrapper(given) or given.is_neg():
            raise Undecidable("an input is not a plain tensor")
        key, algebra = storage_id(given), machine.algebra
        if key not in self._storages:
            count = given.untyped_storage().nbytes() // given.element_size()
            machine.allowance.spend(count)
            self._storages[key] = torch.zeros(count, dtype=given.dtype)
            sharing = (n for n, x in enumerate(inputs.values) if is_strided(x))
            sharing = (n for n in sharing if storage_id(inputs.values[n]) == key)
            widest = max(inputs.ranges.get(n, Range.FINITE) for n in sharing)
            variable = Real(algebra, algebra.field.variable(number, count), range=widest)
            machine.memory.write(self._storages[key], variable)
        if self._storages[key].dtype != given.dtype:
            raise Undecidable("inputs of two dtypes share memory")
        device = traced.device if given.is_meta and isinstance(traced, Tensor) else given.device
        device = torch.device("cpu") if device.type == "meta" else device
        return machine.seal(view_like(self._storages[key], given), device)

    def _constant(self, value: Any) -> Tensor:
        if not is_strided(value) or is_wrapper(value) or isinstance(value, FakeTensor):
            raise Undecidable("there is no rule for a nested graph or a constant of this type")
        self.machine.allowance.spend(value.numel())
        inner = value.detach().cpu()
        self.machine.read_only.add(storage_id(inner))
        return self.machine.seal(inner, value.device)

    def _evaluate(self, node: Node, values: dict[Node, Any]) -> Any:
        target: Any = node.target
        if node.op == "get_attr":
            return self._constant(attribute(self.module, target))
        if node.op == "call_module" or "autocast" in getattr(target, "__name__", ""):
            raise Undecidable("there is no rule for a call of a module, or for autocast")
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, values.__getitem__)
        if node.op == "call_method":
            target, args = getattr(args[0], target), args[1:]
        elif is_functionalized(target):
            target, kwargs = dense_kernel(target), {**kwargs, **clone_keywords(node)}
        with self.machine:
            return target(*args, **kwargs)


def _compare(before: Run, after: Run) -> RealProof:
    if [each.kind for each in before.results] != [each.kind for each in after.results]:
        return RealProof("the results differ in number, shape or dtype", after.node)
    for old, new in zip(before.results, after.results, strict=True):
        if old.value is None or new.value is None:
            continue
        if not torch.equal(old.value.residues.p, new.value.residues.p):
            return RealProof("its value is not the same by the laws that are known", new.node)
        for kind in sorted({*old.value.kinds_of_condition, *new.value.kinds_of_condition}):
            if not torch.equal(old.value.subjects(kind), new.value.subjects(kind)):
                return RealProof(f"the two graphs need different values to be {kind}", new.node)
    return RealProof(opened=before.machine.opened | after.machine.opened)

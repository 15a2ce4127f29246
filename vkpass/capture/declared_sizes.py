"""The dynamic sizes that an exported model declares, and whether it still takes them afterwards.

An exported module checks the sizes of its inputs before its graph runs. So a pass that exports
again with fewer dynamic sizes breaks those calls, even if the two graphs are the same.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.capture.flattening import Boundary
from vkpass.capture.given_values import declared_sizes, input_fakes
from vkpass.capture.live_weights import LiveWeights
from vkpass.compat import export
from vkpass.compat.core import pytree
from vkpass.ops.observing import traced_value
from vkpass.results import Counterexample, Finding, Kind, brief
from vkpass.values.sizes import Assignment, DynamicSizes, SymbolicLayout, evaluate
from vkpass.values.snapshot import InvalidGraph, placeholders

_LARGE = 1 << 20  # stands for a size that has no upper bound


@dataclass
class DeclaredSizes:
    boundary: Boundary
    leaves: list[Any]
    traced: dict[int, Any]
    """What the graph records about each leaf of the arguments."""
    calls: dict[str, list[Any]]
    """Leaves that the model takes, by a description. Those with other sizes hold no data."""

    @classmethod
    def of(
        cls, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "DeclaredSizes | None":
        """None unless the model is an exported module with a dynamic size."""
        if not (isinstance(model, GraphModule) and export.packing(model)):
            return None
        args = (args,) if isinstance(args, Tensor) else args
        boundary = Boundary.of(model, (tuple(args), dict(kwargs)), LiveWeights((), {}))
        leaves = boundary.leaves(args, kwargs)
        try:
            positions = list(boundary.bind(model, range(len(leaves))).values())
        except InvalidGraph:  # The call of the model reports this.
            return None
        traced = dict(zip(positions, map(traced_value, placeholders(model)), strict=True))
        if not declared_sizes(list(traced.values())):
            return None
        result = cls(boundary, leaves, traced, dict(_calls(model, leaves, positions)))
        result.lost_in(model)
        return result

    @classmethod
    def traced_for(
        cls, flat: GraphModule, boundary: Boundary, leaves: list[Any]
    ) -> "DeclaredSizes":
        """For a model that declares none, the sizes of its flat graph. A pass may export it."""
        return cls(boundary, leaves, {}, dict(_calls(flat, leaves, range(len(leaves)))))

    def fakes(self) -> tuple[Any, dict[int, Any]]:
        """A fake mode, and by its `id` a fake of each argument that has the declared sizes."""
        mode, fakes = input_fakes(self.leaves, self.traced, [False] * len(self.leaves))
        pairs = zip(self.leaves, fakes, strict=True)
        return mode, {id(leaf): fake for leaf, fake in pairs if isinstance(leaf, Tensor)}

    def lost_in(self, module: Any) -> Finding | None:
        """The first call that `module` rejects. No rejected call is tried again."""
        if not isinstance(module, GraphModule):
            return None
        errors = {trial: self._rejection(module, call) for trial, call in self.calls.items()}
        self.calls = {trial: call for trial, call in self.calls.items() if not errors[trial]}
        for trial, error in errors.items():
            if error:
                message = f"it rejects inputs that the original takes: {brief(error)}"
                return Finding(Kind.PINNED_SIZE, message, counterexample=Counterexample(trial, 0))
        return None

    def _rejection(self, module: GraphModule, leaves: Sequence[Any]) -> Exception | None:
        args, kwargs = pytree.tree_unflatten(leaves, self.boundary.spec)
        try:
            inputs = self.boundary.bind(module, leaves).values()
            export.run_input_checks(module, args, kwargs, list(inputs))
        except InvalidGraph:  # A call of the module reports this.
            return None
        except Exception as error:
            return error
        return None


def _calls(
    model: GraphModule, leaves: Sequence[Any], positions: Sequence[int]
) -> Iterator[tuple[str, list[Any]]]:
    """The given call. Then each size is next to the traced one, and at the ends of its range."""
    yield "given inputs", list(leaves)
    sizes, names = DynamicSizes.of(model), [node.name for node in placeholders(model)]
    if sizes is None:
        return
    bounds = sorted({int(n) for each in sizes.conditions for n in each.atoms(sympy.Integer)})
    for symbol in sizes.symbols:
        for values in sizes.neighbours(symbol, [sizes.traced[symbol] + 1, *bounds, _LARGE]):
            call = list(leaves)
            for position, described in zip(positions, sizes.inputs, strict=False):
                call[position] = _resized(leaves[position], described, values)
            yield f"{sizes.name(symbol, names)} = {values[symbol]}", call


def _resized(leaf: Any, described: Any, values: Assignment) -> Any:
    if isinstance(described, SymbolicLayout):
        shape = described.at(values)[0]
        return torch.empty((), dtype=leaf.dtype, device="meta").expand(shape)
    return leaf if described is None else evaluate(described, values)

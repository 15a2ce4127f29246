"""Give eager mode the random numbers that the compiled code drew, so that values can be compared.

A forward graph returns each dropout mask to its backward graph, and there it can be read. Other
numbers follow from their seed on a CPU. On a GPU they can depend on how a kernel is tiled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isclose, prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.compat.core import no_dispatch_modes
from vkpass.compat.operators import inductor_prims
from vkpass.numeric.running.machine import RunMode
from vkpass.ops.effects import bind, draws_random
from vkpass.results import Undecidable
from vkpass.values.seeds import default_generators, random_state_kept, seed_generators
from vkpass.values.tensors import tensors_in
from vkpass.watching import philox

aten = torch.ops.aten
_prims = inductor_prims()

_REARRANGEMENTS = (
    aten.permute.default,
    aten.clone.default,
    torch.ops.prims.convert_element_type.default,
)
_MODES = {
    aten.rand.default: "rand",
    aten.rand_like.default: "rand",
    aten.randn.default: "randn",
    aten.randn_like.default: "randn",
}
_ROUNDING_DECIDES = (
    aten.multinomial.default,
    aten.bernoulli.default,
    aten.bernoulli.Tensor,
    aten.bernoulli_.Tensor,
    aten.poisson.default,
    aten.binomial.default,
    aten._standard_gamma.default,
    aten._sample_dirichlet.default,
)
"""From the same random numbers, these draw another sample if an operand is rounded differently."""
_OTHER_DRAWS = "the compiled code has other draws than the graph"


@dataclass
class Draw:
    """One of Inductor's own draws in a forward graph."""

    node: Node
    seed: int | None = None
    """None if the numbers cannot be predicted."""
    mask: Node | None = None
    """The node that compares the numbers with a dropout rate."""
    kept: Tensor | None = None
    """The value of `mask`, if the graph returns it."""

    def numbers(self, shape: Sequence[int]) -> Tensor:
        assert self.seed is not None
        with no_dispatch_modes():
            return philox.numbers(self.seed, prod(shape), str(self.node.args[2])).view(shape)

    def predicts(self, tensor: Tensor, mode: str) -> bool:
        """Generated code does not round what it draws, and numbers the elements in memory order."""
        sizes: Any = self.node.args[0]
        pairs = zip(sizes, tensor.shape, strict=False)
        fits = len(sizes) == tensor.dim() and all(isinstance(a, Node) or a == b for a, b in pairs)
        is_plain = tensor.dtype == torch.float32 and tensor.is_contiguous() and tensor.is_cpu
        return self.seed is not None and self.node.args[2] == mode and fits and is_plain

    def mask_like(self, tensor: Tensor, rate: float) -> Tensor:
        own: Any = self.mask.args[1] if self.mask else None
        if own is None or not isclose(own, rate):
            raise Undecidable(_OTHER_DRAWS)
        if self.kept is not None and self.kept.shape == tensor.shape:
            return self.kept
        if not self.predicts(tensor, "rand"):
            raise Undecidable(_OTHER_DRAWS)
        return self.numbers(tensor.shape) > own


def draws_of(forward: GraphModule, outputs: Sequence[Any], seeds: Sequence[int]) -> list[Draw]:
    """The draws of a run of a forward graph, in the program's order. `seeds` may be empty."""
    nodes: Any = forward.graph.output_node().args[0]
    returned = {n: v for n, v in zip(nodes, outputs, strict=True) if isinstance(n, Node)}
    found: dict[int, Draw] = {}
    for node in forward.graph.nodes:
        if node.target is _prims.random and node.args[1].target is _prims.lookup_seed:
            number = node.args[1].args[1]
            found[number] = Draw(node, seeds[number] if number < len(seeds) else None)
        elif node.target is aten.gt.Scalar:
            source = node.args[0]
            while source.target in _REARRANGEMENTS:
                source = source.args[0]
            for draw in (each for each in found.values() if each.node is source):
                draw.mask, draw.kept = node, returned.get(node)
    return [found[number] for number in sorted(found)]


@dataclass
class Drawn:
    """What a call of the compiled code drew."""

    draws: list[Draw] = field(default_factory=list)
    attention: list[Any] = field(default_factory=list)
    """The calls of attention kernels with a dropout of their own, which both sides make."""


class SeededAttention(RunMode):
    """Gives each attention kernel a seed that depends only on how many came before it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.seeds: list[list[int]] = []
        """Each batch of seeds that generated code has drawn for its own kernels."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not ("_scaled_dot_product" in str(op) and draws_random(op, args, kwargs)):
            result = op(*args, **kwargs)
            if op is aten.randint.low_out and args[0] == -(2**63):
                self.seeds.append(result.tolist())
            return result
        self.calls.append((op, args[0].shape))
        with random_state_kept():
            seed_generators(len(self.calls))
            return op(*args, **kwargs)


class Replay(SeededAttention):
    """Eager mode with given draws. Raises if the program's draws are not those given."""

    def __init__(self, drawn: Drawn) -> None:
        super().__init__()
        self._attention, self._draws = drawn.attention, iter(drawn.draws)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.native_dropout.default and draws_random(op, args, kwargs):
            x, rate = args[:2]
            kept = self._next().mask_like(x, rate)
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            return torch.empty_like(x).copy_(wide * kept / (1 - rate)), kept.clone()
        if op is aten.bernoulli_.float:  # dropout on a CPU
            rate = 1 - bind(op, args, kwargs)["p"]
            return args[0].copy_(self._next().mask_like(args[0], rate))
        if op in _MODES and (draw := next(self._draws, None)):
            with random_state_kept():
                result = op(*args, **kwargs)
            if draw.predicts(result, _MODES[op]):
                return result.copy_(draw.numbers(result.shape))
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _next(self) -> Draw:
        if (draw := next(self._draws, None)) is None:
            raise Undecidable(_OTHER_DRAWS)
        return draw

    def __exit__(self, kind: Any, *rest: Any) -> None:
        super().__exit__(kind, *rest)
        if kind is None and (next(self._draws, None) or self.calls != self._attention):
            raise Undecidable(_OTHER_DRAWS)


class Redrawing(torch.fx.Interpreter):
    """Runs Inductor's final forward graph with the draws of its generated code."""

    def __init__(self, module: GraphModule, drawn: Drawn | None) -> None:
        super().__init__(module)
        draws = drawn.draws if drawn else []
        self._masks = {d.mask.name: d.kept for d in draws if d.mask and d.kept is not None}
        self._draws = {draw.node.name: draw for draw in draws if draw.seed is not None}

    def run_node(self, node: Node) -> Any:
        if node.name in self._masks:
            return self._masks[node.name]
        value = super().run_node(node)
        return self._draws[node.name].numbers(value.shape) if node.name in self._draws else value


def generator_states() -> list[bytes]:
    with no_dispatch_modes():
        return [generator.get_state().numpy().tobytes() for generator in default_generators()]


class DrawLog(RunMode):
    """Two runs with equal logs have put the same random numbers in the same places."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = generator_states(), op(*args, **(kwargs or {}))
        if (after := generator_states()) != before:
            layouts = {(t.shape, t.stride()) for t in tensors_in(result)}
            self.entries.append(object() if op in _ROUNDING_DECIDES else (before, after, layouts))
        return result

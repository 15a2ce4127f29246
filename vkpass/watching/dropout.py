"""Give eager mode the dropout masks that the compiled code drew, so that values can be compared.

Inductor's random numbers depend on how it tiles a kernel, so they cannot be predicted. But a
forward graph returns each mask to its backward graph, and there it can be read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import isclose
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.compat.operators import inductor_prims
from vkpass.numeric.running.machine import RunMode
from vkpass.ops.effects import bind, draws_random
from vkpass.results import Undecidable
from vkpass.values.seeds import random_state_kept, seed_generators

aten = torch.ops.aten
_prims = inductor_prims()

_REARRANGEMENTS = (
    aten.permute.default,
    aten.clone.default,
    torch.ops.prims.convert_element_type.default,
)


class Mask(NamedTuple):
    name: str
    """The node of the forward graph that computes it."""
    rate: float
    kept: Tensor


def saved_masks(forward: GraphModule, outputs: Sequence[Any]) -> list[Mask]:
    """The masks among the `outputs` of a forward graph, in the order of the program's dropouts."""
    nodes: Any = forward.graph.output_node().args[0]
    found = {}
    for node, value in zip(nodes, outputs, strict=True):
        if isinstance(node, Node) and (draw := _draw_behind(node)):
            found[draw[0]] = Mask(node.name, draw[1], value)
    return [found[place] for place in sorted(found)]


def _draw_behind(node: Node) -> tuple[int, float] | None:
    """For a mask, the number of its seed, and its dropout rate."""
    args: Any = node.args
    if node.target is not aten.gt.Scalar:
        return None
    source = args[0]
    while source.target in _REARRANGEMENTS:
        source = source.args[0]
    if source.target is _prims.random and source.args[1].target is _prims.lookup_seed:
        return source.args[1].args[1], args[1]
    return None


@dataclass
class Dropouts:
    """What a call of the compiled code drew."""

    masks: list[Mask] = field(default_factory=list)
    attention: list[Any] = field(default_factory=list)
    """The calls of attention kernels with a dropout of their own, which both sides make."""


class SeededAttention(RunMode):
    """Gives each attention kernel a seed that depends only on how many came before it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not ("_scaled_dot_product" in str(op) and draws_random(op, args, kwargs)):
            return op(*args, **kwargs)
        self.calls.append((op, args[0].shape))
        with random_state_kept():
            seed_generators(len(self.calls))
            return op(*args, **kwargs)


class Replay(SeededAttention):
    """Eager dropout with given masks. Raises if the program's dropouts are not those given."""

    def __init__(self, dropouts: Dropouts) -> None:
        super().__init__()
        self._attention, self._masks = dropouts.attention, iter(dropouts.masks)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.native_dropout.default and draws_random(op, args, kwargs or {}):
            x, rate = args[:2]
            kept = _next_mask(self._masks, x, rate)
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            return torch.empty_like(x).copy_(wide * kept / (1 - rate)), kept.clone()
        if op is aten.bernoulli_.float:  # dropout on a CPU
            rate = 1 - bind(op, args, kwargs or {})["p"]
            return args[0].copy_(_next_mask(self._masks, args[0], rate))
        return super().__torch_dispatch__(op, types, args, kwargs)

    def __exit__(self, kind: Any, *rest: Any) -> None:
        super().__exit__(kind, *rest)
        if kind is None and (next(self._masks, None) or self.calls != self._attention):
            raise Undecidable("the compiled code has other dropouts than the graph")


def _next_mask(masks: Iterator[Mask], x: Tensor, rate: float) -> Tensor:
    mask = next(masks, None)
    if mask is None or mask.kept.shape != x.shape or not isclose(mask.rate, rate):
        raise Undecidable("the compiled code does not return the mask of a dropout")
    return mask.kept

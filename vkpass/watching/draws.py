"""Compare graphs although Inductor has changed their random draws.

Inductor changes which numbers a program draws, on purpose. So each draw gets a seed of its own,
which is the same before and after the pass. Everything else is compared as usual.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.compat.core import no_dispatch_modes
from vkpass.compat.operators import inductor_prims
from vkpass.judging.effects import all_nodes
from vkpass.ops.effects import bind, draws_random
from vkpass.ops.observing import traced_value
from vkpass.values.seeds import random_state_kept, seed_generators
from vkpass.values.snapshot import snapshot
from vkpass.values.tensors import tensors_in

aten = torch.ops.aten
_prims = inductor_prims()

_SEEDS = (_prims.seed, _prims.seeds, _prims.lookup_seed)
_MODES = {aten.rand.default: "rand", aten.randn.default: "randn"}


def _generator(seed: Tensor) -> torch.Generator:
    return torch.Generator(seed.device).manual_seed(int(seed.flatten()[0]) % 2**63)


def _random(size: list[int], seed: Tensor, mode: str, **_: Any) -> Tensor:
    with no_dispatch_modes():
        options = {"generator": _generator(seed), "device": seed.device, "dtype": torch.float32}
        return getattr(torch, mode)(size, **options)


def _randint(low: int, high: int, size: list[int], seed: Tensor) -> Tensor:
    with no_dispatch_modes():
        return torch.randint(low, high, size, generator=_generator(seed), device=seed.device)


REFERENCES = {_prims.random: _random, _prims.randint: _randint}
"""In generated code these depend on their seed alone. In eager mode they ignore it."""


def _consumes(node: Node) -> bool:
    return draws_random(node.target, node.args, node.kwargs)


def is_random(module: GraphModule) -> bool:
    return any(_consumes(node) or node.target in REFERENCES for node in all_nodes(module))


def has_own(*modules: GraphModule) -> bool:
    """True if generated kernels draw, and not only the ops of eager mode."""
    return any(node.target in REFERENCES for module in modules for node in all_nodes(module))


def moves_the_stream(before: GraphModule, after: GraphModule) -> bool:
    old, new = (
        [(n.name, n.target) for n in m.graph.nodes if _consumes(n)] for m in (before, after)
    )
    return old != new


def _draws(module: GraphModule) -> dict[tuple[str, Any], Node]:
    nodes = (n for n in module.graph.nodes if _consumes(n) or n.target in REFERENCES)
    return {(n.name, n.target): n for n in nodes if n.target not in _SEEDS}


def with_own_seeds(before: GraphModule, after: GraphModule) -> tuple[GraphModule, GraphModule]:
    """A draw that survives keeps its seed. The others are paired by shape, in order."""
    sides = snapshot(before), snapshot(after)
    common = _draws(sides[0]).keys() & _draws(sides[1]).keys()
    seeds: dict[Any, int] = {}
    for side in sides:
        seen: Counter[str] = Counter()
        for identity, node in _draws(side).items():
            key: Any = identity
            if identity not in common:
                shape = str([tuple(t.shape) for t in tensors_in(traced_value(node))][:1])
                seen[shape] += 1
                key = shape, seen[shape]
            _give_seed(node, seeds.setdefault(key, len(seeds) + 1))
        for node in reversed(side.graph.nodes):
            if node.target in _SEEDS and not node.users:
                side.graph.erase_node(node)
    return sides


def pairs_up(before: GraphModule, after: GraphModule) -> bool:
    """False if the pass moved a draw into another op, such as attention with dropout."""
    plain = (*_MODES, *REFERENCES, aten.randint.low)
    old, new = (
        Counter(n.target for n in _draws(m).values() if n.target not in plain)
        for m in (before, after)
    )
    return not new - old


def _give_seed(node: Node, seed: int) -> None:
    graph = node.graph
    target: Any = node.target
    value = next(tensors_in(traced_value(node)), None)
    if value is None or target not in (*_MODES, *REFERENCES, aten.randint.low):
        node.target = _seeded(target, seed)
        return
    given = bind(target, node.args, node.kwargs)
    with graph.inserting_before(node):
        options: Any = {"dtype": torch.int64, "device": value.device}
        constant = graph.call_function(aten.full.default, ([], seed), options)
        if "low" in given:
            bounds = operator.itemgetter("low", "high", "size")(given)
            drawn = graph.call_function(_prims.randint, (*bounds, constant))
        else:
            mode = given.get("mode") or _MODES[target]
            drawn = graph.call_function(_prims.random, (given["size"], constant, mode))
        if value.dtype != (torch.int64 if "low" in given else torch.float32):
            convert = torch.ops.prims.convert_element_type.default
            drawn = graph.call_function(convert, (drawn, value.dtype))
    drawn.meta.update(node.meta)
    node.replace_all_uses_with(drawn)
    graph.erase_node(node)


@functools.cache
def _seeded(op: Any, seed: int) -> Callable[..., Any]:
    def seeded(*args: Any, **kwargs: Any) -> Any:
        with random_state_kept():
            seed_generators(seed)
            return op(*args, **kwargs)

    return seeded

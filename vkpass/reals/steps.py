"""Prove a step over the reals: as a whole, or each distinct changed region alone."""

import math
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.compat.core import no_dispatch_modes, pytree
from vkpass.numeric.settings import Settings
from vkpass.ops.nodes import effects_of
from vkpass.reals.machine import Allowance
from vkpass.reals.numbers import Range
from vkpass.reals.pairs import Inputs, RealProof, prove_pair
from vkpass.regions.interfaces import RegionInterface
from vkpass.regions.partition import Partition
from vkpass.regions.remainder import why_rest_is_unproved
from vkpass.regions.subgraph_pairs import extract, signature
from vkpass.regions.tokens import with_fewer_tokens
from vkpass.results import Undecidable, brief
from vkpass.values.example import Example, meta_twin
from vkpass.values.seeds import random_state_kept
from vkpass.values.snapshot import attribute
from vkpass.values.tensors import is_real

USUAL_LIMIT, REQUIRED_LIMIT = 1 << 21, 1 << 26
"""The elements that one attempt may compute, without `require_proof` and with it."""

_MOST_NODES_WHOLE_FIRST = 48  # cutting a smaller graph costs more than it saves
_SOFTMAXES = (torch.ops.aten._softmax.default, torch.ops.aten._safe_softmax.default)

Graphs = tuple[GraphModule, GraphModule]
Attempt = Callable[[Graphs, Example, Settings], RealProof]


def prove_over_reals(graphs: Graphs, example: Example, settings: Settings) -> RealProof:
    """A region leaves out nodes that have no rule. The whole graph knows more about signs."""
    attempts: list[Attempt] = [_by_regions, _whole]
    if len(graphs[0].graph.nodes) <= _MOST_NODES_WHOLE_FIRST:
        attempts.reverse()
    failures = []
    for attempt in attempts:
        if (proof := _tried(attempt, graphs, example, settings)).proved:
            return proof
        failures.append(proof)
    failure = next((proof for proof in failures if proof.node), failures[0])
    if failure.over_limit:
        smaller = _tried(partial(_by_regions, fewer_tokens=True), graphs, example, settings)
        failure.holds_on_fewer_tokens = smaller.proved
    return failure


def _tried(attempt: Attempt, graphs: Graphs, example: Example, settings: Settings) -> RealProof:
    try:
        with random_state_kept():
            return attempt(graphs, example, settings)
    except Undecidable as reason:
        return RealProof(str(reason))
    except Exception as error:
        return RealProof(f"the prover raised {brief(error)}")


def _allowance(settings: Settings) -> Allowance:
    return Allowance(REQUIRED_LIMIT if settings.options.require_proof else USUAL_LIMIT)


def _whole(graphs: Graphs, example: Example, settings: Settings) -> RealProof:
    inputs = Inputs(example.values, example.donated)
    return prove_pair(graphs, inputs, settings.declarations, _allowance(settings), settings.seed)


def _by_regions(
    graphs: Graphs, example: Example, settings: Settings, fewer_tokens: bool = False
) -> RealProof:
    partition, allowance = Partition(*graphs, settings.declarations), _allowance(settings)
    interfaces = [RegionInterface(partition, r, example.donated) for r in partition.regions]
    masked = _holding_infinities(graphs[0]) | _holding_infinities(graphs[1])
    proofs: dict[Hashable, RealProof] = {}
    for interface in interfaces:
        if interface.doubt:
            raise Undecidable(f"{interface.name} cannot be proved alone, as {interface.doubt}")
        subgraphs = interface.subgraphs()
        nodes = [partition.sides[0].entries[old].node for old, _ in subgraphs.inputs]
        ranges = [_range_of(node, masked) for node in nodes]
        key = signature(partition, subgraphs), tuple(ranges)
        if key in proofs:
            continue
        storages: dict[int, torch.UntypedStorage] = {}
        values = [meta_twin(partition.values[0][old], storages) for old, _ in subgraphs.inputs]
        pair = extract(partition, subgraphs)
        if fewer_tokens:
            numbers = (partition.input_numbers.get(old) for old, _ in subgraphs.inputs)
            weights = frozenset(at for at, n in enumerate(numbers) if n in example.weights)
            meta = Example(values, [node.name for node in nodes], weights=weights)
            values = list(with_fewer_tokens(pair, meta)[0].values)
        inputs = Inputs(values, frozenset(subgraphs.donated), dict(enumerate(ranges)))
        proofs[key] = prove_pair(pair, inputs, settings.declarations, allowance, settings.seed)
        if not proofs[key].proved:
            return proofs[key]
    if why := why_rest_is_unproved(partition, interfaces, example, settings):
        raise Undecidable(f"the graph outside the changed regions is not proved: {why}")
    return RealProof(opened={op for proof in proofs.values() for op in proof.opened})


def _range_of(node: Node, masked: set[Node]) -> Range:
    if node in masked:
        return Range.INFINITE
    return Range.FINITE if node.op == "placeholder" and not _is_written(node) else Range.PARTIAL


def _is_written(node: Node) -> bool:
    """True if the node's memory may change, through any view of it."""
    return any(
        node in (effects := effects_of(user)).writes
        or (node in effects.aliases and _is_written(user))
        for user in node.users
    )


def _holding_infinities(module: GraphModule) -> set[Node]:
    """The nodes that an infinite constant reaches, other than through a softmax."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        leaves = pytree.tree_leaves((node.args, node.kwargs))
        leaves = [attribute(module, node.target)] if node.op == "get_attr" else leaves
        reached = not found.isdisjoint(node.all_input_nodes) or any(map(_is_infinite, leaves))
        if reached and node.target not in _SOFTMAXES:
            found.add(node)
            written = list(effects_of(node).writes) if node.op.startswith("call") else []
            for target in written:
                found.add(target)
                written += effects_of(target).aliases if target.op.startswith("call") else ()
    return found


def _is_infinite(value: object) -> bool:
    if isinstance(value, Tensor) and is_real(value) and value.is_floating_point():
        with no_dispatch_modes():
            return value.element_size() > 1 and not value.isfinite().all()
    return isinstance(value, float) and not math.isfinite(value)

"""Prepare the joined graphs of a model with no weights, so that they can be cut into small regions.

A region runs on arbitrary inputs, so it cannot know that two ranks hold equal values, unless they
are one node. And a residual that the pass shards would join all layers into one region, unless both
graphs hold it whole between the layers. Neither edit changes what a graph computes.
"""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from vkpass.compat.core import storage_id
from vkpass.compat.fakes import faking
from vkpass.ops.declarations import Declarations
from vkpass.ops.nodes import effects_of
from vkpass.ops.wrappers import callee
from vkpass.ranks.builder import Builder, phase_of, rank_of, storages
from vkpass.ranks.functional_calls import functionalize_temporaries

aten = torch.ops.aten

Carried = dict[tuple[int, int], list[Node]]
"""By rank and phase, the values that the rank has then and still reads in a later phase."""


def share_replicas(before: Builder, after: Builder, declared: Declarations) -> None:
    with faking(before.mode):
        functionalize_temporaries(before)
        functionalize_temporaries(after)
    fixed = _fixed_storages(before.graph), _fixed_storages(after.graph)
    wholes, parts = _carried(before.graph, fixed[0]), _carried(after.graph, fixed[1])
    merged = _merge_equal_calls(before.graph, fixed[0], declared)
    merged |= _merge_equal_calls(after.graph, fixed[1], declared)
    shards: dict[tuple[Node, int, int], list[Node]] = defaultdict(list)
    for (rank, phase), nodes in sorted(parts.items()):
        for part in (merged.get(node, node) for node in nodes):
            found = [(w, dim) for w in wholes[rank, phase] for dim in _sharded_dim(w, part)]
            for whole, dim in found if len(found) == 1 else ():
                shards[merged.get(whole, whole), dim, phase].append(part)
    order = {node: i for side in (before, after) for i, node in enumerate(side.graph.nodes)}
    with faking(before.mode):
        for number, ((whole, dim, phase), own) in enumerate(shards.items(), start=1):
            readers = _later_readers(own, phase, order)
            is_complete = sum(_sizes(part)[dim] for part in set(own)) == _sizes(whole)[dim]
            is_in_time = readers and max(map(order.__getitem__, own)) < order[readers[0]]
            old_readers = _later_readers([whole], phase, order)
            if is_complete and is_in_time and old_readers and len(set(own)) == len(own):
                _pass_whole(before, [whole], old_readers, dim, number)
                _pass_whole(after, own, readers, dim, number)


def _fixed_storages(graph: Graph) -> set[int]:
    """The memory that is written or returned, which has to stay apart from all other memory."""
    written = (operand for node in graph.nodes for operand in effects_of(node).writes)
    return storages([*written, *graph.output_node().all_input_nodes])


def _merge_equal_calls(graph: Graph, fixed: set[int], declared: Declarations) -> dict[Node, Node]:
    """Returns the node that stands for each one that is gone."""
    firsts: dict[Hashable, Node] = {}
    equals: dict[Node, Node] = {}
    merged = {}
    for node in graph.nodes:
        operands = node.all_input_nodes
        if node.op != "call_function" or "unbacked_bindings" in node.meta:
            continue
        if not fixed.isdisjoint(storages([node, *operands])) or effects_of(node).ordered:
            continue
        if declared.is_stateful(callee(node)) or not storages([node]):
            continue
        arguments = map_arg((node.args, node.kwargs), lambda n: equals.get(n, n))
        equals[node] = first = firsts.setdefault((node.target, repr(arguments)), node)
        if first is not node and operands:  # Each call keeps its own allocations.
            node.replace_all_uses_with(first)
            graph.erase_node(node)
            merged[node] = first
            for unused in (
                n for n in operands if n in equals and not (n.users or n.all_input_nodes)
            ):
                if equals[unused] is not unused:
                    graph.erase_node(unused)
    return merged


def _carried(graph: Graph, fixed: set[int]) -> Carried:
    found: Carried = defaultdict(list)
    for node in graph.nodes:
        value = node.meta.get("val")
        is_plain = isinstance(value, Tensor) and all(type(size) is int for size in value.shape)
        if node.op != "call_function" or not is_plain or storage_id(value) in fixed:
            continue
        phases = defaultdict(set)
        for each in (node, *node.users):
            phases[rank_of(each)].add(phase_of(each))
        for rank, own in phases.items():
            if rank is not None and len(own) > 1 and _is_dense(node.meta["val"]):
                found[rank, min(own)].append(node)
    return found


def _is_dense(tensor: Tensor) -> bool:
    plain = torch.empty(tensor.shape, device="meta")
    return tensor.stride() == plain.stride() and tensor.storage_offset() == 0


def _sizes(node: Node) -> torch.Size:
    return node.meta["val"].shape


def _sharded_dim(whole: Node, part: Node) -> list[int]:
    """The one dimension in which `part` is shorter, or nothing."""
    one, other = whole.meta["val"], part.meta["val"]
    if one.dtype != other.dtype or one.dim() != other.dim():
        return []
    dims = [dim for dim in range(one.dim()) if one.shape[dim] != other.shape[dim]]
    return dims if len(dims) == 1 and other.numel() < one.numel() else []


def _later_readers(nodes: list[Node], phase: int, order: dict[Node, int]) -> list[Node]:
    readers = {user for node in nodes for user in node.users if phase_of(user) > phase}
    return sorted(readers, key=order.__getitem__)


def _pass_whole(
    add: Builder, parts: list[Node], readers: list[Node], dim: int, number: int
) -> None:
    """Send the parts through one copy. The matcher pairs the copies of both graphs by `number`."""
    add.origin, start = {}, 0
    with add.graph.inserting_before(readers[0]):
        whole = add(aten.cat.default, parts, dim) if parts[1:] else parts[0]
        device = add.value(whole).device
        always = add(aten.full.default, [], number, dtype=torch.bool, device=device)
        whole = add(aten.where.self, always, whole, whole)
        for part in parts:
            length = _sizes(part)[dim]
            own = (
                add.copy(add(aten.narrow.default, whole, dim, start, length))
                if parts[1:]
                else whole
            )
            start += length
            for reader in readers:
                reader.replace_input_with(part, own)

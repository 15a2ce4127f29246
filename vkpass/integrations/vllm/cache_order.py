"""Whether each write to the KV cache is still tied into its graph.

The op that writes declares no effect. Only the use of its empty result keeps Inductor from removing
it or running it after attention, and a run of the nodes in their order shows neither.
"""

from typing import Any

from torch.fx import GraphModule, Node

from vkpass.integrations.vllm.contracts import READ_THE_CACHE, WRITE_THE_CACHE
from vkpass.ops.effects import bind, is_operator
from vkpass.ops.origin import source_line
from vkpass.ops.wrappers import callee
from vkpass.results import Finding, Kind, Verdict

_UNUSED = "nothing uses the result of {}, so Inductor may remove this write to the KV cache"
_UNORDERED = "attention does not depend on {}, so it may run before this write to the KV cache"


def loosened_write(before: GraphModule, after: GraphModule) -> Finding | None:
    known = _loose_writes(before)
    for (layer, problem), node in _loose_writes(after).items():
        if (layer, problem) not in known:
            message = f"{problem.format(node)}; pass its result on as kv_cache_dummy_dep"
            return Finding(Kind.MUTATION, message, Verdict.UNKNOWN, node.name, source_line(node))
    return None


def _loose_writes(module: GraphModule) -> dict[tuple[Any, str], Node]:
    """By the layer and the problem."""
    writes, reads = _layers(module, WRITE_THE_CACHE), _layers(module, READ_THE_CACHE)
    loose = {}
    for write, layer in writes.items():
        later = _dependants(write)
        readers = [read for read in reads if reads[read] == layer and read > write]
        if not any(node.is_impure() for node in later):
            loose[layer, _UNUSED] = write
        if not later.issuperset(readers):
            loose[layer, _UNORDERED] = write
    return loose


def _layers(module: GraphModule, names: tuple[str, ...]) -> dict[Node, Any]:
    """The layer of each call of these ops. It is a constant, or the name of an input."""
    found = {}
    for node in module.graph.nodes:
        op = callee(node)
        if is_operator(op) and op.name().removeprefix("vllm::") in names:
            layer = bind(op, node.args if op is node.target else (), node.kwargs)["layer_name"]
            found[node] = layer.name if isinstance(layer, Node) else layer
    return found


def _dependants(node: Node) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        new = pending.pop().users.keys() - found
        found |= new
        pending += new
    return found

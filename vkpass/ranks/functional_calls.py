"""Give custom ops that write to whole temporaries their functional form, in the joined graph.

Two ranks' copies of a value can be one node only if nothing writes to them. Tracing the graph
through torch's functionalization would lose the rank and the source line of each node.
"""

import operator
from bisect import bisect_left
from collections import defaultdict

from torch import Tensor
from torch.fx import Node

from vkpass.compat.core import AUTO_FUNCTIONALIZED, schema_of
from vkpass.ops.effects import bind, declared_writes, is_custom
from vkpass.ops.nodes import effects_of, nodes_in
from vkpass.ranks.builder import Builder, storages


def functionalize_temporaries(add: Builder) -> None:
    order = {node: position for position, node in enumerate(add.graph.nodes)}
    holders: dict[int, list[Node]] = defaultdict(list)
    writers: dict[int, list[Node]] = defaultdict(list)
    for node in order:
        for storage in storages([node]):
            holders[storage].append(node)
        for storage in storages(effects_of(node).writes):
            writers[storage].append(node)
    simple = {s for s, own in writers.items() if _is_simple(holders[s], own, order)}
    simple -= storages(add.graph.output_node().all_input_nodes)
    while mixed := {s for s in simple if not simple >= _written_by(writers[s])}:
        simple -= mixed
    latest = {holders[storage][0]: holders[storage][0] for storage in simple}
    views = {view for storage in simple for view in holders[storage][1:]}
    calls = {call for storage in simple for call in writers[storage]}
    for node in order:
        bases = [base for base in node.all_input_nodes if base in latest]
        for base in (base for base in bases if latest[base] is not base):
            node.replace_input_with(base, latest[base])
        if node in calls:
            updated = _made_functional(add, node)
            latest |= {base: updated.get(latest[base], latest[base]) for base in bases}
        elif node in views:
            add.evaluated(node)


def _written_by(calls: list[Node]) -> set[int]:
    return storages(operand for call in calls for operand in effects_of(call).writes)


def _is_simple(holders: list[Node], writers: list[Node], order: dict[Node, int]) -> bool:
    """True if custom ops write the whole buffer, and no view of it is used across a write."""
    base, *views = holders
    if base.op != "call_function" or not isinstance(base.meta["val"], Tensor):
        return False
    for call in writers:
        if not is_custom(call.target) or schema_of(call.target).returns or effects_of(call).ordered:
            return False
        arguments = bind(call.target, call.args, call.kwargs)
        is_named = any(arguments[name] is base for name in declared_writes(call.target))
        if not is_named or [n for n in nodes_in(arguments) if n in holders] != [base]:
            return False
    times = [order[call] for call in writers]
    return all(
        bisect_left(times, order[view]) == bisect_left(times, order[user])
        for view in views
        for user in view.users
    )


def _made_functional(add: Builder, call: Node) -> dict[Node, Node]:
    """Replace the call. Returns the new value of each tensor that it wrote."""
    arguments = bind(call.target, call.args, call.kwargs)
    add.origin = call.meta
    with add.graph.inserting_before(call):
        wrapper = add(AUTO_FUNCTIONALIZED, call.target, **arguments)
        written = enumerate((arguments[name] for name in declared_writes(call.target)), start=1)
        updated = {old: add(operator.getitem, wrapper, i) for i, old in written if old is not None}
    add.graph.erase_node(call)
    return updated

"""Run-time checks that a pass dropped, or moved after a write. Only a failing check shows that."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from vkpass.compat.operators import assert_async
from vkpass.ops.effects import is_operator
from vkpass.ops.nodes import effects_of
from vkpass.ops.origin import source_line
from vkpass.prover.traits import CHECKS, name_of
from vkpass.results import Finding, Kind, Verdict

_PYTHON_CHECKS = ("_assert_async", "_assert_scalar", "_assert", "_check")
_ASSERTIONS = (torch.ops.aten._assert_async, assert_async)


class _Write(NamedTuple):
    owner: int | str
    """What is written: the position of an input, or the path of a constant."""
    target: Any
    is_copy: bool


def unguarded_write(
    before: GraphModule, after: GraphModule, donated: Collection[int]
) -> Finding | None:
    """An `unknown` finding, as the check may or may not be there to protect that tensor."""
    if not any(map(_is_check, after.graph.nodes)):
        return None
    (old_checks, old_total), (new_checks, new_total) = _writes(before), _writes(after)
    if len(old_checks) == len(new_checks):
        pairs = list(zip(old_checks, new_checks, strict=True))
    else:
        named = {check.name: check for check in old_checks}
        pairs = [(named[check.name], check) for check in new_checks if check.name in named]
    for old, new in pairs:
        early, now_early = old_checks[old], new_checks[new]
        late, now_late = old_total - early, new_total - now_early
        for write in now_early - early:
            if write.owner not in donated and _was_guarded(write, early, late, now_late):
                inputs, owner = after.graph.find_nodes(op="placeholder"), write.owner
                name = inputs[owner] if isinstance(owner, int) else owner
                message = (
                    f"{name} is now written before the check {new}, so a call that fails the "
                    "check would leave it changed"
                )
                return Finding(Kind.MUTATION, message, Verdict.UNKNOWN, new.name, source_line(new))
    return None


def dropped_check(before: GraphModule, after: GraphModule) -> Finding | None:
    """An `unknown` finding, as no trial failed the check, and yet some input may."""
    kept = _assertions(after)
    for text, node in _assertions(before).items():
        if text not in kept:
            message = (
                f"the check {node} on the inputs is gone, and no trial could make it fail; keep "
                "it, or waive `exception` if it always holds"
            )
            return Finding(Kind.EXCEPTION, message, Verdict.UNKNOWN, node.name, source_line(node))
    return None


def _assertions(module: GraphModule) -> dict[Any, Node]:
    """The assertions on the values of inputs, by their message, so that equal ones may merge."""
    from_inputs, found = set[Node](), {}
    for node in module.graph.nodes:
        if node.op == "placeholder" or not from_inputs.isdisjoint(node.all_input_nodes):
            from_inputs.add(node)
            if getattr(node.target, "overloadpacket", node.target) in _ASSERTIONS:
                found[(*node.args[1:], *node.kwargs.values())] = node
    return found


def _was_guarded(
    write: _Write, early: Counter[_Write], late: Counter[_Write], now_late: Counter[_Write]
) -> bool:
    if now_late[write] < late[write]:
        return True
    # A functional graph copies into its inputs at the end, wherever the model wrote to them.
    replaced = any(other.owner == write.owner and not other.is_copy for other in late - now_late)
    return replaced and all(other.owner != write.owner for other in early)


def _writes(module: GraphModule) -> tuple[dict[Node, Counter[_Write]], Counter[_Write]]:
    """The writes to the caller's tensors that come before each check, and all of them."""
    inputs = module.graph.find_nodes(op="placeholder")
    owners: dict[Node, set[int | str]] = {node: {i} for i, node in enumerate(inputs)}
    checks, writes = {}, Counter[_Write]()
    for node in module.graph.nodes:
        if _is_check(node):
            checks[node] = writes.copy()
        elif node.op == "get_attr":
            owners[node] = {str(node.target)}
        elif node.op != "placeholder":
            effects = effects_of(node)
            owners[node] = {
                owner for operand in effects.aliases for owner in owners.get(operand, ())
            }
            written = {owner for operand in effects.writes for owner in owners.get(operand, ())}
            writes.update(_Write(owner, node.target, bool(effects.copies)) for owner in written)
    return checks, writes


def _is_check(node: Node) -> bool:
    if is_operator(node.target):
        return name_of(node.target) in CHECKS
    return any(node.target is getattr(torch, name) for name in _PYTHON_CHECKS)

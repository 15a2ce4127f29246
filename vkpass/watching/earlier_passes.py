"""Which earlier pass prepared the nodes that a refuted pass then got wrong."""

from collections.abc import Sequence

from torch.fx import GraphModule, Node

from vkpass.capture.edit import Edit
from vkpass.compat.core import CLONED_ARGUMENTS_KEY
from vkpass.differ import op_label
from vkpass.ops.nodes import nodes_in
from vkpass.results import Step, Verdict

_MOST_NODES = 8  # a pass that rewrote more overlaps with nearly every earlier pass


def note_root_causes(earlier: Sequence[tuple[Edit, Step]], refuted: Edit, step: Step) -> None:
    """Add a note to each earlier step that changed a node of the refuted one, and to that one."""
    assert refuted.after is not None
    rewritten = _rewritten(refuted.before, refuted.after, step)
    for edit, suspect in reversed(earlier):
        if not edit.fired or edit.after is None or suspect.verdict == Verdict.REFUTED:
            continue
        old, new = _by_name(edit.before), _by_name(edit.after)
        for name in (name for name in rewritten if name in new):
            if change := _describe(old.get(name), new[name]):
                step.notes.append(f"possible root cause: {suspect.name} {change}")
                cause = f"this pass changed a node that {step.name} then miscompiled"
                suspect.notes.append(f"possible root cause: {cause}")
                break


def _by_name(module: GraphModule) -> dict[str, Node]:
    return {node.name: node for node in module.graph.nodes}


def _neighbourhood(node: Node) -> set[str]:
    return {near.name for near in (node, *node.users, *node.all_input_nodes)}


def _rewritten(before: GraphModule, after: GraphModule, step: Step) -> list[str]:
    """The nodes that the refuted pass replaced or marked: those at the fault, if there are many."""
    new = _by_name(after)
    changed = [
        node
        for node in before.graph.nodes
        if node.name not in new
        or node.target != new[node.name].target
        or node.meta.get(CLONED_ARGUMENTS_KEY) != new[node.name].meta.get(CLONED_ARGUMENTS_KEY)
    ]
    if len(changed) > _MOST_NODES:
        blamed = [new.get(finding.node_name or "") for finding in step.findings]
        near = set().union(*(_neighbourhood(node) for node in blamed if node))
        changed = [node for node in changed if near & _neighbourhood(node)]
    return [node.name for node in changed]


def _describe(old: Node | None, new: Node) -> str | None:
    if old is None:
        return f"made {new.name} ({op_label(new)})"
    for was, now in zip(*(nodes_in((n.args, n.kwargs)) for n in (old, new)), strict=False):
        if was.name != now.name:
            return f"made {new.name} read {now} in place of {was}"
    if old.meta.get(CLONED_ARGUMENTS_KEY) != new.meta.get(CLONED_ARGUMENTS_KEY):
        return f"chose which arguments of {new.name} to copy"
    return None

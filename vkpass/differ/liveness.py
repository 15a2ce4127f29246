"""Whether a pass changed only dead code."""

from torch.fx import GraphModule, Node

from vkpass.differ.outlines import live_outline
from vkpass.values.snapshot import OWN_CODE, same_nodes


def changed_only_dead_nodes(before: GraphModule, after: GraphModule) -> bool:
    if OWN_CODE in before.meta or OWN_CODE in after.meta:
        return False
    return same_nodes(before, after, _live_nodes(before), _live_nodes(after))


def _live_nodes(module: GraphModule) -> list[Node]:
    """The inputs, the output, the nodes with an effect, and all that those use, in order."""
    entries = live_outline(module).graphs[0].entries
    live: set[int] = set()
    for position, entry in reversed(list(enumerate(entries))):
        has_effect = entry.writes or entry.ordered
        if has_effect or position in live or entry.op in ("placeholder", "output"):
            live.update((position, *entry.operands))
    return [entries[position].node for position in sorted(live)]

"""A graph as plain data: all that the matcher needs, in a form that can be stored."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from vkpass.compat.core import OpOverload, storage_id
from vkpass.differ.arguments import HOLE, code_digest, digest, spell_arguments, tensor_digest
from vkpass.differ.labels import op_label, value_label
from vkpass.ops.effects import ALLOCATORS
from vkpass.ops.layers import layer_in
from vkpass.ops.nodes import effects_of
from vkpass.ops.observing import attribute, traced_value
from vkpass.ops.origin import module_path, source_line
from vkpass.results import NodeView, UsageError
from vkpass.results.serial import LIVE
from vkpass.values.snapshot import OWN_CODE, same_nodes

_NOT_OPS = ("placeholder", "get_attr", "output")
_ALLOCATIONS = frozenset(map(str, ALLOCATORS))


@dataclass(slots=True)
class Entry:
    """One node. Other nodes are given by their positions in the listing."""

    name: str
    op: str
    arguments: str
    """Canonical text, with a hole for each operand."""
    operands: list[int]
    identity: str = ""
    """What else identifies the call, such as the digest of a constant or of a kernel's source."""
    writes: list[int] = field(default_factory=list)
    aliases: list[int] = field(default_factory=list)
    reads: bool = True
    ordered: bool = False
    copies: int = 0
    subgraph: int | None = None
    """The position, in the outline, of the graph that this node refers to."""
    value: str = ""
    source: str | None = None
    module: str | None = None
    node: Any = field(default=None, repr=False, compare=False, metadata=LIVE)

    @property
    def is_op(self) -> bool:
        return self.op not in _NOT_OPS

    @property
    def allocates(self) -> bool:
        return self.op in _ALLOCATIONS

    @property
    def computes(self) -> bool:
        """False for a view, a copy or an allocation."""
        copy = self.copies and "(" not in self.op
        return self.is_op and self.reads and not copy and not self.allocates

    @property
    def place(self) -> str | None:
        return module_path(self.node) if self.node else self.module


@dataclass
class Listing:
    """One graph, without its subgraphs."""

    name: str
    entries: list[Entry]

    def view(self, position: int) -> NodeView:
        entry = self.entries[position]
        return _view(entry, [self.entries[operand].name for operand in entry.operands])


@dataclass
class Outline:
    """A graph, followed by its subgraphs."""

    graphs: list[Listing]

    def check(self) -> None:
        """Raise UsageError unless this outline, which was read from a file, is consistent."""
        if not self.graphs:
            raise UsageError("the outline holds no graph")
        for listing in self.graphs:
            for position, entry in enumerate(listing.entries):
                others = (*entry.operands, *entry.writes, *entry.aliases)
                if not all(0 <= other < position for other in others):
                    raise UsageError(f"node {entry.name} uses a node that does not come before it")
                if entry.arguments.count(HOLE) != len(entry.operands):
                    raise UsageError(f"the arguments of node {entry.name} do not fit its operands")
                if entry.subgraph is not None and not 0 < entry.subgraph < len(self.graphs):
                    raise UsageError(f"node {entry.name} refers to a subgraph that is missing")


def outline(graph: GraphModule | Graph) -> Outline:
    """The graph as data that needs none of its ops or kernels to be defined."""
    result = live_outline(graph)
    for listing in result.graphs:
        for entry in listing.entries:
            node, entry.node = entry.node, None
            entry.value = value_label(traced_value(node))
            entry.source, entry.module = source_line(node), module_path(node)
    return result


def live_outline(graph: GraphModule | Graph, fallback_root: Any = None) -> Outline:
    """An outline that refers to its nodes, and computes descriptions only when they are needed.

    `fallback_root` holds the constants of a graph that has no module, such as a deep copy.
    """
    root = graph if isinstance(graph, GraphModule) else graph.owning_module
    top = graph.graph if isinstance(graph, GraphModule) else graph
    queue: list[tuple[str, Graph, Any]] = [("", top, fallback_root if root is None else root)]
    numbers: dict[int, int] = {}
    listings = []
    for name, current, owner in queue:
        entries = _entries(current)
        for entry in entries:
            if entry.node.op not in ("get_attr", "call_module"):
                continue
            target = attribute(owner, entry.node)
            if isinstance(target, GraphModule):
                if id(target) not in numbers:
                    numbers[id(target)] = len(queue)
                    queue.append((f"{name}.{entry.node.target}".lstrip("."), target.graph, target))
                entry.subgraph = numbers[id(target)]
            else:
                entry.identity = _attribute_identity(entry.node.target, target)
        listings.append(Listing(name, entries))
    return Outline(listings)


def _entries(graph: Graph) -> list[Entry]:
    positions: dict[Node, int] = {}
    storages: dict[int, int] = {}
    entries: list[Entry] = []
    for node in graph.nodes:
        try:
            entry = _entry(node, positions)
        except KeyError as error:
            if not isinstance(error.args[0], Node):
                raise
            raise UsageError(f"node {node} uses {error.args[0]} before it is defined") from None
        if node.op == "placeholder" and _has_storage(value := traced_value(node)):
            first = storages.setdefault(storage_id(value), len(entries))
            entry.aliases = [first] if first != len(entries) else []
        positions[node] = len(entries)
        entries.append(entry)
    return entries


def _has_storage(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _entry(node: Node, positions: dict[Node, int]) -> Entry:
    label = op_label(node)
    arguments, operands = spell_arguments(node)
    does = effects_of(node)
    return Entry(
        node.name,
        label,
        arguments,
        [positions[operand] for operand in operands],
        "" if isinstance(node.target, OpOverload | str) else code_digest(node),
        [positions[operand] for operand in does.writes],
        [positions[operand] for operand in does.aliases],
        does.reads,
        does.ordered,
        int(does.copies),
        node=node,
    )


def _attribute_identity(name: str, target: Any) -> str:
    """Identify a constant by its contents, and a parameter or module by its name."""
    if isinstance(target, torch.nn.Module):
        return f"{name} {digest(layer_in(target).extra_repr().encode())}"
    if not isinstance(target, torch.Tensor):
        return name
    contents = "" if isinstance(target, torch.nn.Parameter) else tensor_digest(target)
    generated = contents and name.startswith("_")
    return f"{'' if generated else name} {value_label(target)} {contents}"


def view(node: Node) -> NodeView:
    """One node, with enough to print or draw it."""
    arguments, operands = spell_arguments(node)
    entry = Entry(node.name, op_label(node), arguments, [], node=node)
    return _view(entry, [operand.name for operand in operands])


def _view(entry: Entry, operands: list[str]) -> NodeView:
    parts = entry.arguments.split(HOLE)
    arguments = "".join(part + name for part, name in zip(parts, [*operands, ""], strict=True))
    text = (
        f"return {arguments}" if entry.op == "output" else f"{entry.name} = {entry.op}({arguments})"
    )
    return NodeView(
        name=entry.name,
        op=entry.op,
        text=text,
        inputs=list(dict.fromkeys(operands)),
        value=value_label(traced_value(entry.node)) if entry.node else entry.value,
        source=source_line(entry.node) if entry.node else entry.source,
    )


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

"""Find the node and the user's source line that a finding should point to."""

from dataclasses import replace

from torch.fx import GraphModule, Node

from vkpass.numeric.comparing import blame
from vkpass.numeric.comparing.faults import JudgedRun
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.ops.origin import module_path, nearest_source_line, source_line
from vkpass.results import Finding, Kind, Place

_OF_LAYOUT = (Kind.SHAPE, Kind.DTYPE, Kind.STRIDES, Kind.ALIASING, Kind.STRUCTURE)
_OF_VALUES = (Kind.VALUE, Kind.BITS, Kind.PRECISION)


def attribute(finding: Finding, run: JudgedRun) -> None:
    before, after = run.pair.reference, run.pair.candidate
    node = run.actual.node if run.actual.error else None
    origins: list[Node] = []
    if isinstance(before, GraphSubject) and isinstance(after, GraphSubject):
        if finding.node is None:
            node = node or _faulty_node(finding, run, before, after)
        origins = _origins(before.module, after.module, node)
    if finding.node is None and node is not None:
        paths = map(module_path, (node, *origins, *node.users))
        path = next(filter(None, paths), None)
        finding.point_at(Place(node.name, path))
    lines = map(source_line, ([node] if node else []) + origins)
    finding.source = finding.source or next(filter(None, lines), None)
    finding.source = finding.source or (nearest_source_line(node) if node else None)


def _faulty_node(
    finding: Finding, run: JudgedRun, before: GraphSubject, after: GraphSubject
) -> Node:
    label = finding.label
    returned = blame.output_node(after, label) or after.module.graph.output_node()
    if finding.kind in _OF_LAYOUT:
        # If the pass removed the node that made the output, that node tells the user more.
        gone = returned.op == "placeholder" and blame.output_node(before, label)
        return gone or returned
    if run.expected.drew_random or run.actual.drew_random:
        draw = blame.moved_draw(before.module, after.module)
        if draw is not None and finding.kind in (*_OF_VALUES, Kind.RANDOM_STREAM):
            finding.kind = Kind.RANDOM_STREAM
            return draw
    conditions = replace(run.conditions, audit=False)
    position = blame.input_position(label, run.pair.example.names)
    in_float64 = finding.counterexample and finding.counterexample.in_float64
    natives = (run.expected, run.actual) if in_float64 else None
    node, clause = blame.diverging_node(
        before, after, run.values, conditions, natives, position, run.criterion.exact
    )
    finding.message += clause
    return node or returned


def _origins(before: GraphModule, after: GraphModule, node: Node | None) -> list[Node]:
    """The nodes of the original that `node` may stand for, likeliest first.

    A node that a pass made has no source line, but those that it replaced do.
    """
    kept = {(n.name, n.target) for n in after.graph.nodes}
    removed = [n for n in reversed(before.graph.nodes) if (n.name, n.target) not in kept]
    if node is None:
        return removed
    neighbours = {n.name for n in (*node.users, *node.all_input_nodes) if n.op != "output"}
    near = [n for n in removed if neighbours & {m.name for m in (*n.users, *n.all_input_nodes)}]
    return [*(n for n in before.graph.nodes if n.name == node.name), *near]

"""Two programs traced to two graphs that take the same inputs, as if a pass had made the second."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from vkpass.capture.capturing import Capture
from vkpass.capture.declared_sizes import DeclaredSizes
from vkpass.capture.edit import Edit, finish_edit
from vkpass.capture.make_fx import Aten
from vkpass.checks.compare.sides import Sides
from vkpass.compat.tracing import lazy_module, new_fake_mode
from vkpass.judging.trace import captured
from vkpass.ops.observing import traced_value
from vkpass.options import Options
from vkpass.results import Results, Undecidable, UsageError
from vkpass.values.example import Example
from vkpass.values.sizes import DynamicSizes
from vkpass.values.snapshot import attribute, attribute_paths, name_inputs, placeholders, snapshot


@dataclass(frozen=True)
class TracedPair:
    edit: Edit
    example: Example
    captures: Sequence[Capture]


@contextmanager
def traced_pair(
    name: str, sides: Sides, args: Sequence[Any], kwargs: Mapping[str, Any] | None, options: Options
) -> Iterator[TracedPair]:
    """Raises `Undecidable` if the two programs have no such graphs."""
    # With one fake mode, both graphs have the same symbols for their dynamic sizes.
    declared = DeclaredSizes.of(sides.models[0], args, kwargs or {})
    stage = Aten(*declared.fakes()) if declared else Aten(new_fake_mode())
    options = replace(options, stage=stage, backward=False)
    options = options.declaring(donated=(), domains={})  # `sides` has resolved these
    with ExitStack() as stack:
        try:
            old = stack.enter_context(captured(sides.models[0], args, (), options, kwargs=kwargs))
            sizes = DynamicSizes.of(_module(old))
            new = stack.enter_context(captured(sides.models[1], args, (), options, kwargs=kwargs))
        except UsageError as error:
            raise Undecidable(" ".join(str(error).split("\n")[:2])) from error
        labels = list(_returned(old))
        if set(labels) != set(_returned(new)):
            raise Undecidable("the two programs do not return and store the same things")
        union, positions = _all_inputs(sides, (old, new), options)
        if union.pinned and not union.has_data:
            only = union.names[max(union.pinned)]
            raise Undecidable(f"only one side has {only}, and on the meta device it has no value")
        fakes = {
            position: traced_value(node)
            for capture, own in ((new, positions[1]), (old, positions[0]))
            for position, node in zip(own, placeholders(_module(capture)), strict=True)
        }
        before, after = (
            _on_inputs(capture, own, union, fakes, [_returned(capture)[key] for key in labels])
            for capture, own in zip((old, new), positions, strict=True)
        )
        inputs = DynamicSizes.of(before)
        sizes = replace(sizes, inputs=inputs.inputs) if sizes and inputs else None
        edit = Edit(name, "forward", before, None, sizes, removes_dead_code=True)
        finish_edit(edit, after, sort=False)
        edit.lost_size = declared.lost_in(sides.models[1]) if declared else None
        if not edit.fired:
            edit.after = after
            edit.notes.append("the two programs trace to the same graph")
        yield TracedPair(edit, _without_pinned(union), (old, new))


def _module(capture: Capture) -> GraphModule:
    return capture.graphs[0].history.untouched


def _returned(capture: Capture) -> Results:
    """The nodes that the graph returns, under the labels of the model's results."""
    return capture.run((), lambda module, _: module.graph.output_node().args[0], final=False)


def _all_inputs(
    sides: Sides, captures: Sequence[Capture], options: Options
) -> tuple[Example, list[list[int]]]:
    """The inputs of both graphs, and for each graph the positions of its own among them."""
    example, positions = sides.example, []
    for capture, side in zip(captures, (sides.reference, sides.candidate), strict=True):
        own = list(side.positions)
        found = list(zip(capture.example.names, capture.example.values, strict=True))
        for name, tensor in found[len(own) :]:  # the globals that the trace met
            if not any(tensor is value for value in example.values):
                unique = f"{name} ({len(example.names)})" if name in example.names else name
                example = example.with_state([(unique, tensor)], options.declarations)
            own.append(next(i for i, value in enumerate(example.values) if value is tensor))
        positions.append(own)
    one_sided = set(positions[0]) ^ set(positions[1])
    if any(position >= len(sides.example.values) for position in one_sided):
        example = replace(example, pinned=example.pinned | example.weights)
    return example, positions


def _on_inputs(
    capture: Capture, own: Sequence[int], union: Example, fakes: Mapping[int, Any], results: Any
) -> GraphModule:
    """The graph with an input for each tensor that may vary, and a constant for each other.

    A pinned weight may be derived from another, so the programs need agree only on its value.
    """
    module, graph = _module(capture), Graph()
    attributes = {path: attribute(module, path) for path in attribute_paths(module.graph)}
    free = [position for position in range(len(union.values)) if position not in union.pinned]
    nodes = {position: graph.placeholder("input") for position in free}
    twins: dict[Node, Node] = {}
    for position, node in zip(own, placeholders(module), strict=True):
        if position not in nodes:
            path = f"{node.name}_{position}"
            attributes[path] = union.values[position].detach()
            nodes[position] = graph.create_node("get_attr", path, name=node.name)
        twins[node] = nodes[position]
    for position, node in nodes.items():
        node.meta["val"] = fakes[position]
    graph.graph_copy(module.graph, twins)
    graph.output(map_arg(tuple(results), twins.__getitem__))
    result = snapshot(lazy_module(attributes, graph))
    name_inputs(result, [union.names[position] for position in free])
    return result


def _without_pinned(example: Example) -> Example:
    kept = [position for position in range(len(example.values)) if position not in example.pinned]
    moved = {old: new for new, old in enumerate(kept)}
    return Example(
        [example.values[position] for position in kept],
        [example.names[position] for position in kept],
        frozenset(moved[i] for i in example.weights if i in moved),
        frozenset(moved[i] for i in example.donated if i in moved),
        {moved[i]: domain for i, domain in example.domains.items() if i in moved},
    )

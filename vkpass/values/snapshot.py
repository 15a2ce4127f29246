"""Frozen copies of graphs, and whether a pass changed anything."""

import copy
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from vkpass.compat.core import (
    CLONED_ARGUMENTS_KEY,
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    no_dispatch_modes,
)
from vkpass.compat.distributed import unboxed
from vkpass.compat.inductor import sort_topologically
from vkpass.compat.module_code import added_code, copy_layer, copy_with_code
from vkpass.compat.tracing import MODULE_INTERNALS, lazy_module, rename
from vkpass.results import Undecidable, brief
from vkpass.values.tensors import copy_values, same_bits

CALLERS_OUTPUTS = "vkpass_callers_outputs"
"""A key of an output node's `meta`: the positions of the outputs that the model's caller gets.

The other outputs are saved for backward, or are views that AOTAutograd recreates.
"""

OWN_CODE = "vkpass_own_code"
"""A key of a snapshot's `meta`: a function that runs it with its hooks and other added code."""

DIALECT_OP = "vkpass_dialect_op"
"""A key of a node's `meta`: the edge op of ExecuTorch's that its target stands for."""


class InvalidGraph(Exception):
    """A graph that nothing could run."""


def attribute(module: GraphModule, path: Any) -> Any:
    return operator.attrgetter(path)(module)


def attribute_paths(graph: Graph) -> list[str]:
    nodes = [*graph.find_nodes(op="get_attr"), *graph.find_nodes(op="call_module")]
    return list(dict.fromkeys(str(node.target) for node in nodes))


def subgraphs(module: GraphModule) -> Iterator[tuple[str, GraphModule]]:
    """The graphs that `module` gives to ops such as `cond`, with their attribute names."""
    for path in attribute_paths(module.graph):
        if isinstance(value := attribute(module, path), GraphModule):
            yield path, value


def placeholders(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def name_inputs(module: GraphModule, names: Sequence[str]) -> None:
    """Name the placeholders after the user's tensors, as findings do."""
    for node, name in zip(placeholders(module), names, strict=True):
        identifier = re.sub(r"\W+", "_", name).strip("_") or "input"
        if identifier != node.name:
            rename(node, "self_" if identifier == "self" else identifier)
        node.target = node.name


def runs_python(node: Node) -> bool:
    """True if the node's arguments reach Python code, where `x[[0, 1]]` is not `x[0, 1]`.

    An operator reads a tuple as it reads a list, and the caller of a graph unpacks either.
    """
    operators = (OpOverload, OpOverloadPacket, HigherOrderOperator)
    return node.op.startswith("call_") and not isinstance(node.target, operators)


def snapshot(module: GraphModule, *, sort: bool = True, own_code: bool = False) -> GraphModule:
    """A copy of the graph, its subgraphs and its constants, which no later pass can change.

    Inductor sorts a graph after a custom pass, so with `sort` nodes may be out of order. With
    `own_code` the copy also keeps hooks, edits of the generated code and overriding methods.
    """
    if (own_code or OWN_CODE in module.meta) and added_code(module):
        return _snapshot_with_code(module, sort)
    graph = copy_graph(module.graph, sort)
    paths = attribute_paths(graph)
    try:
        values = [attribute(module, path) for path in paths]
    except AttributeError as error:
        raise InvalidGraph(f"a node names an attribute that the module lacks: {error}") from None
    with no_dispatch_modes():
        real = [None if isinstance(value, FakeTensor) else value for value in values]
        copies = [
            _copy_attribute(value if copied is None else copied, sort)
            for value, copied in zip(values, copy_values(real), strict=True)
        ]
    frozen = lazy_module(dict(zip(paths, copies, strict=True)), graph)
    frozen.meta.update({key: value for key, value in module.meta.items() if key != OWN_CODE})
    return frozen


def _snapshot_with_code(module: GraphModule, sort: bool) -> GraphModule:
    def copy_member(value: Any) -> Any:
        real = isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)
        return copy_values([value])[0] if real else value

    def copied(source: GraphModule) -> GraphModule:
        with no_dispatch_modes():
            return copy_with_code(source, functools.partial(copy_graph, sort=sort), copy_member)

    # The inputs of `frozen` get renamed, which would break code that a pass added as text.
    frozen, pristine = copied(module), copied(module)
    frozen.meta[OWN_CODE] = lambda *inputs: copied(pristine)(*inputs)
    return frozen


def _copy_attribute(value: Any, sort: bool) -> Any:
    if isinstance(value, GraphModule):
        return snapshot(value, sort=sort)
    if not isinstance(value, torch.nn.Module):
        return value
    try:
        return copy_layer(value)
    except Exception as error:
        raise Undecidable(f"cannot copy a {type(value).__name__}: {brief(error)}") from error


def copy_graph(source: Graph, sort: bool) -> Graph:
    graph = Graph()
    copies: dict[Node, Node] = {}
    early = []
    for node in source.nodes:
        ready = all(operand in copies for operand in node.all_input_nodes)
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__) if ready else ((), {})
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        copies[node].meta = copy.copy(node.meta)
        if CLONED_ARGUMENTS_KEY in node.meta:
            copies[node].meta[CLONED_ARGUMENTS_KEY] = copy.copy(node.meta[CLONED_ARGUMENTS_KEY])
        if not ready:
            early.append(node)
    for node in early:
        for operand in node.all_input_nodes:
            if operand not in copies:
                raise InvalidGraph(f"{node.name} uses {operand.name}, which is not in the graph")
            if not sort and copies[operand] >= copies[node]:
                raise InvalidGraph(f"{node.name} uses {operand.name} before it is defined")
        copies[node].args, copies[node].kwargs = map_arg(
            (node.args, node.kwargs), copies.__getitem__
        )
    outputs = graph.find_nodes(op="output")
    if len(outputs) != 1:
        raise InvalidGraph(f"the graph has {len(outputs)} output nodes")
    if early or outputs[0] is not next(iter(reversed(graph.nodes))):
        _put_in_order(graph, sort)
    return graph


def _put_in_order(graph: Graph, sort: bool) -> None:
    output, last = graph.output_node(), next(iter(reversed(graph.nodes)))
    if last is not output:
        if not sort:
            raise InvalidGraph(f"{last.name} comes after the output")
        last.append(output)
    try:
        sort_topologically(graph)
    except AssertionError:
        raise InvalidGraph("the graph has a cycle") from None


def same_graph(left: GraphModule, right: GraphModule) -> bool:
    """True if the two do the same things in the same order. Names do not count."""
    return same_nodes(left, right, list(left.graph.nodes), list(right.graph.nodes))


def same_nodes(
    left: GraphModule, right: GraphModule, nodes: Sequence[Node], others: Sequence[Node]
) -> bool:
    """Like `same_graph`, for some nodes of each graph. The lists must include all operands."""
    if len(nodes) != len(others):
        return False
    paired = dict(zip(nodes, others, strict=True))
    for node, other in paired.items():
        arguments = [(each.args, sorted(each.kwargs.items())) for each in (node, other)]
        if node.op != other.op or not _same(arguments[0], arguments[1], paired, runs_python(node)):
            return False
        if any(node.meta.get(k) != other.meta.get(k) for k in (CLONED_ARGUMENTS_KEY, DIALECT_OP)):
            return False
        if node.op in ("get_attr", "call_module"):
            try:
                same = _same(attribute(left, node.target), attribute(right, other.target), paired)
            except AttributeError:
                same = False
        else:
            # A placeholder's target is its name, so this also sees two inputs that were swapped.
            same = node.target == other.target
        if not same:
            return False
    return True


def _same(left: Any, right: Any, paired: dict[Node, Node], typed: bool = True) -> bool:
    """With `typed`, the type of a sequence and the order of a dict count too."""
    if isinstance(left, Node):
        return paired.get(left) is right
    if left is right:
        return True
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        if typed and _sequence_type(left) is not _sequence_type(right):
            return False
        pairs = zip(left, right, strict=False)
        return len(left) == len(right) and all(_same(a, b, paired, typed) for a, b in pairs)
    if isinstance(left, dict) and isinstance(right, dict):
        same_keys = list(left) == list(right) if typed else left.keys() == right.keys()
        return same_keys and all(_same(left[key], right[key], paired, typed) for key in left)
    if isinstance(left, GraphModule) and isinstance(right, GraphModule):
        return same_graph(left, right)
    if type(left) is not type(right):
        return False
    if isinstance(left, slice):
        ends = operator.attrgetter("start", "stop", "step")
        return _same(ends(left), ends(right), paired)
    if isinstance(left, torch.Tensor):
        with no_dispatch_modes():
            real = not isinstance(left, FakeTensor)
            return real and left.stride() == right.stride() and same_bits(left, right)
    if isinstance(left, torch.nn.Module):
        return _same_state(left, right, {})
    # Use `repr`, because 0.0 == -0.0, and because comparing symbolic sizes would add a guard.
    if isinstance(left, float | complex | torch.SymInt | torch.SymFloat | torch.SymBool):
        return repr(left) == repr(right)
    if isinstance(left, torch.ScriptObject):  # It has no `==`.
        return unboxed(left) is not left and unboxed(left) == unboxed(right)
    return (left == right) is True


def _same_state(left: Any, right: Any, seen: dict[tuple[int, int], Any]) -> bool:
    """True if either could be a `deepcopy` of the other. A layer may read any attribute."""
    if left is right or (id(left), id(right)) in seen:
        return True
    seen[id(left), id(right)] = left, right  # This keeps the ids from being used again.
    if isinstance(left, torch.Tensor | GraphModule | str | bytes | int | float | set):
        return _same(left, right, {})
    if type(left) is not type(right):
        return False
    if isinstance(left, list | tuple):
        pairs = zip(left, right, strict=False)
        return len(left) == len(right) and all(_same_state(a, b, seen) for a, b in pairs)
    try:
        return _same_state(_state(left), _state(right), seen)
    except TypeError:  # What cannot be taken apart, such as a function, is shared by a copy.
        return False


def _state(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return {name: held for name, held in vars(value).items() if name not in MODULE_INTERNALS}
    return list(value.items()) if isinstance(value, dict) else value.__reduce_ex__(4)


def _sequence_type(sequence: Sequence[Any]) -> type:
    return list if isinstance(sequence, list) else type(sequence)  # FX has a list class of its own

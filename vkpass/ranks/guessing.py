"""With no weights there are no values to compare, so guess which inputs are equal on all ranks.

The result of an all-reduce is equal on all ranks. A tensor-parallel model combines it, element by
element, only with other such values: the residual, a bias, the weight of a norm.
"""

from collections.abc import Iterator
from functools import reduce
from operator import or_

from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.ops.effects import is_collective
from vkpass.ops.observing import traced_value
from vkpass.ops.wrappers import callee
from vkpass.ranks.calls import WAITS, qualified
from vkpass.values.example import traced_size
from vkpass.values.snapshot import placeholders

_PRODUCTS = ("mm", "matmul", "linear", "convolution")


def probably_replicated(module: GraphModule) -> set[int]:
    """The positions of the inputs that reach such a combination without passing a collective."""
    summed: set[Node] = set()
    partners: set[Node] = set()
    for node in module.graph.nodes:
        op, operands = callee(node), node.all_input_nodes
        common = [operand for operand in operands if operand in summed]
        if _is_all_reduce(node):
            summed.add(node)
        elif common and (qualified(op) in WAITS or not is_collective(op)):
            others = [operand for operand in operands if operand not in summed]
            fit = all(any(_broadcasts(other, own) for own in common) for other in others)
            if fit and not _name(node).endswith(_PRODUCTS) and node.op != "output":
                summed.add(node)
                partners.update(others)
    for node in reversed(module.graph.nodes):
        if node in partners and node not in summed and not is_collective(callee(node)):
            partners.update(node.all_input_nodes)
    guess = {position for position, node in enumerate(placeholders(module)) if node in partners}
    for sources in _reduced_inputs(module):
        if sources <= guess:  # Nobody reduces a value that all ranks have.
            guess -= sources
    return guess


def _reduced_inputs(module: GraphModule) -> Iterator[set[int]]:
    """For each all-reduce, the inputs that reach it without passing another collective."""
    positions = {node: position for position, node in enumerate(placeholders(module))}
    masks: dict[Node, int] = {}
    for node in module.graph.nodes:
        mask = reduce(or_, (masks[operand] for operand in node.all_input_nodes), 0)
        if _is_all_reduce(node):
            yield {position for position in positions.values() if mask >> position & 1}
        if node in positions:
            mask = isinstance(traced_value(node), Tensor) << positions[node]
        masks[node] = 0 if is_collective(callee(node)) else mask


def _name(node: Node) -> str:
    return str(getattr(callee(node), "__name__", callee(node))).partition(".")[0]


def _is_all_reduce(node: Node) -> bool:
    return "allreduce" in _name(node).replace("_", "")


def _broadcasts(node: Node, to: Node) -> bool:
    one, other = traced_value(node), traced_value(to)
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return True
    pairs = zip(reversed(one.shape), reversed(other.shape), strict=False)
    return all(traced_size(size) in (1, traced_size(full)) for size, full in pairs)

"""Order guessed graphs so that each one tries something that the earlier ones did not."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from operator import getitem
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from vkpass.compat.core import schema_of
from vkpass.ops.effects import is_operator


def traits_of(graph: Graph, tensors: Sequence[Tensor]) -> set[Hashable]:
    """What a pattern's author may not have thought of."""
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    position = {node: number for number, node in enumerate(calls)}
    traits: set[Hashable] = set()
    for node in calls:
        for key, value in (*enumerate(node.args), *node.kwargs.items()):
            traits.update((node.target, key, trait) for trait in _of_argument(value, position))
    for number, tensor in enumerate(tensors):
        square = len(set(tensor.shape)) == 1
        traits |= {(number, tensor.dtype), (number, tensor.dim()), (number, "square", square)}
    # Which of the integers are equal matters more than what they are.
    integers = [a for n in calls for a in (*n.args, *n.kwargs.values()) if type(a) is int]
    traits.add(tuple(map(integers.index, integers)))
    traits.add(frozenset(tensor.dtype for tensor in tensors))
    # Most faults cannot show on a single element.
    return traits if any(tensor.numel() > 1 for tensor in tensors) or not tensors else set()


def could_be_traced(graph: Graph) -> bool:
    """False if a trace would spell the arguments of some call in another way."""
    return all(_is_spelt_as_traced(node) for node in graph.nodes if is_operator(node.target))


def _is_spelt_as_traced(call: Node) -> bool:
    """A trace passes by position whatever it can, and leaves out the defaults at the end."""
    slots = schema_of(call.target).arguments
    if any(slot.name in call.kwargs and not slot.kwarg_only for slot in slots):
        return False
    last = slots[len(call.args) - 1] if call.args else None
    return not (last and last.has_default_value() and last.default_value == call.args[-1])


def reorders_pieces(graph: Graph) -> bool:
    """True if some list holds the results of a call, such as a split, out of their order."""
    lists = (a for n in graph.nodes for a in (*n.args, *n.kwargs.values()) if isinstance(a, list))
    pieces = ([x for x in each if getattr(x, "target", None) is getitem] for each in lists)
    indices = ([piece.args[1] for piece in each] for each in pieces)
    return any(a >= b for each in indices for a, b in pairwise(each) if type(a) is type(b) is int)


def _of_argument(value: Any, position: dict[Node, int]) -> Iterator[Hashable]:
    if isinstance(value, Node):
        yield value.op
    elif isinstance(value, list | tuple):
        yield "length", min(len(value), 4)
        items = [
            item.args[-1] if item in position else item
            for item in value
            if isinstance(item, Node | int)
        ]
        numbers = [item for item in items if type(item) is int]
        yield "order", numbers == sorted(numbers), len(set(numbers)) == len(numbers), 0 in numbers
    else:
        yield repr(value)

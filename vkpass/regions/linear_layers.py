"""Find the linear layers of a graph, where a region's context stops.

The weight is arbitrary, so the layer's output can be any value. Likewise, any difference in the
layer's input shows in its output for some weight.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vkpass.differ.labels import aten_packet
from vkpass.differ.matcher import NONE, Pair, Side
from vkpass.differ.outlines import Entry
from vkpass.ops.effects import is_custom
from vkpass.ops.wrappers import callee
from vkpass.regions.partition import Partition
from vkpass.regions.values import SEVERAL
from vkpass.values.example import traced_size

LARGE_WEIGHT = 1 << 20

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "matmul", "linear", "_scaled_mm"})
_OTHER_LAYERS = frozenset({"embedding", "convolution", "conv1d", "conv2d", "conv3d"})
_CASTS = frozenset({"_to_copy", "convert_element_type", "clone"})


@dataclass(frozen=True)
class LinearLayer:
    node: Pair
    result: Pair
    """The node itself, an item of it, or the buffer that it writes."""
    in_place: bool
    operand: int
    """The activation's index among the operands of a plain matrix product, or else NONE."""
    weight_size: int

    @property
    def ready_at(self) -> Pair:
        """The node after which the result holds its value."""
        return self.node if self.in_place else self.result


def find_linear_layers(
    partition: Partition, free_inputs: Collection[int]
) -> dict[int, LinearLayer]:
    """The layers, by position in the graph before. `free_inputs` are the possible weights."""
    side, matching = partition.sides[0], partition.matching
    roots: dict[int, int] = {}  # maps each view or cast of a weight to its placeholder
    numbers = _value_numbers(side)
    calls = Counter(numbers)
    layers = {}
    for old, new in matching.pairs():
        entry = side.entries[old]
        if (
            partition.input_numbers.get(old) in free_inputs
            and side.buffers[old] not in side.writers
        ):
            roots[old] = old
        pairs = matching.operands(old, new)
        weights = [pair[0] for pair in pairs if pair[0] in roots and matching.agree(pair)]
        if not weights:
            continue
        if entry.operands[0] in weights and (not entry.reads or _name(entry) in _CASTS):
            roots[old] = roots[entry.operands[0]]
        elif calls[numbers[old]] == 1 and not entry.ordered:
            uses = Counter(roots[weight] for weight in weights)
            sole = [weight for weight in weights if uses[roots[weight]] == 1]
            if layer := _as_linear_layer(partition, (old, new), sole):
                layers[old] = layer
    return layers


def _value_numbers(side: Side) -> list[int]:
    """Calls that may give equal results get one number. Two such layers are not independent."""
    known: dict[tuple[int, ...], int] = {}
    numbers: list[int] = []
    for position, (key, entry) in enumerate(zip(side.keys, side.entries, strict=True)):
        call = key, *(numbers[operand] for operand in entry.operands)
        numbers.append(position if entry.op == "placeholder" else known.setdefault(call, position))
    return numbers


def _name(entry: Entry) -> str:
    op = entry.node.target
    packet = getattr(op, "overloadpacket", None) or aten_packet(entry.op)
    return packet.__name__ if packet is not None and not is_custom(op) else ""


def _shape(value: Any) -> list[int]:
    """Empty for anything but a float tensor."""
    floats = isinstance(value, Tensor) and value.is_floating_point()
    return [traced_size(size) for size in value.shape] if floats else []


def _as_linear_layer(partition: Partition, node: Pair, weights: list[int]) -> LinearLayer | None:
    entry, values = partition.sides[0].entries[node[0]], partition.values[0]
    matrices = [weight for weight in weights if len(_shape(values[weight])) >= 2]
    result = _result(partition, node)
    if not matrices or result is None or not _shape(values[result[0]]):
        return None
    weight = max(reversed(matrices), key=lambda position: math.prod(_shape(values[position])))
    sizes, out = _shape(values[weight]), _shape(values[result[0]])
    slots = (
        slot
        for slot, operand in reversed(list(enumerate(entry.operands)))
        if operand != weight
        and (shape := _shape(values[operand]))
        and shape[:-1] == out[:-1]
        and sorted(sizes) == sorted([shape[-1], out[-1]])
        and not _is_unwritten(partition.sides[0], operand, node[0])
    )
    slot = next(slots, NONE)
    # A custom op or a kernel is taken for a matrix product only if its shapes fit one.
    opaque = is_custom(callee(entry.node)) or "triton" in entry.op
    if opaque and (slot == NONE or out == sizes):
        return None
    if not opaque and _name(entry) not in _PRODUCTS | _OTHER_LAYERS:
        return None
    return LinearLayer(node, result, bool(entry.writes), slot, math.prod(sizes))


def _is_unwritten(side: Side, operand: int, reader: int) -> bool:
    """True for memory that nothing has written yet, such as the destination of a product."""
    first_write = side.writers.get(side.buffers[operand], [reader])[0]
    return side.entries[operand].allocates and first_write >= reader


def _result(partition: Partition, node: Pair) -> Pair | None:
    """The one tensor that a node returns or writes, if both graphs have it."""
    side, values = partition.sides[0], partition.values[0]
    entry = side.entries[node[0]]
    if isinstance(values[node[0]], SEVERAL):
        results = [user for user, _ in side.uses[node[0]] if isinstance(values[user], Tensor)]
        if entry.writes:
            return None
    elif entry.writes:
        results = entry.writes if values[node[0]] is None else []
    else:
        results = [node[0]]
    pair = partition.matching.pair_of(0, results[0]) if len(results) == 1 else None
    return pair if pair and NONE not in pair else None


def selection_product(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """`x @ weight` for a weight with a single one in each column, which needs no memory."""
    rows = (torch.arange(width, device=x.device) + 1) % x.shape[-1]
    return x.to(dtype).index_select(-1, rows)

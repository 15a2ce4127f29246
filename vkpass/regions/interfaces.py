"""The interface of a region: which inputs it writes, and what its outputs alias.

The test of a region and the marker that replaces it in the proof of the rest both use this one
description, so they cannot disagree. Inputs and outputs are identified by their numbers.
"""

from collections.abc import Collection
from typing import Any

from vkpass.compat.core import storage_id
from vkpass.differ.cutting import Region
from vkpass.differ.matcher import NONE, Pair
from vkpass.regions.partition import Partition
from vkpass.regions.subgraph_pairs import SubgraphOutput, SubgraphPair, is_constant
from vkpass.regions.values import SEVERAL, layout_key
from vkpass.values.tensors import is_strided

_SIDES = (0, 1)


class RegionInterface:
    def __init__(self, partition: Partition, region: Region, donated: Collection[int]) -> None:
        """`donated` holds the numbers of the whole graph's donated inputs."""
        self.partition, self.region, self._graph_donated = partition, region, donated
        self._inside = set(region.nodes[0]), set(region.nodes[1])
        self.written = [self._written(which) for which in _SIDES]
        """For each side, the inputs that the region may write."""
        written = {*self.written[0], *self.written[1]}
        self.donated = {i for i in written if self._is_dead(0, i) and self._is_dead(1, i)}
        """The written inputs that nothing reads afterwards, so their contents may differ."""
        self.returned_in_input: list[dict[int, int]] = [{}, {}]
        """For each side, the outputs that only this side computes in place, with their inputs."""
        self.copied: set[int] = set()
        """The outputs whose aliasing differs between the sides in a way that nothing observes."""
        self.doubt: str | None = None
        """Why a clean test of the region alone would not be enough, if it would not."""
        self.results = [self._result(number) for number in range(len(region.outputs))]
        """Each output, in the form that `prover.opaque_region` takes."""
        self._check_as_strided()

    @property
    def name(self) -> str:
        return f"the region at {self.partition.place(self.region)}"

    def _value(self, which: int, pair: Pair) -> Any:
        return self.partition.values[which][pair[which]]

    def _written(self, which: int) -> list[int]:
        side = self.partition.sides[which]
        targets = (side.entries[position].writes for position in self.region.nodes[which])
        buffers = {side.buffers[operand] for operands in targets for operand in operands}
        inputs = enumerate(self.region.inputs)
        return [number for number, pair in inputs if side.buffers[pair[which]] in buffers]

    def _is_dead(self, which: int, number: int) -> bool:
        """True if, on one side, neither a later node nor the caller uses an input again."""
        side, nodes = self.partition.sides[which], self.region.nodes[which]
        buffer = side.buffers[self.region.inputs[number][which]]
        owners = self.partition.input_buffers[which].get(buffer, ())
        if any(owner not in self._graph_donated for owner in owners):
            return False
        outside = (p for p in reversed(side.touches[buffer]) if p not in self._inside[which])
        return next(outside, NONE) <= (nodes[0] if nodes else NONE)

    def _aliases(self, which: int, number: int) -> tuple[list[int], list[int]]:
        """The inputs, and the outputs, that share the storage of an output."""
        value = self._value(which, self.region.outputs[number])

        def sharing(pairs: list[Pair]) -> list[int]:
            others = enumerate(self._value(which, pair) for pair in pairs)
            return [i for i, v in others if is_strided(v) and storage_id(v) == storage_id(value)]

        return sharing(self.region.inputs), sharing(self.region.outputs)

    def _result(self, number: int) -> Any:
        values = [self._value(which, self.region.outputs[number]) for which in _SIDES]
        if not all(map(is_strided, values)):
            self.doubt = "it returns something other than a plain tensor"
            return values[0]
        aliases = [self._aliases(which, number) for which in _SIDES]
        if aliases[0] == aliases[1]:
            inputs = aliases[0][0]
            if not inputs:
                return values[0]
            base = self._value(0, self.region.inputs[inputs[0]])
            same = layout_key(base) == layout_key(values[0])
            return inputs[0] if same else (inputs[0], base, values[0])
        alone = [which for which in _SIDES if aliases[which] == ([], [number])]
        same_layout = layout_key(values[0]) == layout_key(values[1])
        if alone and same_layout and self._alias_is_unobservable(1 - alone[0], number):
            self.copied.add(number)
        else:
            self.doubt = "its output aliases other tensors, and a later node might observe that"
        return values[alone[0] if alone else 0]

    def _alias_is_unobservable(self, which: int, number: int) -> bool:
        """True if an output that is an alias on this side only can be treated as a new tensor."""
        pair = self.region.outputs[number]
        inputs, outputs = self._aliases(which, number)
        if len(inputs) == len(outputs) == 1 and inputs[0] in self.written[which]:
            dead = self._is_dead(1 - which, inputs[0])
            base = self._value(which, self.region.inputs[inputs[0]])
            if dead and layout_key(base) == layout_key(self._value(which, pair)):
                self.returned_in_input[which][number] = inputs[0]
                self.donated.add(inputs[0])
                return True
            return False
        for other, side in enumerate(self.partition.sides):
            writers = side.writers.get(side.buffers[pair[other]], ())
            if writers and writers[-1] > pair[other] and writers[-1] not in self._inside[other]:
                return False
        side = self.partition.sides[which]
        buffer = side.buffers[pair[which]]
        returned = side.touches[buffer].count(self.partition.output[which])
        return not returned or (returned == 1 and buffer not in self.partition.input_buffers[which])

    def _check_as_strided(self) -> None:
        for which, side in enumerate(self.partition.sides):
            if any("as_strided" in side.entries[p].op for p in self.region.nodes[which]):
                for value in (self._value(which, pair) for pair in self.region.inputs):
                    if is_strided(value) and not _fills_storage(value):
                        self.doubt = "it may reach memory outside its inputs"

    def is_self_contained(self) -> bool:
        """True if the marker describes the region, whatever the nodes around it do."""
        if self.copied or self.donated or self.doubt:
            return False
        for side, nodes in zip(self.partition.sides, self.region.nodes, strict=True):
            among = side.entries[nodes[0] : nodes[-1]] if nodes else []
            # Only the labels of torch's own functions and of operators have a dot.
            if any(entry.is_op and "." not in entry.op for entry in among):
                return False
        return True

    def subgraphs(self, depth: int = 0, stops: Collection[int] = ()) -> SubgraphPair:
        """The region with its producers up to `depth` edges away, leaving out those in `stops`."""
        partition = self.partition
        nodes = set(self._inside[0]), set(self._inside[1])
        inputs: list[Pair] = []
        queue = [(pair, 0) for pair in self.region.inputs]
        for pair, distance in queue:
            if pair in inputs or (pair[0] in nodes[0] and pair[1] in nodes[1]):
                continue
            several = isinstance(self._value(0, pair), SEVERAL)
            near = (distance < depth or several) and pair[0] not in stops
            if (near and self._is_plain_producer(pair)) or is_constant(partition, pair):
                nodes[0].add(pair[0])
                nodes[1].add(pair[1])
                queue += [(operand, distance + 1) for operand in partition.matching.operands(*pair)]
            else:
                inputs.append(pair)
        donated = {self.region.inputs[number] for number in self.donated}
        outputs = [
            SubgraphOutput(pair, i in self.copied) for i, pair in enumerate(self.region.outputs)
        ]
        return SubgraphPair(
            nodes, inputs, outputs, {i for i, p in enumerate(inputs) if p in donated}
        )

    def _is_plain_producer(self, pair: Pair) -> bool:
        """True for a matched node with no effects, whose operands and result are never written."""
        if not self.partition.matching.agree(pair):
            return False
        for side, position in zip(self.partition.sides, pair, strict=True):
            entry = side.entries[position]
            buffers = (side.buffers[p] for p in (position, *entry.operands))
            if not entry.is_op or entry.ordered or any(b in side.writers for b in buffers):
                return False
        operands = self.partition.matching.operands(*pair)
        several = (ends for ends in operands if isinstance(self._value(0, ends), SEVERAL))
        return all(map(self._is_plain_producer, several))


def _fills_storage(value: Any) -> bool:
    return str(value.numel() * value.element_size()) == str(value.untyped_storage().nbytes())

"""Number the values of a joined graph, so that two have one number only if they must be equal.

Two ranks' results can be equal by chance, as overflow flags usually are. A later graph that took
them for one input could never separate them.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from vkpass.ops.nodes import effects_of
from vkpass.ranks.builder import storages
from vkpass.values.snapshot import attribute
from vkpass.values.tensors import is_strided, same_bits


class Origins:
    def __init__(self, module: GraphModule, inputs: list[Hashable]) -> None:
        """`inputs` has a key for each placeholder, which it shares with those that it equals."""
        self._numbers: dict[Node, int] = {}
        self._last_write: dict[int, int] = {}
        self._constants: list[Tensor] = []
        known: dict[Hashable, int] = {}
        remaining = iter(inputs)
        for node in module.graph.nodes:
            does, key = effects_of(node), node
            if node.op == "placeholder":
                key = next(remaining)
            elif node.op == "get_attr":
                key = self._constant(attribute(module, node.target))
            elif not does.ordered:
                arguments = map_arg((node.args, node.kwargs), lambda n: f"%{self.of(n)}")
                key = node.target, repr(arguments)
            self._numbers[node] = number = known.setdefault((node.op, key), len(known))
            self._last_write |= dict.fromkeys(storages(does.writes), number)

    def of(self, node: Any) -> Hashable:
        """What the node holds after the writes so far. None if it is no node."""
        if not isinstance(node, Node):
            return None
        writes = (self._last_write[s] for s in storages([node]) if s in self._last_write)
        return self._numbers[node], *sorted(writes)

    def is_written(self, node: Node) -> bool:
        return not self._last_write.keys().isdisjoint(storages([node]))

    def _constant(self, value: Any) -> Hashable:
        if not is_strided(value):
            return getattr(value, "code", id(value))
        self._constants.append(value)
        alike = (c for c in self._constants if (c.shape, c.dtype) == (value.shape, value.dtype))
        return id(next(c for c in alike if c is value or same_bits(c, value)))

"""Dead-code removal that keeps every write."""

from dataclasses import dataclass
from typing import ClassVar

from torch.fx import Graph, Node

from vkpass.passes.support import effects
from vkpass.passes.support.base import Pass


@dataclass(frozen=True)
class Cleanup(Pass):
    """Remove unused nodes, but no write, launch, random draw, collective or unknown call."""

    removes_dead_code: ClassVar[bool] = True

    keep: tuple[str, ...] = ()
    """Ops with effects that their schemas hide, as "namespace.op" or "namespace.op.overload"."""

    def __post_init__(self) -> None:
        names = [self.keep] if isinstance(self.keep, str) else self.keep
        object.__setattr__(self, "keep", tuple(str(name).replace("::", ".") for name in names))

    def __call__(self, graph: Graph) -> None:
        for node in reversed(graph.nodes):
            if not node.users and effects.is_pure(node) and not self._keeps(node):
                graph.erase_node(node)

    def _keeps(self, node: Node) -> bool:
        op = effects.op_of(node)
        return op is not None and (str(op) in self.keep or str(op.overloadpacket) in self.keep)

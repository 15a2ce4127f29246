"""Turn raw Triton launches into the node that `torch.library.wrap_triton` makes."""

from dataclasses import dataclass

from torch.fx import Graph

from vkpass.compat.core import TRITON_MUTATION
from vkpass.compat.triton_nodes import raw_triton_launch
from vkpass.passes.support.base import Pass


@dataclass(frozen=True)
class WrapTriton(Pass):
    """Turn raw Triton launches into `wrap_triton` nodes.

    `Graph.eliminate_dead_code()` deletes those nodes. Use `cleanup`, or functionalize first.
    """

    def __call__(self, graph: Graph) -> None:
        for raw in [node for node in graph.nodes if node.target is raw_triton_launch]:
            with graph.inserting_before(raw):
                wrapped = graph.call_function(TRITON_MUTATION, raw.args, raw.kwargs)
            wrapped.meta.update(raw.meta)
            raw.replace_all_uses_with(wrapped)
            graph.erase_node(raw)

"""How the module that passes edit relates to the graph that is judged."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from vkpass.capture.calling import NamedPass
from vkpass.capture.edit import Edit
from vkpass.compat.module_code import added_code
from vkpass.values.snapshot import snapshot


class Form:
    """A traced graph is judged as the passes leave it. The stage `given` has a subclass."""

    visits_subgraphs = True
    """Each pass is also called on each subgraph, as in Inductor."""

    def judged(self, module: GraphModule) -> GraphModule:
        """The graph to take a snapshot of. Raises `InvalidGraph` or `Undecidable` if none."""
        return module

    def code(self, module: GraphModule) -> list[Any]:
        """What the module runs besides its graph."""
        return added_code(module)

    def call(self, member: NamedPass, module: GraphModule, is_inference: bool) -> GraphModule:
        return member.run(module, is_inference)

    def complete(self, edit: Edit, module: GraphModule) -> None:
        """Add what the pass did that the two graphs do not show."""

    def checkpoint(self, module: GraphModule) -> Callable[[GraphModule], GraphModule]:
        """A function from the last good snapshot to the module for the pass after a crash."""
        return snapshot

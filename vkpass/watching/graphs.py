"""One watched graph, with what is known about the compile and the call around it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from vkpass.capture.recording import Recorder
from vkpass.compat import pipeline
from vkpass.watching.inputs import CallInputs

Code = Callable[[list[Any]], Any]
"""Generated code. It may empty the list that it gets."""


def autocast_dtypes() -> dict[str, torch.dtype]:
    devices = (device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
    return {device: torch.get_autocast_dtype(device) for device in devices}


def under_autocast(dtypes: dict[str, torch.dtype]) -> ExitStack:
    """Enter autocast on these devices. On exit it is also put back on the others."""
    stack = ExitStack()
    for device in ("cpu", "cuda"):
        stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
    for device, dtype in dtypes.items():
        stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
    return stack


class Phase(Enum):
    """Where in the compile a graph is."""

    PRE_GRAD = "pre_grad"
    JOINT = "joint"
    FORWARD = "forward"
    BACKWARD = "backward"


@dataclass(eq=False)
class WatchedGraph:
    """One graph on its way through the passes."""

    phase: Phase
    recorder: Recorder
    parent: "WatchedGraph | None" = None
    """For a subgraph, the graph that calls it."""
    by_backend: bool = False
    """Its only edit is what the user's backend did before it called Inductor."""
    visible: frozenset[int] | None = None
    """The outputs whose layout and aliasing the caller sees. None for all."""
    donated: frozenset[int] = frozenset()
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    autocast: dict[str, torch.dtype] = field(default_factory=autocast_dtypes)
    own_random_stream: bool = field(default_factory=pipeline.draws_own_random)
    """Inductor draws random numbers with its own generator, and not as eager mode does."""
    call: CallInputs | None = None
    """Real inputs, by placeholder name."""
    code: Code | None = None
    """The code that Inductor generated from it."""
    compared: int | None = None
    """How many of the graph's outputs `code` gives, if not all."""

    def callers_autocast(self) -> ExitStack:
        """Enter the autocast that the graph was traced under. Later graphs have it compiled in."""
        return under_autocast(self.autocast if self.phase is Phase.PRE_GRAD else {})

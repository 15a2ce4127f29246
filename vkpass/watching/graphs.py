"""One watched graph, with what is known about the compile and the call around it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from vkpass.capture.recording import Recorder
from vkpass.compat import pipeline
from vkpass.watching.inputs import Call

Code = Callable[[list[Any]], Any]
"""Generated code. It may empty the list that it gets."""


def _autocast() -> dict[str, torch.dtype]:
    devices = (device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
    return {device: torch.get_autocast_dtype(device) for device in devices}


@dataclass(eq=False)
class WatchedGraph:
    """One graph on its way through the passes."""

    role: str
    """One of pre_grad, joint, forward and backward."""
    recorder: Recorder
    parent: "WatchedGraph | None" = None
    """For a subgraph, the graph that calls it."""
    visible: frozenset[int] | None = None
    """The outputs whose layout and aliasing the caller sees. None for all."""
    donated: frozenset[int] = frozenset()
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    autocast: dict[str, torch.dtype] = field(default_factory=_autocast)
    own_random_stream: bool = field(default_factory=pipeline.draws_own_random)
    call: Call | None = None
    """Real inputs, by placeholder name."""
    code: Code | None = None
    """What Inductor made of it in the end."""
    compared: int | None = None
    """How many of the graph's outputs `code` gives, if not all."""

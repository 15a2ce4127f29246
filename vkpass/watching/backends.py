"""What a user's backend does to Dynamo's graph before it gives that graph to Inductor."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from vkpass.capture.recording import Recorder
from vkpass.values.snapshot import placeholders
from vkpass.watching.graphs import Phase, WatchedGraph
from vkpass.watching.inputs import CallInputs, InputNames
from vkpass.watching.partitions import output_names


@dataclass
class Backend:
    """One call of a backend."""

    name: str
    recorder: Recorder
    compiled: Any = None
    """What Inductor made of the edited graph."""

    def handing_over(
        self, module: Any, inputs: Sequence[Any], names: InputNames
    ) -> WatchedGraph | None:
        """The edit as a graph to judge. None if there is none, or if `module` is only a piece."""
        recorder, first = self.recorder, self.recorder.first
        if recorder.edits or first is None or not isinstance(module, GraphModule):
            return None
        if any(len(part(first)) != len(part(module)) for part in (placeholders, output_names)):
            return None
        recorder.record_since(f"backend: {self.name}", module)
        if not recorder.edits:
            return None
        call = CallInputs.at_compile_time(recorder, inputs, names)
        return WatchedGraph(Phase.PRE_GRAD, recorder, by_backend=True, call=call)


_running: ContextVar[Backend | None] = ContextVar("vkpass_backend", default=None)
running = _running.get


def follow(call: Callable[[], Any], name: str, module: GraphModule) -> Any:
    backend = Backend(name, Recorder(module, Phase.PRE_GRAD.value))
    token = _running.set(backend)
    try:
        result = call()
    finally:
        _running.reset(token)
    # Another module inside a wrapper may be a piece, or take its inputs in another order.
    if result is not backend.compiled and not backend.recorder.follows(module):
        backend.recorder.edits.clear()
    return result

"""The stages that trace the whole model with `make_fx`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.capture.aten import AtenTrace, trace_aten
from vkpass.capture.calling import NamedPass, resolve_passes
from vkpass.capture.capturing import Capture
from vkpass.capture.invocation import tangents_for
from vkpass.capture.stage import Stage
from vkpass.compat import inductor
from vkpass.results import Results
from vkpass.values.snapshot import snapshot, subgraphs
from vkpass.values.tensors import copy_values, whole_storage


class Aten(Stage):
    """Aten ops, with mutation intact."""

    name = "aten"
    lowering: ClassVar[Sequence[str]] = ()
    """The shipped passes that run on the trace before the user's."""

    def trace(self, capture: Capture, cleanup: ExitStack) -> None:
        trace = _trace_model(capture)
        lowering = resolve_passes(self.lowering)
        for name, module in (("forward", trace.forward), ("backward", trace.backward)):
            if module is None:
                continue
            with inductor.hook_surroundings(trace.fake_mode), torch.no_grad():
                module = snapshot(module)  # a pass may write to constants, which are the user's
                for member in lowering:
                    module = _lower(module, member)
                capture.add_graph(module, name, sort=False)
        tensors = capture.runtime.copy(capture.example.values)
        capture.first_run(partial(_run_trace, trace, capture), tensors)


class Functional(Aten):
    """Aten ops, with mutation removed."""

    name = "functional"
    lowering = ("wrap-triton", "functionalize")


def _trace_model(capture: Capture) -> AtenTrace:
    """Also adds the globals that the model reads to the capture's inputs."""
    # Views of the user's own memory, so that the trace can tell which globals alias an input.
    tensors = copy_values(capture.example.values, lambda group: whole_storage(group[0]))
    with torch.set_grad_enabled(capture.backward):
        options = {"dynamic": capture.dynamic, "backward": capture.backward}
        trace = trace_aten(capture.invocation, tensors, capture.footprint, **options)
    if trace.state:
        capture.footprint.note_traced_state()
    capture.example = capture.example.with_state(trace.state, capture.runtime.declarations)
    return trace


def _lower(module: GraphModule, member: NamedPass) -> GraphModule:
    for path, subgraph in list(subgraphs(module)):
        setattr(module, path, _lower(subgraph, member))
    return member.run(module, True)


def _run_trace(trace: AtenTrace, capture: Capture, tensors: Sequence[Tensor]) -> Results:
    with torch.no_grad():
        outputs = list(capture.run_graph(capture.graphs[0], tensors))
        results = dict(zip(trace.labels, outputs, strict=False))
        if trace.backward is not None:
            tangents = tangents_for([results[label] for label in trace.differentiated])
            found = capture.run_graph(capture.graphs[1], [*outputs[len(results) :], *tangents])
            results.update(zip(trace.gradient_labels, found, strict=False))
    return results

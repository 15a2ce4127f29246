"""`trace`, and the capture that every check of passes starts with."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.fx import GraphModule

from vkpass import kernels
from vkpass.capture.calling import resolve_passes
from vkpass.capture.capturing import Capture, capture
from vkpass.capture.invocation import Invocation
from vkpass.capture.signature import with_models_signature
from vkpass.judging import peers
from vkpass.numeric.running.subjects import PlainRuntime
from vkpass.options import Options
from vkpass.results import UsageError
from vkpass.values.seeds import random_state_kept


@contextmanager
def captured(
    model: Any,
    args: Sequence[Any],
    passes: Any,
    options: Options,
    *,
    kwargs: Mapping[str, Any] | None = None,
    one_graph: bool = False,
) -> Iterator[Capture]:
    """The model's graphs before and after each pass, not yet judged."""
    invocation, members = Invocation(model, args, kwargs), resolve_passes(passes)
    example, runtime = invocation.example(options.declarations), PlainRuntime(options.declarations)
    flags = {"dynamic": options.dynamic, "backward": options.backward, "one_graph": one_graph}
    with (
        random_state_kept(),
        kernels.cpu_triton(),
        peers.muted(),
        capture(invocation, example, members, runtime, stage=options.stage, **flags) as result,
    ):
        yield result


def trace(
    model: Any,
    args: Sequence[Any],
    *,
    kwargs: Mapping[str, Any] | None = None,
    stage: str | None = None,
    dynamic: bool = False,
) -> GraphModule:
    """The graph that the first pass would get. A graph break is an error that names it.

    At `aten` and `functional` it is called as the model is. At Inductor's stages it takes the
    flat inputs that Dynamo chose: sizes, parameters and arguments, in the order of first use.
    """
    options = Options.checked(model=model, stage=stage, dynamic=dynamic)
    with captured(model, args, (), options, kwargs=kwargs, one_graph=True) as result:
        if len(result.graphs) != 1:
            raise UsageError(f"the model makes {len(result.graphs)} graphs at {stage}, not one")
        module = result.graphs[0].history.untouched
    if options.stage.traces and not options.stage.uses_dynamo:
        return with_models_signature(module, result.invocation, result.example.values)
    return GraphModule(module, module.graph)

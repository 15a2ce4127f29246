"""The two graphs that `check_triton` runs: as `make_fx` traces it, and as AOTAutograd leaves it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from functorch.compile import aot_function, make_boxed_func  # type: ignore[import-untyped]
from torch.fx import GraphModule

from vkpass.compat.core import no_dispatch_modes
from vkpass.compat.tracing import trace_real


def traced(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> GraphModule:
    """Trace on real tensors, so that a launcher may look at their values and addresses."""
    module = trace_real(function, tensors)
    # The graph holds the result of `item` as a constant. The unused call would break fake tracing.
    read_item = torch.ops.aten._local_scalar_dense.default
    for node in module.graph.find_nodes(op="call_function", target=read_item):
        if not node.users:
            module.graph.erase_node(node)
    module.recompile()
    return module


def functionalized(module: GraphModule, tensors: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """A function that runs the functional form of the graph, and then updates the inputs."""
    running = False

    def compiler(graph: GraphModule, _: Any) -> Any:
        return make_boxed_func(lambda *inputs: graph(*inputs) if running else _stop())

    # Fake tracing refuses real tensors from outside the arguments, so make them inputs.
    held = _outside_tensors(module)

    def lifted(constants: dict[str, torch.Tensor], *inputs: torch.Tensor) -> Any:
        return torch.func.functional_call(module, constants, inputs)

    function = aot_function(lifted, compiler, keep_inference_input_mutations=True)
    # The first call compiles. Stop it there, as the caller runs the graph under its own mode.
    with suppress(_Compiled), torch.no_grad(), no_dispatch_modes():
        function(held, *tensors)
    running = True
    return partial(function, held)


def _outside_tensors(module: GraphModule) -> dict[str, torch.Tensor]:
    literal = torch.ops.aten.lift_fresh_copy.default
    nodes = module.graph.find_nodes(op="get_attr")
    names = [str(n.target) for n in nodes if any(user.target is not literal for user in n.users)]
    values = {name: getattr(module, name) for name in names}
    return {name: v.detach() for name, v in values.items() if isinstance(v, torch.Tensor)}


class _Compiled(Exception):
    pass


def _stop() -> None:
    raise _Compiled

"""The private settings of deterministic mode, and patches for activation checkpointing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.utils.checkpoint
from torch.fx import GraphModule

from vkpass.compat import patched, require
from vkpass.compat.core import TracingContext
from vkpass.compat.inductor import AOT_AUTOGRAD, COMPILE_FX, autograd_config, config, decompositions

COMPILER_SWITCHES = (
    (config, "deterministic", True),
    # On a GPU, checkpointed dropout otherwise draws from a generator that no seed resets.
    (autograd_config, "graphsafe_rng_functionalization", False),
)
"""The owner, name and deterministic value of each of the compiler's settings."""


def set_switch(owner: Any, name: str, value: bool) -> None:
    """Set a flag, also after torch's own test tools have frozen those of `torch.backends`."""
    with require("torch.backends:__allow_nonbracketed_mutation")():
        setattr(owner, name, value)


def in_backward_pass() -> bool:
    return require("torch._C:_current_graph_task_id")() != -1


@contextmanager
def without_recomputation() -> Iterator[list[bool]]:
    """Turn each checkpoint into a plain call.

    The yielded list records, for each checkpoint, whether it was reentrant. Users import
    `checkpoint` by name, so this patches the names that it looks up on each call.
    """
    reentrant: list[bool] = []

    def keep_activations(*args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        reentrant.append(False)
        return nullcontext()

    def call_plainly(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        reentrant.append(True)
        return function(*args)

    require("torch.utils.checkpoint:_checkpoint_hook")
    with (
        patched(torch.utils.checkpoint, "_checkpoint_hook", keep_activations),
        patched(torch.utils.checkpoint.CheckpointFunction, "apply", staticmethod(call_plainly)),
    ):
        yield reentrant


def inductor_with_extra_outputs(
    prepare: Callable[[GraphModule], Callable[[Any], Any]],
) -> Callable[..., Any]:
    """An Inductor backend that first calls `prepare` on each forward and backward ATen graph.

    `prepare` may add outputs. It returns a function that removes them from the results again.
    """

    def compiler(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        results: Any = module.graph.output_node().args[0]
        finish = prepare(module)
        compiled = require(f"{COMPILE_FX}:compile_fx_inner")(module, inputs)
        context = TracingContext.try_get()
        # AOTAutograd takes the backward graph's input layouts from these strides.
        if context and context.output_strides:
            del context.output_strides[len(results) :]
        return lambda *values: finish(compiled(list(values)))

    return require("torch._dynamo.backends.common:aot_autograd")(
        fw_compiler=require(f"{AOT_AUTOGRAD}:make_boxed_compiler")(compiler),
        decompositions=decompositions(),
    )


def checkpoint_wrapper() -> Any:
    """The function with which `torch.distributed` applies checkpointing to a module."""
    return require("torch.distributed.algorithms._checkpoint.checkpoint_wrapper:checkpoint_wrapper")

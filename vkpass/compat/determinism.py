"""The switches of deterministic mode, and activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.utils.checkpoint

from vkpass.compat import patched, private


def compiler_switches() -> list[tuple[Any, str, bool]]:
    """The owner, name and deterministic value of each of the compiler's settings."""
    return [
        (private("torch._inductor.config"), "deterministic", True),
        # On a GPU, checkpointed dropout otherwise draws from a generator that no seed resets.
        (private("torch._functorch.config"), "graphsafe_rng_functionalization", False),
    ]


def set_switch(owner: Any, name: str, value: bool) -> None:
    """Set a flag, also after torch's own test tools have frozen those of `torch.backends`."""
    with private("torch.backends:__allow_nonbracketed_mutation")():
        setattr(owner, name, value)


@contextmanager
def without_recomputation(on_checkpoint: Callable[[], None]) -> Iterator[None]:
    """Make each checkpoint a plain call that keeps its activations, and announce it.

    `checkpoint` is usually imported by name, so this patches what it looks up on each call.
    """

    def keep_activations(*args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        on_checkpoint()
        return nullcontext()

    def call_plainly(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        on_checkpoint()
        return function(*args)

    private("torch.utils.checkpoint:_checkpoint_hook")
    with (
        patched(torch.utils.checkpoint, "_checkpoint_hook", keep_activations),
        patched(torch.utils.checkpoint.CheckpointFunction, "apply", staticmethod(call_plainly)),
    ):
        yield

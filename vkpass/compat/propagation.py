"""Running ops on the fake tensors of a finished trace, and leaving that trace as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from vkpass.compat import patched, private


@contextmanager
def replaying(fake_mode: Any) -> Iterator[None]:
    """Inside, ops give fake results, and add no guard or pending symbol to the `ShapeEnv`."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(fake_mode)
        log = private("torch._subclasses.fake_tensor:log")  # it prints a traceback for each error
        stack.enter_context(patched(log, "disabled", True))
        if (shape_env := fake_mode.shape_env) is not None:
            stack.enter_context(private("torch._dispatch.python:enable_python_dispatcher")())
            stack.enter_context(shape_env.suppress_guards())
            stack.enter_context(shape_env.ignore_fresh_unbacked_symbols())
        yield

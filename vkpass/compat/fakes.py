"""Fake tensors: running ops on them, out of sight of other modes."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from vkpass.compat import patched, require
from vkpass.compat.core import FakeTensorMode, no_dispatch_modes
from vkpass.compat.shapes import PrivateShapes

no_autocast = require("torch._C:_DisableAutocast")
python_dispatcher = require("torch._dispatch.python:enable_python_dispatcher")
_fake_log = logging.getLogger("torch._subclasses.fake_tensor")
is_wrapper_subclass = require("torch.utils._python_dispatch:is_traceable_wrapper_subclass")
no_python_dispatcher = require("torch._dispatch.python:no_python_dispatcher")
_python_dispatcher = require("torch._dispatch.python:enable_python_dispatcher")
_no_autocast = require("torch._C:_DisableAutocast")


def fake_mode_for(shapes: PrivateShapes) -> Any:
    """A mode that runs no kernel. Its cache is off, as that forgets which results are aliases."""
    mode = FakeTensorMode(
        shape_env=shapes.env, allow_fallback_kernels=False, allow_non_fake_inputs=True
    )
    mode.cache_enabled = False
    return mode


@contextmanager
def faking(mode: Any, symbolic: bool) -> Iterator[None]:
    """Run ops on fake tensors, out of sight of other modes, and without logging their errors."""
    with (
        no_dispatch_modes(),
        patched(_fake_log, "disabled", True),
        torch.no_grad(),
        mode,
        python_dispatcher() if symbolic else nullcontext(),
    ):
        yield


@contextmanager
def inferring(fake_mode: Any) -> Iterator[None]:
    """Run ops on fake tensors as a tracer does, but record nothing and add no guard."""
    shapes = fake_mode.shape_env
    with (
        no_dispatch_modes(),
        _no_autocast(),
        torch.no_grad(),
        fake_mode,
        _python_dispatcher() if shapes else nullcontext(),
        shapes.suppress_guards() if shapes else nullcontext(),
    ):
        yield


@contextmanager
def replaying(fake_mode: Any) -> Iterator[None]:
    """Inside, ops give fake results, and add no guard or pending symbol to the `ShapeEnv`."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(fake_mode)
        log = require("torch._subclasses.fake_tensor:log")  # it prints a traceback for each error
        stack.enter_context(patched(log, "disabled", True))
        if (shape_env := fake_mode.shape_env) is not None:
            stack.enter_context(require("torch._dispatch.python:enable_python_dispatcher")())
            stack.enter_context(shape_env.suppress_guards())
            stack.enter_context(shape_env.ignore_fresh_unbacked_symbols())
        yield

"""Fake tensors, and the context in which vkpass runs ops on them."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from vkpass.compat import patched, require
from vkpass.compat.core import FakeTensor, FakeTensorMode, no_dispatch_modes
from vkpass.compat.shapes import PrivateShapes

FAKE_TENSOR_LOG = logging.getLogger("torch._subclasses.fake_tensor")
detect_fake_mode = require("torch._guards:detect_fake_mode")
is_wrapper_subclass = require("torch.utils._python_dispatch:is_traceable_wrapper_subclass")
no_autocast = require("torch._C:_DisableAutocast")
no_python_dispatcher = require("torch._dispatch.python:no_python_dispatcher")
_python_dispatcher = require("torch._dispatch.python:enable_python_dispatcher")


def fake_mode_for(shapes: PrivateShapes) -> Any:
    """A fake mode that runs no real kernel. Its cache is off, as cached results lose aliasing."""
    mode = FakeTensorMode(
        shape_env=shapes.env, allow_fallback_kernels=False, allow_non_fake_inputs=True
    )
    mode.cache_enabled = False
    return mode


def static_fake_mode() -> Any:
    """The same for sizes that are plain numbers. Reading a value raises."""
    mode = FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
    mode.cache_enabled = False
    return mode


def fake_over(
    mode: Any, storage: Any, offset: int, sizes: Any, strides: Any, dtype: Any, device: Any
) -> Any:
    """A fake tensor over a meta storage. This is many times quicker than an op in `mode`."""
    with torch._C._DisableTorchDispatch(), no_python_dispatcher():
        meta = torch.empty(0, dtype=dtype, device="meta").set_(storage, offset, sizes, strides)
    return FakeTensor(mode, meta, device)


@contextmanager
def faking(mode: Any, *, symbolic: bool = True, add_guards: bool = False) -> Iterator[None]:
    """Run ops in a fake mode, with other dispatch modes, autograd and error logging turned off.

    The mode's `ShapeEnv` may be the user's, so it gains no guard or pending symbol unless
    `add_guards` is set. If all sizes are static, `symbolic=False` skips the Python dispatcher.
    """
    shape_env = mode.shape_env
    with (
        no_dispatch_modes(),
        patched(FAKE_TENSOR_LOG, "disabled", True),
        torch.no_grad(),
        mode,
        ExitStack() as stack,
    ):
        if shape_env is not None and symbolic:
            stack.enter_context(_python_dispatcher())
        if shape_env is not None and not add_guards:
            stack.enter_context(shape_env.suppress_guards())
            stack.enter_context(shape_env.ignore_fresh_unbacked_symbols())
        yield

"""The private names that are needed to watch a call on fake tensors."""

from typing import Any

from vkpass.compat import private

is_wrapper_subclass = private("torch.utils._python_dispatch:is_traceable_wrapper_subclass")
no_python_dispatcher = private("torch._dispatch.python:no_python_dispatcher")


def has_hooks(module: Any) -> bool:
    """True if calling the module runs a hook, its own or a global one."""
    shared = private("torch.nn.modules.module")
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or shared._global_forward_hooks or shared._global_forward_pre_hooks)

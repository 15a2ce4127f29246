"""The private side of `torch.library.custom_op`."""

import inspect
from typing import Any

from vkpass.compat import private

_CustomOpDef = private("torch._library.custom_ops:CustomOpDef")


def overload_of(op: Any) -> Any:
    """The operator behind the result of `custom_op` or `triton_op`; anything else as it is."""
    return op._opoverload if isinstance(op, _CustomOpDef) else op


def python_kernels(op: Any) -> list[Any]:
    """The functions behind an op that was made with `custom_op`. Other ops do not show theirs."""
    definition = private("torch._library.custom_ops:OPDEFS").get(op.name())
    return [] if definition is None else [definition._init_fn, *_registered_kernels(definition)]


def _registered_kernels(definition: Any) -> list[Any]:
    """torch wraps each kernel in a function that holds it as `fn`."""
    wrappers = map(inspect.unwrap, definition._backend_fns.values())
    return [inspect.getclosurevars(wrapper).nonlocals.get("fn") for wrapper in wrappers]

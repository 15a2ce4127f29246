"""The Python function behind a custom op."""

import inspect
from typing import Any

from vkpass.compat import private


def body_of_custom_op(op: Any) -> Any:
    """The function that `custom_op` or `triton_op` was applied to. None for anything else."""
    if not isinstance(op, private("torch._library.custom_ops:CustomOpDef")):
        return None
    if op._init_fn.__module__ == "torch._library.triton":  # a closure over the user's function
        return inspect.getclosurevars(op._init_fn).nonlocals["fn"]
    return op._init_fn

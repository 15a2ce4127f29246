"""The private side of `torch.library.custom_op`."""

from typing import Any

from vkpass.compat import private

_CustomOpDef = private("torch._library.custom_ops:CustomOpDef")


def overload_of(op: Any) -> Any:
    """The operator behind the result of `custom_op` or `triton_op`; anything else as it is."""
    return op._opoverload if isinstance(op, _CustomOpDef) else op

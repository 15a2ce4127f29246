"""Private attributes of the ops that `torch.library.custom_op` defines."""

import inspect
import sys
from typing import Any

from torch.library import CustomOpDef

from vkpass.compat import require
from vkpass.compat.core import schema_of

DEFINITIONS = require("torch._library.custom_ops:OPDEFS")
"""The `CustomOpDef` of each op, by its qualified name."""
_INDUCTORS_PRIMS = "torch._inductor.inductor_prims"
_HOMES = {"quantized_decomposed": "torch.ao.quantization.fx._decomposed"}


def overload_of(op: Any) -> Any:
    """The overload behind a `custom_op` or `triton_op`. Any other value is returned unchanged."""
    return op._opoverload if isinstance(op, CustomOpDef) else op


def qualified_name(op: Any) -> str | None:
    """The "namespace::name" of the result of `custom_op`, or None for anything else."""
    return op._qualname if isinstance(op, CustomOpDef) else None


def python_kernels(op: Any) -> list[Any]:
    """The Python kernels of an op that was defined with `custom_op`. Empty for other ops."""
    definition = DEFINITIONS.get(op.name())
    if definition is None:
        return []
    wrappers = map(inspect.unwrap, definition._backend_fns.values())  # Each holds a kernel as `fn`.
    return [definition._init_fn, *(inspect.getclosurevars(w).nonlocals.get("fn") for w in wrappers)]


def body_of_custom_op(op: Any) -> Any:
    """The function that `custom_op` or `triton_op` was applied to. None for anything else."""
    if not isinstance(op, CustomOpDef):
        return None
    if op._init_fn.__module__ == "torch._library.triton":  # a closure over the user's function
        return inspect.getclosurevars(op._init_fn).nonlocals["fn"]
    return op._init_fn


def home_in_torch(op: Any) -> str | None:
    """The module that defines one of torch's own ops, if `import torch` does not load it."""
    if op.namespace != "prims":
        return _HOMES.get(op.namespace)
    is_inductors = any(op is prim for prim in vars(require(_INDUCTORS_PRIMS)).values())
    return _INDUCTORS_PRIMS if is_inductors else None


def defining_module(op: Any) -> str | None:
    """The name of the module that registers a custom op, or None if torch did not record it."""
    if home := home_in_torch(op):
        return home
    definition = DEFINITIONS.get(schema_of(op).name)
    if definition is not None:
        return definition._init_fn.__module__
    fake = require("torch._library.simple_registry:singleton").find(op.name()).fake_impl.kernel
    file = fake.source.rpartition(":")[0] if fake else ""
    modules = list(sys.modules.items())
    return next((n for n, m in modules if getattr(m, "__dict__", {}).get("__file__") == file), None)

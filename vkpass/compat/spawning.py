"""What torch keeps in a process, and a spawned worker must be given: settings and custom ops."""

from collections.abc import Collection
from importlib import import_module
from typing import Any

import torch

from vkpass.compat import require
from vkpass.compat.core import OpOverloadPacket
from vkpass.compat.custom_ops import defining_module
from vkpass.compat.inductor_config import changed_inductor_settings

_CUSTOM_OPS = "torch._library.custom_ops"
_OP_FUNCTIONS = ("_abstract_fn", "_backward_fn", "_setup_context_fn")


def torch_settings() -> dict[str, Any]:
    return {
        "inductor": changed_inductor_settings(),
        "libraries": sorted(torch.ops.loaded_libraries),
        "dtype": torch.get_default_dtype(),
        "device": torch.get_default_device(),
        "gpu": torch.cuda.current_device() if torch.cuda.is_initialized() else None,
        "gradients": torch.is_grad_enabled(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "only_warn": torch.is_deterministic_algorithms_warn_only_enabled(),
        "precision": torch.get_float32_matmul_precision(),
        "cudnn_tf32": torch.backends.cudnn.allow_tf32,
    }


def apply_torch_settings(settings: dict[str, Any]) -> None:
    """This changes the process for good."""
    for name, value in settings["inductor"].items():
        setattr(require("torch._inductor.config"), name, value)
    for library in settings["libraries"]:
        torch.ops.load_library(library)
    torch.set_default_dtype(settings["dtype"])
    if settings["device"].type != "cpu":
        torch.set_default_device(settings["device"])
    if settings["gpu"] is not None:
        torch.cuda.set_device(settings["gpu"])
    torch.set_grad_enabled(settings["gradients"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=settings["only_warn"])
    torch.set_float32_matmul_precision(settings["precision"])
    torch.backends.cudnn.allow_tf32 = settings["cudnn_tf32"]


def custom_ops_from(modules: Collection[str]) -> list[Any]:
    """The results of `torch.library.custom_op` whose functions are in `modules`."""
    definitions = list(require(f"{_CUSTOM_OPS}:OPDEFS").values())
    return [op for op in definitions if getattr(op._init_fn, "__module__", None) in modules]


def reduce_op(value: Any) -> Any:
    """How to pickle an op, or None for any other value."""
    if isinstance(value, require(f"{_CUSTOM_OPS}:CustomOpDef")):
        return _reduce_definition(value)
    if isinstance(value, require("torch._ops:_OpNamespace")):
        return _named, (value.name, None)
    if isinstance(value, OpOverloadPacket):
        return _named, (str(value), None)
    if isinstance(value, require("torch._ops:OpOverload")):
        return _named, (str(value), None if value.namespace == "aten" else defining_module(value))
    return None


def _named(path: str, module: str | None) -> Any:
    if module:
        import_module(module)
    return require(f"torch:ops.{path}")


def _reduce_definition(op: Any) -> Any:
    body = op._init_fn
    if body.__module__ != "__main__" and "<locals>" not in body.__qualname__:
        return _imported_definition, (op._qualname, body.__module__)
    if len(op._backend_fns) != 1:
        raise TypeError(f"{op._qualname} cannot be imported, and has several kernels")
    arguments = op._namespace, op._name, op._schema, body
    functions = {name: getattr(op, name) for name in _OP_FUNCTIONS}
    return _new_definition, (arguments, next(iter(op._backend_fns)), functions)


def _imported_definition(name: str, module: str) -> Any:
    import_module(module)
    return require(f"{_CUSTOM_OPS}:OPDEFS")[name]


def _new_definition(arguments: tuple[Any, ...], device: str | None, functions: Any) -> Any:
    namespace, name, _, body = arguments
    if (op := require(f"{_CUSTOM_OPS}:OPDEFS").get(f"{namespace}::{name}")) is None:
        op = require(f"{_CUSTOM_OPS}:CustomOpDef")(*arguments)
        op.register_kernel(device)(body)
        vars(op).update(functions)
        _KEPT.append(op)
    return op


_KEPT: list[Any] = []
"""torch holds a definition weakly, and unregisters its op once it is gone."""

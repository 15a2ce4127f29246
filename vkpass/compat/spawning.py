"""Carries torch's per-process state, its settings and custom ops, into a spawned worker."""

from collections.abc import Collection
from importlib import import_module
from typing import Any

import torch
from torch.library import CustomOpDef

from vkpass.compat import require
from vkpass.compat.core import OpNamespace, OpOverload, OpOverloadPacket
from vkpass.compat.custom_ops import DEFINITIONS, defining_module
from vkpass.compat.global_settings import THREADS, read_settings, write_settings
from vkpass.compat.inductor_config import changed_inductor_settings, set_inductor_settings

_OP_FUNCTIONS = ("_abstract_fn", "_backward_fn", "_setup_context_fn")


def torch_settings() -> dict[str, Any]:
    """The process's settings, except the number of threads, which each worker sets itself."""
    return {
        "torch": {name: value for name, value in read_settings().items() if name != THREADS},
        "inductor": changed_inductor_settings(),
        "libraries": sorted(torch.ops.loaded_libraries),
        "gpu": torch.cuda.current_device() if torch.cuda.is_initialized() else None,
    }


def apply_torch_settings(settings: dict[str, Any]) -> None:
    """Apply the result of `torch_settings` for the rest of this process's life."""
    set_inductor_settings(settings["inductor"])
    for library in settings["libraries"]:
        torch.ops.load_library(library)
    if settings["gpu"] is not None:
        torch.cuda.set_device(settings["gpu"])
    write_settings(settings["torch"])


def custom_ops_from(modules: Collection[str]) -> list[Any]:
    """The results of `torch.library.custom_op` whose functions are in `modules`."""
    definitions = list(DEFINITIONS.values())
    return [op for op in definitions if getattr(op._init_fn, "__module__", None) in modules]


def reduce_op(value: Any) -> Any:
    """How to pickle an op, or None for any other value."""
    if isinstance(value, CustomOpDef):
        return _reduce_definition(value)
    if isinstance(value, OpNamespace):
        return _named, (value.name, None)
    if isinstance(value, OpOverloadPacket):
        return _named, (str(value), None)
    if isinstance(value, OpOverload):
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
    return DEFINITIONS[name]


def _new_definition(arguments: tuple[Any, ...], device: str | None, functions: Any) -> Any:
    namespace, name, _, body = arguments
    if (op := DEFINITIONS.get(f"{namespace}::{name}")) is None:
        op = CustomOpDef(*arguments)
        op.register_kernel(device)(body)
        vars(op).update(functions)
        _KEPT.append(op)
    return op


_KEPT: list[Any] = []
"""Keeps definitions alive. torch unregisters an op when its definition is garbage collected."""

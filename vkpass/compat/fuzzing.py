"""What a search needs of torch: a compile without Dynamo, the known ops, and the settings."""

import ast
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule

from vkpass.compat import inductor, private
from vkpass.compat.case_settings import current_settings
from vkpass.compat.core import schema_of


@contextmanager
def compile_without_dynamo(
    module: GraphModule,
    _model: Any,
    *,
    backend: Callable[..., Any],
    **_: Any,
) -> Iterator[Callable[..., Any]]:
    """Like `inductor.private_compile`, for a model whose Dynamo graph would be `module`."""
    compiled: list[Callable[..., Any]] = []

    def call(*inputs: torch.Tensor) -> Any:
        if not compiled:
            with torch.fx.traceback.preserve_node_meta():
                compiled.append(backend(module, list(inputs)))
        return compiled[0](*inputs)

    autograd_config = private("torch._functorch.config")
    with ExitStack() as stack:
        stack.enter_context(inductor.config.patch(inductor._INDUCTOR_SETTINGS))
        stack.enter_context(autograd_config.patch(inductor._AUTOGRAD_SETTINGS))
        yield call


def changed_inductor_settings() -> dict[str, Any]:
    """The settings that differ from their defaults and can be written as literals."""
    changed, current = {}, current_settings()
    for name, entry in sorted(inductor.config._config.items()):
        if entry.alias is None and not name.startswith("_"):
            value = current[name]
            if is_literal(value) and value != entry.default:
                changed[name] = value
    return changed


def is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, TypeError):
        return False


def operators_in(namespace: str) -> list[Any]:
    found = []
    for full in sorted(torch._C._dispatch_get_all_op_names()):
        if full.startswith(f"{namespace}::"):
            name, _, overload = full.partition("::")[2].partition(".")
            packet = getattr(getattr(torch.ops, namespace), name)
            found.append(getattr(packet, overload or "default"))
    return found


def namespace_of(value: Any) -> str | None:
    """The namespace of a `custom_op`, an overload, a packet or a member of `torch.ops`."""
    kind = type(value)
    if issubclass(kind, torch.library.CustomOpDef):
        return value._namespace
    if issubclass(kind, private("torch._ops:OpOverload")):
        return value.namespace
    if issubclass(kind, private("torch._ops:OpOverloadPacket")):
        return value._qualified_op_name.partition("::")[0]
    return value.name if issubclass(kind, private("torch._ops:_OpNamespace")) else None


def defining_module(op: Any) -> str | None:
    """The module whose import registers a custom op, as far as torch remembers."""
    definition = private("torch._library.custom_ops:OPDEFS").get(schema_of(op).name)
    if definition is not None:
        return definition._init_fn.__module__
    fake = private("torch._library.simple_registry:singleton").find(op.name()).fake_impl.kernel
    file = fake.source.rpartition(":")[0] if fake else ""
    modules = list(sys.modules.items())
    return next((n for n, m in modules if getattr(m, "__dict__", {}).get("__file__") == file), None)

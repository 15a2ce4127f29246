"""Patches that intercept pass managers and their passes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.fx.passes import pass_manager
from torch.fx.passes.infra.pass_manager import PassManager

from vkpass.compat import around, patched

FX_MANAGERS: tuple[type[Any], ...] = (PassManager, pass_manager.PassManager)


def calls_routed(kind: type, route: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send each call of an instance of `kind` to `route(call, instance, *args, **kwargs)`."""
    return around(kind, "__call__", route)


def passes_replaced(manager: Any, replace: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Put `replace(member)` in place of each member of `manager.passes`, inside the block."""
    if isinstance(manager, FX_MANAGERS) and not manager._validated:
        # Ordering constraints refer to the real members, so solve them first.
        (getattr(manager, "solve_constraints", None) or manager.validate)()
    return patched(manager, "passes", list(map(replace, manager.passes)))

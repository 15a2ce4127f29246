"""Random draws that a backward pass makes while it recomputes the forward pass.

A library's own checkpoint cannot be switched off for a comparison. But it is right only if each
draw that it repeats starts from the state that the generator had in the forward pass.
"""

import inspect
import traceback
from typing import Any

import torch

from vkpass.checks.calls import users_line
from vkpass.compat.core import TorchDispatchMode, no_dispatch_modes
from vkpass.compat.determinism import in_backward_pass
from vkpass.ops.effects import draws_random
from vkpass.values.seeds import default_generators


class RecomputedDraws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._forward: dict[Any, set[bytes]] = {}
        self.fresh: list[tuple[str, str | None]] = []
        """The op and source line of each repeated draw that gave new numbers."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if draws_random(op, args, kwargs):
            state = _state(kwargs.get("generator"), _is_on_cpu(args, kwargs))
            if not in_backward_pass():
                self._forward.setdefault(op, set()).add(state)
            # Only a recomputation needs autograd here. Stochastic rounding, for one, does not.
            elif torch.is_grad_enabled() and state not in self._forward.get(op, {state}):
                source = users_line(traceback.walk_stack(inspect.currentframe()))
                self.fresh.append((str(op), source))
        return op(*args, **kwargs)


def _is_on_cpu(args: Any, kwargs: Any) -> bool:
    operand = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
    device = kwargs.get("device") or ("cpu" if operand is None else operand.device)
    return torch.device(device).type == "cpu"


def _state(generator: torch.Generator | None, on_cpu: bool) -> bytes:
    defaults = (g for g in default_generators() if (g.device.type == "cpu") == on_cpu)
    with no_dispatch_modes():
        states = (g.get_state() for g in ([generator] if generator else defaults))
        return b"".join(state.numpy().tobytes() for state in states)

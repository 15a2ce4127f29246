"""Checks that a checkpoint recomputes what the forward pass computed.

A library's own checkpointing cannot be switched off for a comparison, so its draws are checked
instead. Each repeated draw must start from the generator state that it had in the forward pass.
"""

import inspect
import traceback
from typing import Any

import torch

from vkpass.checks.calls import users_line
from vkpass.compat.core import TorchDispatchMode, no_dispatch_modes
from vkpass.compat.determinism import in_backward_pass
from vkpass.numeric.comparing.criteria import Elementwise, Tolerance
from vkpass.numeric.elements import as_real
from vkpass.ops.effects import draws_random
from vkpass.results import Results
from vkpass.values.seeds import default_generators


class ReorderedSums(Elementwise):
    """A reentrant checkpoint runs its own backward pass, which adds terms in another order."""

    def __init__(self, gradients: Results) -> None:
        self._largest = max(map(_peak, gradients.values()), default=0.0)

    def unequal(self, expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        epsilon = max(torch.finfo(expected.dtype).eps, 1e-6)
        # A gradient that should be zero is pure rounding error, on the scale of the others.
        allowed = epsilon * (8 * _peak(expected) + 2 * self._largest)
        return Tolerance(atol=allowed).unequal(expected, actual)


def _peak(tensor: torch.Tensor) -> float:
    return float(as_real(tensor).abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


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
            # Grad mode tells a recomputation from other draws, such as stochastic rounding.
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

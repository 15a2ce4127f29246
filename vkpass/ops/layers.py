"""The modules that `call_module` nodes name."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from vkpass.compat.core import FakeTensor, no_dispatch_modes
from vkpass.compat.module_code import has_hooks


class Wrapper(nn.Module):
    """How a flat graph calls one of the user's layers."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer


class OnFiniteValues(Wrapper):
    """For an observer. It sees only calibration data, so it is right to reject a NaN."""

    def forward(self, x: Tensor) -> Any:
        # A search for thresholds would spend most of its runs inside a library's histogram.
        is_stock = type(self.layer).__module__.startswith(("torch.", "torchao."))
        if isinstance(x, FakeTensor):
            return x
        with no_dispatch_modes() if is_stock else nullcontext():
            return self.layer(x) if x.isfinite().all() else x


class WithWeights(Wrapper):
    """Calls a layer with some of its weights replaced by its first argument."""

    def __init__(self, layer: nn.Module, paths: Sequence[str]) -> None:
        super().__init__(layer)
        self.paths = paths

    def forward(self, weights: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.paths, weights, strict=True))
        return functional_call(self.layer, given, args, kwargs, tie_weights=False)


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters, module.named_buffers
    return {path: tensor for each in named for path, tensor in each(remove_duplicate=False)}


def layer_in(module: nn.Module) -> nn.Module:
    return module.layer if isinstance(module, Wrapper) else module


def runs_only_torch(module: nn.Module) -> bool:
    """True if it consists of torch's own layers, with no hook and no replaced method."""
    return all(
        type(each).__module__.startswith("torch.nn.modules.")
        and not has_hooks(each)
        and not any(callable(getattr(type(each), name, None)) for name in vars(each))
        for each in layer_in(module).modules()
    )

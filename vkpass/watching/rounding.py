"""How far generated code may be from eager mode.

Inductor keeps intermediate values in float32, sums in another order and uses a GPU's approximate
functions. So the float64 method judges only the elements that these do not explain.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.numeric.comparing.comparison import PEAK_FACTOR, ROW_FACTOR
from vkpass.numeric.comparing.criteria import Criterion, ResultPair
from vkpass.numeric.comparing.float64 import Float64Method, NativeRounding
from vkpass.numeric.comparing.metrics import Fault
from vkpass.numeric.settings import Settings
from vkpass.ops.observing import traced_value
from vkpass.results import Kind
from vkpass.values.tensors import tensors_in

_SLACK = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""The error allowed in an element, relative to its size plus that of a typical element."""
_SAMPLE = 1 << 16
_NOISE_FACTOR = 32
_MANY_ROWS = 8


def coarsest_dtype(*modules: GraphModule) -> torch.dtype:
    """Under autocast a float32 result, such as a weight's gradient, has only 16-bit accuracy."""
    values = tensors_in([traced_value(node) for module in modules for node in module.graph.nodes])
    return _coarser(torch.float64, *{value.dtype for value in values if value.element_size() == 2})


def _coarser(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: _SLACK.get(dtype, 0.0))


def _is_close(expected: Tensor, actual: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(expected.dtype, torch.float32)
    expected, actual = expected.to(wide), actual.to(wide)
    # A median, because one huge mask value would raise a mean until it excused anything.
    sample = expected.flatten()[:: 1 + expected.numel() // _SAMPLE].abs()
    sample = sample[(sample > 0) & (sample < 1e4)]
    typical = float(sample.median()) if len(sample) else 0.0
    slack = _SLACK[dtype]
    return torch.isclose(actual, expected, slack, slack * typical, equal_nan=True)


def _has_slack(expected: Tensor, actual: Tensor) -> bool:
    return expected.dtype == actual.dtype and expected.dtype in _SLACK and expected.numel() > 0


@dataclass(frozen=True)
class _Sums(NativeRounding):
    """Two noisy runs estimate one row's noise badly, and a large result has very many rows.

    So a row may also be as noisy as the rows around it are on average.
    """

    coarsest: torch.dtype = torch.float64

    def fault(
        self, expected: Tensor, actual: Tensor, defined: Tensor | None = None
    ) -> Fault | None:
        gap, size = (actual - expected).norm(dim=1), expected.norm(dim=1)
        slack = _SLACK[_coarser(self.dtype or expected.dtype, self.coarsest)] / 2 * size
        if (gap <= slack).all():
            return None
        runs = [(run - expected).norm(dim=1) for run in self.noisy()]
        noise = torch.stack([torch.zeros_like(gap), *runs]).amax(0)
        if noise.norm() > size.norm() / 2 and gap.norm() <= _NOISE_FACTOR * noise.norm():
            return None
        usual = torch.maximum(noise, size * noise.norm() / size.norm().clamp(min=1e-300))
        wrong = gap > torch.maximum(slack, PEAK_FACTOR * usual)
        if len(gap) >= _MANY_ROWS and gap.norm() > max(slack.norm(), ROW_FACTOR * noise.norm()):
            wrong = gap > slack
        return Fault(Kind.VALUE, "differs", gap * wrong, False) if wrong.any() else None


@dataclass(frozen=True)
class KernelRounding(Float64Method):
    coarsest: torch.dtype = torch.float64

    def for_sums(self, dtype: torch.dtype, noisy: Callable[[], Iterable[Tensor]]) -> Criterion:
        return _Sums(dtype, noisy, self.coarsest)


class GeneratedRounding(KernelRounding):
    def fault_in(self, result: ResultPair) -> Fault | None:
        expected, actual = result.expected, result.actual
        if not _has_slack(expected, actual):
            return super().fault_in(result)
        dtype = _coarser(expected.dtype, self.coarsest)
        close = _is_close(expected, actual, dtype)
        if not close.all() and (oracle := result.run.oracle(result.label)) is not None:
            close |= _is_close(oracle, actual, dtype)
            # A result that cancels to zero, as the gradient of a key's bias does, is all noise.
            noise = float((expected - oracle).abs().max())
            if noise > float(oracle.abs().max()):
                close |= actual.abs() <= _NOISE_FACTOR * noise
        if close.all():
            return None
        return super().fault_in(replace(result, actual=torch.where(close, expected, actual)))


@dataclass(frozen=True)
class InductorSettings(Settings):
    """Settings for one of Inductor's own passes, which choose other kernels."""

    coarsest: torch.dtype = torch.float64

    @property
    def criterion(self) -> Criterion:
        return KernelRounding(coarsest=self.coarsest)


class CodeSettings(InductorSettings):
    """Settings for a candidate that is generated code."""

    @property
    def criterion(self) -> Criterion:
        return GeneratedRounding(coarsest=self.coarsest)

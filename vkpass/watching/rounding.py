"""How far generated code may be from eager mode.

Inductor keeps intermediate values in float32, sums in another order and uses a GPU's approximate
functions. So the float64 method judges only the elements that these do not explain.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vkpass.numeric.comparing.comparison import PEAK_FACTOR, ROW_FACTOR
from vkpass.numeric.comparing.criteria import Criterion, ResultPair
from vkpass.numeric.comparing.float64 import Float64Method, NativeRounding
from vkpass.numeric.comparing.metrics import Fault
from vkpass.numeric.settings import Settings
from vkpass.results import Kind

_SLACK = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""The error allowed in an element, relative to its size plus that of a typical element."""
_SAMPLE = 1 << 16
_NOISE_FACTOR = 32
_MANY_ROWS = 8


def _is_close(expected: Tensor, actual: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(expected.dtype, torch.float32)
    expected, actual = expected.to(wide), actual.to(wide)
    # A median, because one huge mask value would raise a mean until it excused anything.
    sample = expected.flatten()[:: 1 + expected.numel() // _SAMPLE].abs()
    sample = sample[(sample > 0) & (sample < 1e4)]
    typical = float(sample.median()) if len(sample) else 0.0
    slack = _SLACK[dtype]
    return torch.isclose(actual, expected, slack, slack * typical, equal_nan=True)


def _in_usual_rows(expected: Tensor, actual: Tensor, oracle: Tensor) -> Tensor:
    """Where a row is about as far from the oracle as eager mode's median row is.

    In a gradient of low rank, a row's error is one random number, which may happen to be tiny.
    """
    if expected.dim() < 2 or expected.numel() < _MANY_ROWS * expected.shape[-1]:
        return expected.new_zeros((), dtype=torch.bool)
    usual, error = ((side - oracle).norm(dim=-1, keepdim=True) for side in (expected, actual))
    usual = usual.where(usual.isfinite(), torch.nan)  # An overflow in eager mode excuses nothing.
    is_biased = error.nanmedian() > ROW_FACTOR * usual.nanmedian()
    return (error <= PEAK_FACTOR * usual.nanmedian()) & error.isfinite() & ~is_biased


def _has_slack(expected: Tensor, actual: Tensor) -> bool:
    return expected.dtype == actual.dtype and expected.dtype in _SLACK and expected.numel() > 0


@dataclass(frozen=True)
class _Sums(NativeRounding):
    """Two noisy runs estimate one row's noise badly, and a large result has very many rows.

    So a row may also be as noisy as the rows around it are on average.
    """

    def fault(
        self, expected: Tensor, actual: Tensor, defined: Tensor | None = None
    ) -> Fault | None:
        gap, size = (actual - expected).norm(dim=1), expected.norm(dim=1)
        slack = _SLACK.get(self.dtype or expected.dtype, 0.0) / 2 * size
        if (gap <= slack).all():
            return None
        runs = [(run - expected).norm(dim=1) for run in self.noisy()]
        noise = torch.stack([torch.zeros_like(gap), *runs]).amax(0)
        if noise.norm() > size.norm() / 2 and gap.norm() <= _NOISE_FACTOR * noise.norm():
            return None
        usual = torch.maximum(noise, size * noise.norm() / size.norm().clamp(min=1e-300))
        wrong = gap > torch.maximum(slack, PEAK_FACTOR * usual.clamp(min=float(noise.median())))
        if len(gap) >= _MANY_ROWS and gap.norm() > max(slack.norm(), ROW_FACTOR * noise.norm()):
            wrong = gap > slack
        return Fault(Kind.VALUE, "differs", gap * wrong, False) if wrong.any() else None


class KernelRounding(Float64Method):
    def for_sums(self, dtype: torch.dtype, noisy: Callable[[], Iterable[Tensor]]) -> Criterion:
        return _Sums(dtype, noisy)


class GeneratedRounding(KernelRounding):
    def fault_in(self, result: ResultPair) -> Fault | None:
        expected, actual = result.expected, result.actual
        if not _has_slack(expected, actual):
            return super().fault_in(result)
        close = _is_close(expected, actual, expected.dtype)
        if not close.all() and (oracle := result.run.oracle(result.label)) is not None:
            close |= _is_close(oracle, actual, expected.dtype)
            close |= _in_usual_rows(expected, actual, oracle)
            # A result that cancels to zero, as the gradient of a key's bias does, is all noise.
            # A flipped argmax is as large as the result too, but only in its own row.
            noise, size = (side.abs().nan_to_num(0, 0) for side in (expected - oracle, oracle))
            if noise.norm() > ROW_FACTOR * size.norm():
                close |= actual.abs() <= _NOISE_FACTOR * float(noise.max())
        if close.all():
            return None
        return super().fault_in(replace(result, actual=torch.where(close, expected, actual)))


class InductorSettings(Settings):
    """Settings for one of Inductor's own passes, which choose other kernels."""

    @property
    def criterion(self) -> Criterion:
        return KernelRounding()


class CodeSettings(Settings):
    """Settings for a candidate that is generated code."""

    @property
    def criterion(self) -> Criterion:
        return GeneratedRounding()
